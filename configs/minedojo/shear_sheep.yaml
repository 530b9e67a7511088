# PR2L on MineDojo's shear_sheep task, from the paper's Table 2.
extends: base.yaml
model:
  init_args:
    env:
      kwargs: {task: shear_sheep}
    prompt: Is there a sheep in this image?
    phrases:  # The overlays in encoders/ and ablations/ use these texts as prompts.
      instruction: I want to shear a sheep. I can use my shears, move, or turn. What should I do?
      changed_prompt: Sheep in Minecraft are usually white. Is there a sheep in this image?
      text_goal: shear a sheep
    policy:
      init_args: {width: 512, feedforward: 512}
    learning_rate: 1.0e-4
