# LEBP's perception for a CPU: one ResNet-18 without its last stage predicts both depth and segmentation in
# the house.
model:
  class_path: pr2l.lebp.Perception
  init_args:
    targets: [depth, segmentation]
    backbone: resnet18.a1_in1k
    levels: 4
    width: 48
    epochs: 3
    batch_size: 8
    learning_rate: 2.0e-3
    warmup_steps: 50
    decay_steps: 2700
data:
  class_path: pr2l.lebp.HouseholdFrames
  init_args:
    env:
      id: pr2l/HouseChores-v0
    folder: data/house-chores-frames
    episodes: 210
trainer:
  precision: bf16-mixed
  check_val_every_n_epoch: 1
