# A grid for `pr2l grid`: measures whether a prompted VLM's features help PPO, like the paper's Tables 2 and
# 8.
config:
  - configs/arena/decoys.yaml
  - configs/studies/decoys_settings.yaml
arms:
  pr2l: []
  image_encoder: [configs/encoders/image_encoder.yaml]
  no_prompt: [configs/ablations/no_prompt.yaml]
  no_generation: [configs/ablations/no_generation.yaml]
  rt2: [configs/encoders/rt2.yaml]
  pixels: [configs/encoders/pixels.yaml]
seeds: 5
