# Overlay: asks about one of the four objects that is drawn independently of the goal.
model:
  init_args:
    prompt: Is there a {random_kind} in this image?
    learning_rate: 1.0e-3
