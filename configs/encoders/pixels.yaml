# Overlay: trains a small CNN on the pixels, without a frozen model.
model:
  init_args:
    encoder:
      class_path: pr2l.encoders.Pixels
      init_args:
        size: [40, 64]
    readout: {image_grid: null, pca_width: null}
    policy:
      class_path: pr2l.policies.CNNPolicy
