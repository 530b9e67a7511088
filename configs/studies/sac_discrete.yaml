# A grid for `pr2l grid`: compares SAC with PPO on a discrete task. SAC gets under a third of the frames.
config:
  - configs/studies/sac/base.yaml
  - model.env.id: pr2l/ArenaSpot-v0
arms:
  ppo:
    - model.total_steps: 1536
      model.rollout_steps: 128
      model.update_epochs: 10
      model.entropy_coeff: 0.01
      trainer.check_val_every_n_epoch: 4
  sac:
    - configs/studies/sac/sac.yaml
    - model.total_steps: 480
      model.rollout_steps: 96
      model.updates_per_step: 1
      model.entropy_coeff: 0.02
      model.critic_hidden_sizes: [64, 64]
      trainer.check_val_every_n_epoch: 5
seeds: 3
