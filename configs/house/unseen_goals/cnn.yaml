# Overlay: a CNN on the pixels, gated by SigLIP's embedding of the goal's text.
model:
  init_args:
    encoder:
      class_path: pr2l.encoders.PixelsWithText
      init_args:
        size: [48, 48]
        cache_gb: 0.2
    prompt: a photo of a {target}.
    readout: {keep: [image, prompt], image_grid: null, last_text_tokens: null}
    policy:
      class_path: pr2l.policies.TextGatedCNNPolicy
      init_args: {channels: 32}
    learning_rate: 1.0e-3
