# Overlay for pdit.yaml: trains a CNN on the same observations, without the auxiliary losses.
model:
  init_args:
    policy:
      class_path: pr2l.policies.CNNPolicy
      init_args: {channels: 16, extras_size: 64}
    imitation_coeff: 0
    contrastive: {coeff: 0}
