# Trains a CNN with PPO on the pixels of the fight task. It needs no download.
model:
  class_path: pr2l.algorithms.PPO
  init_args:
    env:
      id: pr2l/ArenaFight-v0
      scales: {position: 0.1, pitch: 0.0174533, yaw: 0.0174533}  # 0.0174533 converts degrees to radians.
      angles: [yaw]
    encoder:
      class_path: pr2l.encoders.Pixels
      init_args: {size: [40, 64]}
    policy:
      class_path: pr2l.policies.CNNPolicy
      init_args: {channels: 16}
    total_steps: 61440
    rollout_steps: 1024
    batch_size: 128
    update_epochs: 4
    learning_rate: 1.0e-3
    min_learning_rate: 1.0e-4
    gamma: 0.9
    entropy_coeff: 0.01
    evaluation: {greedy: false}
