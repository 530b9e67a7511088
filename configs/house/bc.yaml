# Object navigation in generated homes: behavior cloning of 600 demonstrations, on SmolVLM's features.
extends: base.yaml
model:
  init_args:
    policy:
      init_args: {lstm_size: 128}
    epochs: 20
    decay_steps: 1100
    batch_size: 256
    learning_rate: 2.0e-3
    weight_decay: 0.1
    max_grad_norm: 1.0
    inflection_weight: 2.0
    action_weights: [1.5, 1.0, 1.5, 1.5]  # For stop, forward, left and right.
