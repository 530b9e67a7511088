# Trains a small STEVE-1 policy from scratch on an expert's episodes in the showroom. The policy is never told
# the expert's target.
model:
  class_path: pr2l.steve1.HindsightBC
  init_args:
    env:
      id: pr2l/Showroom-v0
      measures: [reached_any]
    encoder:
      class_path: pr2l.encoders.Pixels
      init_args: {size: [32, 32]}
    embedder:
      class_path: pr2l.steve1.ImageTextModel
      init_args:
        model: google/siglip-base-patch16-224
        dtype: bfloat16  # On a CPU without AVX512-BF16 or AMX, float32 is faster.
        cache_gb: 0
    policy:
      class_path: pr2l.steve1.GoalPolicy
      init_args:
        goal_size: 768
        width: 128
        heads: 4
        blocks: 2
        channels: [16, 32, 32]
        window: 16
        temperature: 1.0
    instruction:
      examples: data/showroom
      guidance: 1.0
    epochs: 4
    batch_size: 32
    micro_batch_size: 32
    chunk_length: 48
    window_length: 16
    min_gap: 5
    max_gap: 30
    goal_stride: 12
    learning_rate: 1.0e-3
    warmup: 0.03
    weight_decay: 0.1
    max_grad_norm: 1.0
    evaluation:
      episodes: 200
      validation_episodes: 60
      num_envs: 2
      greedy: false
data:
  trajectories: data/showroom
  collect:
    episodes: 4000
    noisy_share: 0.25
    only_successes: true
trainer:
  precision: bf16-mixed  # On a CPU without AVX512-BF16 or AMX, 32-true is faster.
  check_val_every_n_epoch: 4
