# Overlay for pdit.yaml: removes the contrastive loss.
model:
  init_args:
    contrastive: {coeff: 0}
