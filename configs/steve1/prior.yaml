# STEVE-1's prior, with the published settings. You must provide the captioned clips.
model:
  class_path: pr2l.steve1.Prior
  init_args:
    hidden_size: 512
    latent_size: 512
    kl_weight: 256.0  # The published code averages the error over a batch of 256, but sums the KL divergence.
    epochs: 50
    batch_size: 256
    micro_batch_size: 256
    learning_rate: 1.0e-4
    weight_decay: 0.01
    max_grad_norm: null
data:
  class_path: pr2l.steve1.CaptionedClips
  init_args:
    embedder:
      class_path: pr2l.steve1.MineCLIPModel
      init_args:
        weights: weights/mineclip_attn.pth  # From https://github.com/MineDojo/MineCLIP
    pairs: data/captions/pairs.jsonl
