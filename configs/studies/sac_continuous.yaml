# A grid for `pr2l grid`: compares SAC with PPO on a continuous task. SAC gets under a third of the frames.
config:
  - configs/studies/sac/base.yaml
  - model.env.id: pr2l/PointReach-v0
arms:
  ppo:
    - model.total_steps: 12288
      model.rollout_steps: 512
      model.update_epochs: 4
      model.entropy_coeff: 0
      trainer.check_val_every_n_epoch: 8
  sac:
    - configs/studies/sac/sac.yaml
    - model.total_steps: 3968
      model.rollout_steps: 128
      model.updates_per_step: 0.5
      model.entropy_coeff: 0.05
      model.target_entropy: 0
      trainer.check_val_every_n_epoch: 31
seeds: 3
