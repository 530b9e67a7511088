# Task: defeat a spider among harmless creatures. It corresponds to MineDojo's combat_spider.
extends: base.yaml
model:
  init_args:
    env:
      id: pr2l/ArenaFight-v0
      scales: {position: 0.1, pitch: 0.0174533, yaw: 0.0174533}  # 0.0174533 converts degrees to radians.
      angles: [yaw]
    phrases:  # The overlays in encoders/ and ablations/ use these texts as prompts.
      instruction: I want to fight a {target}. I can attack, move, or turn. What should I do?
      changed_prompt: The spider is a robot with metal legs. Is there a {target} in this image?
      text_goal: fight a {target}
    total_steps: 102400
    evaluation: {greedy: false}
