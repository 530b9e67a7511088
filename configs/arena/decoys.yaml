# Task: attack the one of three objects that the prompt names. The observation does not identify the target.
extends: base.yaml
model:
  init_args:
    env:
      id: pr2l/ArenaDecoys-v0
    phrases:  # The overlays in encoders/ and ablations/ use these texts as prompts.
      instruction: I want to attack a {target}. I can attack or turn. What should I do?
      changed_prompt: This is a room in a video game. Is there a {target} in this image?
      text_goal: attack the {target}
