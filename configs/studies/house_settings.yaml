# The settings that all arms of house.yaml share. With the tower cache, the VLM's image encoder processes each
# frame only once for all arms.
model:
  init_args:
    encoder:
      init_args:
        min_new_tokens: 0
        max_new_tokens: 24
        dtype: bfloat16  # On a CPU without bfloat16 instructions, float32 is faster.
        tower_cache_dir: checkpoints/tower-cache
        cache_dir_gb: 25
    prompt: Would a {target} be found here?
    readout: {last_text_tokens: null}
    epochs: 30
data:
  trajectories: data/house-study
  collect: {episodes: 400}
