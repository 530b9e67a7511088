# Overlay: SigLIP's similarity between the goal's text and the frame, and its patches.
model:
  init_args:
    encoder:
      class_path: pr2l.encoders.SiglipSimilarity
      init_args:
        outputs: [image_score, max_patch_score]
    prompt: a photo of a {goal}.
    readout: {keep: [image]}
    policy:
      class_path: pr2l.policies.MLPPolicy
