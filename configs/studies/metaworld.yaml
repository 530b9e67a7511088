# A grid for `pr2l grid`: compares a prompted VLM on MT10 with two baselines that read the task's index.
arms:
  pr2l: [configs/metaworld/bc.yaml]
  image_encoder: [configs/metaworld/bc_image_encoder.yaml]
  cnn: [configs/metaworld/bc_pixels.yaml]
seeds: [0]
