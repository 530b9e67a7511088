# A grid for `pr2l grid`: measures how much of PDiT's result comes from its architecture, and how much from
# its losses.
config: [configs/babyai/pdit.yaml]
arms:
  pdit: []
  no_contrastive: [configs/babyai/no_contrastive.yaml]
  no_interleaving: [configs/babyai/no_interleaving.yaml]
  no_imitation: [configs/babyai/no_imitation.yaml]
  plain_ppo: [configs/babyai/plain_ppo.yaml]
  plain_ppo_imitating: [configs/babyai/plain_ppo.yaml, {model.imitation_coeff: 3.0}]
seeds: 3
