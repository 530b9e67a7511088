# PR2L on MineDojo's milk_cow task, from the paper's Table 2.
extends: base.yaml
model:
  init_args:
    env:
      kwargs: {task: milk_cow}
    prompt: Is there a cow in this image?
    phrases:  # The overlays in encoders/ and ablations/ use these texts as prompts.
      instruction: I want to milk a cow. I can use my bucket, move, or turn. What should I do?
      changed_prompt: Cows in Minecraft are black and white. Is there a cow in this image?
      text_goal: milk a cow
    policy:
      init_args: {width: 512, feedforward: 512}
    learning_rate: 1.0e-4
