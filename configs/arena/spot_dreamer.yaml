# Trains a small DreamerV3 on the pixels of the spot task. It needs no download.
model:
  class_path: pr2l.algorithms.Dreamer
  init_args:
    env:
      id: pr2l/ArenaSpot-v0
    encoder:
      class_path: pr2l.encoders.Pixels
      init_args: {size: [32, 32]}
    policy:
      class_path: pr2l.policies.DreamerPolicy
      init_args: {width: 96, belief_size: 128, categoricals: 8, classes: 8, channels: 4, depth: 2}
    total_steps: 16384
    num_envs: 4
    rollout_steps: 256
    batch_size: 16
    sequence_length: 12
    train_ratio: 48
    learning_rate: 1.0e-3
    warmup_updates: 100
    horizon: 6
    gamma: 0.9
    entropy_coeff: 0.03
    evaluation: {episodes: 200, validation_episodes: 50, num_envs: 2}
