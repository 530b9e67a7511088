# The depth model of the LEBP paper (section IV-A3), on AI2-THOR. The paper does not name an architecture, so
# the backbone is pr2l's choice.
model:
  class_path: pr2l.lebp.Perception
  init_args:
    targets: [depth]
    backbone: resnet50.a1_in1k
    width: 128
    epochs: 100
    batch_size: 32
    learning_rate: 1.0e-4
data:
  class_path: pr2l.lebp.HouseholdFrames
  init_args:
    env:
      id: pr2l/Alfred-v0
      python: .venv-alfred/bin/python
      kwargs: {root: data/alfred}
      start_timeout: 1800
    folder: data/alfred-frames
    episodes: 2000
    held_out_episodes: 100
    num_workers: 4
