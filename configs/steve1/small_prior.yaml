# The prior for small_policy.yaml. It learns from the last frames of other episodes, with captions that are
# generated from templates.
model:
  class_path: pr2l.steve1.Prior
  init_args:
    hidden_size: 256
    latent_size: 16
    kl_weight: 0.002
    epochs: 100
    batch_size: 32
    learning_rate: 1.0e-3
    decay_steps: 1000
data:
  class_path: pr2l.steve1.CaptionedClips
  init_args:
    embedder:
      class_path: pr2l.steve1.ImageTextModel
      init_args:
        model: google/siglip-base-patch16-224
        dtype: bfloat16  # On a CPU without AVX512-BF16 or AMX, float32 is faster.
    env: {id: pr2l/Showroom-v0}
    trajectories: data/showroom-captioned
    collect: {episodes: 400, seed: 1, only_successes: true}
    templates:
      - "go to the {target}"
      - "find a {target}"
      - "walk up to the {target}"
      - "a {target}"
      - "stand in front of the {target}"
trainer:
  check_val_every_n_epoch: 10
