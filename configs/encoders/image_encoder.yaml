# Overlay: uses only the VLM's image encoder, which reads no prompt.
model:
  init_args:
    encoder:
      class_path: pr2l.encoders.VisionTower
    readout: {pca_width: null}
