# Overlay: trains DreamerV3 on pixels, instead of PPO on the VLM's features.
extends: base.yaml
model:
  init_args:
    encoder:
      class_path: pr2l.encoders.Pixels
      init_args: {size: [64, 64]}
    readout: {image_grid: null}
