# Overlay: the VLM's image encoder, gated by SigLIP's embedding of the goal's text.
model:
  init_args:
    encoder:
      class_path: pr2l.encoders.VisionTowerWithText
    prompt: a photo of a {goal}.
    readout: {keep: [image, prompt], image_grid: [1, 1], last_text_tokens: null}
    policy:
      class_path: pr2l.policies.TextGatedPolicy
    learning_rate: 1.0e-3
