# Overlay: uses STEVE-1 as the encoder. Each task defines its text goal in `phrases.text_goal`.
model:
  init_args:
    encoder:
      class_path: pr2l.encoders.Steve1
      init_args:
        weights: weights/steve1.weights  # This file and the prior are from https://github.com/Shalev-Lifshitz/STEVE-1
        prior: weights/steve1_prior.pt
        mineclip: weights/mineclip_attn.pth  # From https://github.com/MineDojo/MineCLIP
        dtype: float32  # As in the published code. This replaces the dtype that a task sets for its VLM.
    prompt: "{text_goal}"
    readout: {image_grid: null, pca_width: null}
