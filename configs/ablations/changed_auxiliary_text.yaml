# Overlay: removes the auxiliary text (a hint before the question) from the prompt, or adds one if the prompt
# has none. Each task defines the new prompt in `phrases.changed_prompt`.
model:
  init_args:
    prompt: "{changed_prompt}"
