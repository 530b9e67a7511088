# The settings that PPO and SAC share in sac_discrete.yaml and sac_continuous.yaml, which set the task.
model:
  class_path: pr2l.algorithms.PPO
  init_args:
    encoder:
      class_path: pr2l.encoders.Pixels
      init_args: {size: [36, 36]}
    policy:
      class_path: pr2l.policies.CNNPolicy
      init_args: {channels: 8, summary_size: 64, hidden_sizes: [64]}
    num_envs: 4
    batch_size: 64
    learning_rate: 1.0e-3
    gamma: 0.9
    evaluation: {episodes: 200, validation_episodes: 50, num_envs: 1, videos: 0}
