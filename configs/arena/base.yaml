# The settings that the arena's tasks share: PPO on the features of a prompted VLM.
model:
  class_path: pr2l.algorithms.PPO
  init_args:
    encoder:
      class_path: pr2l.encoders.PromptedVLM
      init_args: {min_new_tokens: 6, vision_tokens: 256}  # The default SmolVLM-256M, with token merging.
    prompt: Is there a {target} in this image?
    readout: {image_grid: [1, 3], last_text_tokens: 8, join_layers: width}
    policy:
      class_path: pr2l.policies.TransformerPolicy
      init_args: {width: 128, feedforward: 128}
    total_steps: 20480
    rollout_steps: 512
    update_epochs: 4
    learning_rate: 3.0e-4
    min_learning_rate: 3.0e-5
    gamma: 0.9
    entropy_coeff: 0.01
