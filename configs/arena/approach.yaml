# Task: walk up to a creature and use an item on it. It corresponds to MineDojo's milk_cow.
extends: base.yaml
model:
  init_args:
    env:
      id: pr2l/ArenaApproach-v0
      scales: {position: 0.1, pitch: 0.0174533, yaw: 0.0174533}  # 0.0174533 converts degrees to radians.
      angles: [yaw]
    phrases:  # The overlays in encoders/ and ablations/ use these texts as prompts.
      instruction: I want to feed a {target}. I can use my item, move, or turn. What should I do?
      changed_prompt: The creature is a pink worm. Is there a {target} in this image?
      text_goal: feed a {target}
    total_steps: 102400
    evaluation: {greedy: false}
