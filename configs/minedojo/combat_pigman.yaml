# PR2L on MineDojo's combat_pigman task, from the paper's Table 2.
extends: base.yaml
model:
  init_args:
    env:
      kwargs: {task: combat_pigman}
    prompt: Is there a pigman in this image?
    phrases:  # The overlays in encoders/ and ablations/ use these texts as prompts.
      instruction: I want to fight a pigman. I can attack, move, or turn. What should I do?
      changed_prompt: Pigmen in Minecraft are pink. Is there a pigman in this image?  # Not in the paper.
      text_goal: fight a pigman
    policy:
      init_args: {width: 128, feedforward: 128}
    learning_rate: 5.0e-5
    min_learning_rate: 5.0e-6
