# A grid for `pr2l grid`: measures whether a chain of thought helps behavior cloning in unseen homes, like the
# paper's Table 3.
config:
  - configs/house/bc.yaml
  - configs/studies/house_settings.yaml
arms:
  chain_of_thought:
    - model.prompt: Would a {target} be found here? Why or why not?
      model.encoder.min_new_tokens: 16
  no_chain_of_thought: []
  image_encoder: [configs/encoders/image_encoder.yaml]
  blind: [configs/ablations/blind.yaml]
seeds: [0]
