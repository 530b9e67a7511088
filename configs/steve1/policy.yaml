# STEVE-1's policy, with the published settings. `pr2l import contractors` creates its data.
model:
  class_path: pr2l.steve1.HindsightBC
  init_args:
    env:
      id: pr2l/MineDojoPlay-v0
      kwargs: {item: log}
      python: .venv-minedojo/bin/python
      start_timeout: 1800  # Every launch builds MineDojo's mod, and the first also downloads Minecraft.
      measures: [gathered, travelled]
    encoder:
      class_path: pr2l.steve1.VPTPixels
      init_args: {side: 128}
    embedder:
      class_path: pr2l.steve1.MineCLIPModel
      init_args:
        weights: weights/mineclip_attn.pth  # From https://github.com/MineDojo/MineCLIP
    policy:
      class_path: pr2l.steve1.GoalPolicy  # Its defaults are the sizes of VPT's 2x model.
    pretrained: weights/rl-from-foundation-2x.weights  # From https://github.com/openai/Video-Pre-Training
    instruction:
      text: chop a tree
      prior: checkpoints/prior/best.ckpt
      guidance: 6.0
    epochs: 2  # The published run trained on 100 million frames. Divide that by your number of frames.
    batch_size: 12
    chunk_length: 640
    window_length: 64
    min_gap: 15
    max_gap: 199
    goal_dropout: 0.1
    learning_rate: 4.0e-5
    warmup: 0.1
    weight_decay: 0.039428
    max_grad_norm: 5.0
    evaluation: {episodes: 10, validation_episodes: 0, num_envs: 1, greedy: false}
data:
  trajectories: data/contractors
trainer:
  precision: bf16-mixed
