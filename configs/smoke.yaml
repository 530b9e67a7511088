# Checks an installation in under a minute, without a download. It trains a small CNN on the arena's pixels.
model:
  class_path: pr2l.algorithms.PPO
  init_args:
    env:
      id: pr2l/ArenaSpot-v0
    encoder:
      class_path: pr2l.encoders.Pixels
      init_args:
        size: [40, 64]
    policy:
      class_path: pr2l.policies.CNNPolicy
      init_args:
        channels: 16
    total_steps: 4096
    num_envs: 4
    rollout_steps: 256
    batch_size: 64
    update_epochs: 4
    learning_rate: 1.0e-3
    gamma: 0.9
    evaluation:
      episodes: 50
      validation_episodes: 10
      num_envs: 2
      videos: 1
trainer:
  check_val_every_n_epoch: 4
