# A grid for `pr2l grid`: measures which representations let a cloned policy navigate to unseen goals.
config: [configs/house/unseen_goals.yaml]
arms:
  pr2l: []
  siglip: [configs/house/unseen_goals/siglip.yaml]
  image_encoder: [configs/house/unseen_goals/image_encoder.yaml]
  cnn: [configs/house/unseen_goals/cnn.yaml]
  paper_readout: [configs/house/unseen_goals/paper_readout.yaml]
  wrong_prompt: [configs/house/unseen_goals/wrong_prompt.yaml]
values:
  config:
    - configs/house/unseen_goals/rotation_0.yaml
    - configs/house/unseen_goals/rotation_1.yaml
    - configs/house/unseen_goals/rotation_2.yaml
seeds: 1
