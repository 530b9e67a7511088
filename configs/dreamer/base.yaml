# The settings that both Dreamer overlays share. They replace a task's values for PPO.
model:
  class_path: pr2l.algorithms.Dreamer
  init_args:
    policy:
      class_path: pr2l.policies.DreamerPolicy
      init_args: {width: 256}
    rollout_steps: 1024
    batch_size: 16
    sequence_length: 64
    learning_rate: 4.0e-5
    gamma: 0.997
    entropy_coeff: 3.0e-4
