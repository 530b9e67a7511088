# Object navigation by cloning, with the goal given only as text. A rotation
# in unseen_goals/ removes two of the six goals from the training data, and tests only those.
model:
  class_path: pr2l.algorithms.BC
  init_args:
    env:
      id: pr2l/HouseObjectNav-v0
      kwargs: {rooms: 2, min_distance: 2.0, max_steps: 80, random_target: true}
      split_kwargs:
        validation: {goals: [bathtub, bookcase, fridge, wardrobe]}
      extras: [gps, compass, previous_action]  # The policy does not receive `objectgoal`.
      angles: [compass]
      measures: [spl, soft_spl, distance_to_goal]
    encoder:
      class_path: pr2l.encoders.PromptedVLM
      init_args:
        layers: [18]
        max_new_tokens: 0
        answers: ["Yes", "No"]
        grounding_field: target
        vision_tokens: 256  # Token merging is an approximation.
        preprocessing: {size: {longest_edge: 512}}
    prompt: Is there a {target} in this image?
    readout: {keep: [image, prompt, answers, grounding], image_grid: [4, 4], last_text_tokens: 1}
    policy:
      class_path: pr2l.policies.TransformerPolicy
      init_args:
        width: 64
        feedforward: 128
        token_positions: 18  # Grounding tokens hold their own positions.
        dropout: 0.2
        summary_size: 64
        lstm_size: 128
    epochs: 20
    decay_steps: 1100
    batch_size: 256
    learning_rate: 2.0e-3
    weight_decay: 0.1
    max_grad_norm: 1.0
    inflection_weight: 2.0
    action_weights: [1.5, 1.0, 1.5, 1.5]  # For stop, forward, left and right.
    evaluation: {episodes: 100, validation_episodes: 0, num_envs: 8}
data:
  trajectories: data/house-goals
  collect:
    episodes: 600
    noisy_share: 0.5
