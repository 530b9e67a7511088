# The segmentation model of the LEBP paper (section IV-A3), on AI2-THOR. The paper names neither an
# architecture nor an optimizer, but its learning rate suits only SGD.
extends: depth.yaml
model:
  init_args:
    targets: [segmentation]
    optimizer: sgd
    epochs: 250
    learning_rate: 0.2
    warmup_steps: 500
    weight_decay: 1.0e-4
