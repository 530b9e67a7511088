# Object navigation in generated homes: behavior cloning of 6,000 demonstrations, with a small CNN on pixels.
model:
  class_path: pr2l.algorithms.BC
  init_args:
    env:
      id: pr2l/HouseObjectNav-v0
      kwargs: {rooms: 2, min_distance: 2.0, max_steps: 80, image_size: [48, 64]}
      angles: [compass]
      measures: [spl, soft_spl, distance_to_goal]
    encoder:
      class_path: pr2l.encoders.Pixels
      init_args:
        size: [48, 64]
    policy:
      class_path: pr2l.policies.CNNPolicy
      init_args:
        channels: 32
        summary_size: 256
        extras_size: 64
        lstm_size: 256
    epochs: 16
    decay_steps: 4352
    batch_size: 512
    learning_rate: 1.0e-3
    weight_decay: 0.1
    max_grad_norm: 1.0
    inflection_weight: 2.0
    action_weights: [1.5, 1.0, 1.5, 1.5]  # For stop, forward, left and right.
    evaluation:
      episodes: 100
      validation_episodes: 100
      num_envs: 2
data:
  trajectories: data/house-small-frames
  collect:
    episodes: 6000
    noisy_share: 0.5
trainer:
  check_val_every_n_epoch: 4
