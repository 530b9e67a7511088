# PR2L on MineDojo's combat_enderman task, from the paper's Table 2.
extends: base.yaml
model:
  init_args:
    env:
      kwargs: {task: combat_enderman}
    prompt: Is there an enderman in this image?
    phrases:  # The overlays in encoders/ and ablations/ use these texts as prompts.
      instruction: I want to fight an enderman. I can attack, move, or turn. What should I do?
      changed_prompt: Endermen in Minecraft are tall and black. Is there an enderman in this image?  # Not in the paper.
      text_goal: fight an enderman
    policy:
      init_args: {width: 128, feedforward: 128}
    learning_rate: 1.0e-4
