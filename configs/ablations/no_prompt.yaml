# Overlay: the VLM answers an empty prompt.
model:
  init_args:
    prompt: ""
