# Overlay for pdit.yaml: removes the imitation loss.
model:
  init_args:
    imitation_coeff: 0
