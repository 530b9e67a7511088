# The settings that bc.yaml and cql.yaml share: the environment, demonstrations, features and policy.
model:
  class_path: pr2l.algorithms.BC
  init_args:
    env:
      id: pr2l/HouseObjectNav-v0
      kwargs: {rooms: 2, min_distance: 2.0, max_steps: 80}
      angles: [compass]
      measures: [spl, soft_spl, distance_to_goal]
    encoder:
      class_path: pr2l.encoders.PromptedVLM
      init_args:
        model: HuggingFaceTB/SmolVLM-256M-Instruct
        layers: 2
        min_new_tokens: 4
        max_new_tokens: 4
        vision_tokens: 256  # Token merging is an approximation.
        preprocessing: {size: {longest_edge: 512}}  # Resizes once instead of twice, as the default does.
    prompt: Is there a {target} in this image?
    readout:
      image_grid: [4, 4]
      last_text_tokens: 8
      pca_width: 64
      join_layers: width
    policy:
      class_path: pr2l.policies.TransformerPolicy
      init_args:
        width: 64
        feedforward: 128
        token_positions: 24
        dropout: 0.2
        summary_size: 64
    evaluation:
      episodes: 100
      validation_episodes: 0  # One episode would take about as long as encoding two demonstrations.
      num_envs: 8
data:
  trajectories: data/house
  collect:
    episodes: 600
    noisy_share: 0.5
