# Overlay: SigLIP's similarity between the goal's text and the frame, and its patches.
model:
  init_args:
    encoder:
      class_path: pr2l.encoders.SiglipSimilarity
      init_args:
        outputs: [image_score, max_patch_score, patch_scores, attended_patches]
    prompt: a photo of a {target}.
    readout: {keep: [image], image_grid: null, last_text_tokens: null}
    policy:
      class_path: pr2l.policies.MLPPolicy
