# LEBP's language model for a CPU: the first layers of one BART, trained for one epoch.
model:
  class_path: pr2l.lebp.LanguageExpectation
  init_args:
    model: facebook/bart-base
    prior: sum
    encoder_layers: 3
    decoder_layers: 2
    train_embeddings: false
    dropout: 0.0
    tagging_weight: 2.0
    epochs: 1
    batch_size: 16
    learning_rate: 2.0e-4
    warmup_steps: 100
    decay_steps: 1833
data:
  class_path: pr2l.lebp.AlfredInstructions
  init_args:
    root: data/alfred
    goal_share: 0.25
    terse_share: 0.15
trainer:
  precision: bf16-mixed
  check_val_every_n_epoch: 1
