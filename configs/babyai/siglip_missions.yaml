# Overlay for pdit.yaml: the contrastive loss aligns each frame with a frozen SigLIP's embedding of the
# mission.
model:
  init_args:
    policy:
      init_args: {embedding_size: 768}
    contrastive: {text_model: google/siglip-base-patch16-224}
