# Overlay: uses DINOv2 as the encoder. `model` may be any vision model of transformers, or of timm with the
# name timm/NAME.
model:
  init_args:
    encoder:
      class_path: pr2l.encoders.ImageModel
      init_args:
        model: facebook/dinov2-small
        dtype: auto  # This replaces the dtype that a task sets for its VLM.
    readout: {pca_width: null}
