# Overlay: uses MineCLIP's embedding of the last 16 frames, with a two-layer MLP instead of the Transformer.
model:
  init_args:
    encoder:
      class_path: pr2l.encoders.MineCLIP
      init_args:
        weights: weights/mineclip_attn.pth  # From https://github.com/MineDojo/MineCLIP
        dtype: float32  # As in the published code. This replaces the dtype that a task sets for its VLM.
    readout: {image_grid: null, pca_width: null}
    policy:
      class_path: pr2l.policies.MLPPolicy
      init_args: {hidden_sizes: [128, 128]}
