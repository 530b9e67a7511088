# PR2L from the paper's Appendix D. It trains CQL on the shortest-path expert's episodes, half of which have
# action noise.
model:
  class_path: pr2l.algorithms.CQL
  init_args:
    env:
      id: pr2l/HabitatObjectNav-v0
      python: .venv-habitat/bin/python
      start_timeout: 1800  # The first start indexes the episode files.
      kwargs:
        goals: [bed, toilet, sofa]
      split_kwargs:  # The paper does not list its 32 homes. You can select others with `scenes`.
        train: {max_scenes: 32}
        validation: {max_scenes: 32}
      angles: [compass]
      measures: [spl, soft_spl, distance_to_goal]
    encoder:
      class_path: pr2l.encoders.PromptedVLM
      init_args:
        model: Salesforce/instructblip-vicuna-7b
        dtype: float16
        layers: 2
        min_new_tokens: 6
        max_new_tokens: 6
    prompt: What room is this?
    policy:
      class_path: pr2l.policies.TransformerPolicy
      init_args: {normalise_tokens: false}
    epochs: 100
    batch_size: 512
    buffer_size: 32768
    updates_per_batch: 8
    learning_rate: 1.0e-4
    gamma: 0.99
    quantiles: 50
    quantile_coeff: 0.2
    tau: 1.0
    evaluation:
      episodes: 1207  # All episodes of HM3D's `val` split that have these goals.
      validation_episodes: 96
      num_envs: 16
data:
  trajectories: data/habitat-simplified
  collect:
    episodes: 2364
    noisy_share: 0.5
