# Overlay: asks about one of the six goals that is drawn independently of the episode's goal.
model:
  init_args:
    encoder:
      init_args: {grounding_field: random_target}
    prompt: Is there a {random_target} in this image?
