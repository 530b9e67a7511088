# Overlay: the policy receives the output of the VLM's image encoder, and a ground-truth label that says
# whether the target is visible.
model:
  init_args:
    env: {info_extras: [target_visible]}
    encoder:
      class_path: pr2l.encoders.VisionTower
