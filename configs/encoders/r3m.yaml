# Overlay: uses R3M's ResNet-50 as the encoder.
model:
  init_args:
    encoder:
      class_path: pr2l.encoders.R3M
      init_args:
        weights: weights/r3m_50.pt  # The model.pt that https://github.com/facebookresearch/r3m downloads.
        dtype: float32  # As in the published code. This replaces the dtype that a task sets for its VLM.
    readout: {image_grid: null, pca_width: null}
