# A grid for `pr2l grid`: measures which representations transfer to kinds of object that training never shows.
config: [configs/house/unseen_objects.yaml, {model.normalise_advantage: true}]
arms:
  pr2l: []
  pr2l_low_rate: [{model.learning_rate: 3.0e-4}]
  pr2l_raw_advantages: [{model.normalise_advantage: false}]
  siglip: [configs/house/unseen_objects/siglip.yaml]
  image_encoder: [configs/house/unseen_objects/image_encoder.yaml]
  cnn: [configs/house/unseen_objects/cnn.yaml]
  paper_readout: [configs/house/unseen_objects/paper_readout.yaml]
  wrong_prompt: [configs/house/unseen_objects/wrong_prompt.yaml]
values:
  model.env.kwargs.rotation: [0, 1, 2]
seeds: 5
