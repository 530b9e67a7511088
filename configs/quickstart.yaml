# The quick start: PPO learns to find the monster in the arena from SmolVLM's hidden states. It needs no GPU.
model:
  class_path: pr2l.algorithms.PPO
  init_args:
    env:
      id: pr2l/ArenaSpot-v0
    encoder:
      class_path: pr2l.encoders.PromptedVLM
      init_args:
        model: HuggingFaceTB/SmolVLM-256M-Instruct
        layers: 2
        min_new_tokens: 6
        max_new_tokens: 6
        vision_tokens: 256  # Token merging is an approximation. With null, the encoder is exact but slower.
        cache_dir: checkpoints/feature-cache
    prompt: Is there a {target} in this image?
    readout:
      image_grid: [1, 3]  # One token each for the left, middle and right of the frame.
      last_text_tokens: 8
      join_layers: width
    policy:
      class_path: pr2l.policies.TransformerPolicy
      init_args:
        width: 128
        feedforward: 128
    total_steps: 20480
    num_envs: 8
    rollout_steps: 512
    batch_size: 64
    update_epochs: 4
    learning_rate: 3.0e-4
    min_learning_rate: 3.0e-5
    gamma: 0.9
    entropy_coeff: 0.01
    evaluation:
      episodes: 200
      validation_episodes: 16
