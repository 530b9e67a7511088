# Task: turn until the monster is ahead, and then attack it.
extends: base.yaml
model:
  init_args:
    env:
      id: pr2l/ArenaSpot-v0
    phrases:  # The overlays in encoders/ and ablations/ use these texts as prompts.
      instruction: I want to fight a {target}. I can attack or turn. What should I do?
      changed_prompt: The creature is blue and floats. Is there a {target} in this image?
      text_goal: attack the {target}
