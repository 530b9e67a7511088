# Overlay: the policy receives no image. It measures what the pose, previous action and goal achieve alone.
model:
  init_args:
    encoder:
      class_path: pr2l.encoders.Blind
    readout:
      image_grid: null
      pca_width: null
