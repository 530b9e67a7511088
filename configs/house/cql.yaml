# Object navigation in generated homes: CQL on the same demonstrations and features as bc.yaml.
extends: base.yaml
model:
  class_path: pr2l.algorithms.CQL
  init_args:
    epochs: 30
    batch_size: 128
    updates_per_batch: 1
    learning_rate: 1.0e-3
    decay_steps: 3300
    max_grad_norm: 10.0
    gamma: 0.9
    quantiles: 10
    quantile_coeff: 0.2
    target_update_interval: 100
