# PR2L on MineDojo's combat_spider task, from the paper's Table 2.
extends: base.yaml
model:
  init_args:
    env:
      kwargs: {task: combat_spider}
    prompt: Spiders in Minecraft are black. Is there a spider in this image?
    phrases:  # The overlays in encoders/ and ablations/ use these texts as prompts.
      instruction: I want to fight a spider. I can attack, move, or turn. What should I do?
      changed_prompt: Is there a spider in this image?
      text_goal: fight a spider
    policy:
      init_args: {width: 512, feedforward: 512}
    total_steps: 150000
    learning_rate: 5.0e-5
    min_learning_rate: 5.0e-6
