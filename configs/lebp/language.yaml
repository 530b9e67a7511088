# The language model of the LEBP paper (section IV-A3): two complete BARTs, with one token for each of the
# room's objects.
model:
  class_path: pr2l.lebp.LanguageExpectation
  init_args:
    model: facebook/bart-base
    two_networks: true
    prior: tokens
    epochs: 200
    batch_size: 16
    learning_rate: 5.0e-5
    weight_decay: 0.0
    max_grad_norm: null
data:
  class_path: pr2l.lebp.AlfredInstructions
  init_args:
    root: data/alfred
trainer:
  check_val_every_n_epoch: 1
