# Trains PDiT on BabyAI. The learning rate, discount factor, rollout length, batch size, entropy coefficient
# and network sizes are those of the PDiT paper.
model:
  class_path: pr2l.algorithms.PPO
  init_args:
    env:
      id: pr2l/BabyAI-v0
      kwargs: {level: BabyAI-GoToLocal-v0}
    encoder:
      class_path: pr2l.encoders.Pixels
      init_args: {size: [56, 56]}
    policy:
      class_path: pr2l.policies.PDiTPolicy
    imitation_coeff: 3.0
    contrastive: {coeff: 0.3}
    total_steps: 159744  # 160,000 steps, rounded down to whole rollouts.
    num_envs: 8
    rollout_steps: 2048  # 256 steps in each of the 8 environments.
    batch_size: 64
    sequence_length: 4
    update_epochs: 2
    learning_rate: 3.0e-4
    gamma: 0.99
    entropy_coeff: 0.004
    evaluation: {episodes: 500, validation_episodes: 100, greedy: false}
trainer:
  check_val_every_n_epoch: 13
