# The settings that all arms of decoys.yaml share.
model:
  init_args:
    env:
      # `observe_target` identifies the target for the arms that read no prompt.
      kwargs: {observe_target: true, layouts: 50}
      split_kwargs: {test: {layouts: 25}}
    encoder:
      init_args:
        vision_tokens: null
        dtype: bfloat16  # On a CPU without bfloat16 instructions, float32 is faster.
        cache_dir: checkpoints/feature-cache
        tower_cache_dir: checkpoints/tower-cache-decoys
    policy:
      init_args: {width: 64, feedforward: 64, token_positions: 3}
    total_steps: 15360
    learning_rate: 1.0e-3
    min_learning_rate: 1.0e-4
    evaluation: {episodes: 200, validation_episodes: 0, videos: 0}
