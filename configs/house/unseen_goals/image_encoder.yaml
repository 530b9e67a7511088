# Overlay: the VLM's image encoder, beside SigLIP's embedding of the goal's text.
model:
  init_args:
    encoder:
      class_path: pr2l.encoders.VisionTowerWithText
    prompt: a photo of a {target}.
    readout: {keep: [image, prompt], last_text_tokens: null}
