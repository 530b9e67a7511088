# MT10: a small CNN on pixels, with the task's index.
extends: base.yaml
model:
  init_args:
    env:
      extras: [proprioception, task]
    encoder:
      class_path: pr2l.encoders.Pixels
      init_args:
        size: [96, 96]
    policy:
      class_path: pr2l.policies.CNNPolicy
      init_args:
        channels: 16
        summary_size: 128
        hidden_sizes: [256, 256]
    epochs: 30
    decay_steps: 4350
data:
  trajectories: data/metaworld-task-index
  frame_stride: 2  # Pixels cost nothing to encode, so a chunk starts at every second step.
