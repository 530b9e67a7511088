# Overlay: the VLM generates no answer, so the policy receives only the states of the image and the prompt.
model:
  init_args:
    encoder:
      init_args: {min_new_tokens: 0, max_new_tokens: 0}
