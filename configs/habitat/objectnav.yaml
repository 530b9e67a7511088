# PR2L with chain of thought, from the paper's Table 3. It clones Habitat-Web's demonstrations, with the
# features of the Prismatic VLM.
model:
  class_path: pr2l.algorithms.BC
  init_args:
    env:
      id: pr2l/HabitatObjectNav-v0
      python: .venv-habitat/bin/python
      start_timeout: 1800  # The first start indexes the episode files.
      angles: [compass]
      measures: [spl, soft_spl, distance_to_goal]
    encoder:
      class_path: pr2l.encoders.PromptedVLM
      init_args:
        model: prism-dinosiglip-224px+7b
        layers: 2
        min_new_tokens: 32
        max_new_tokens: 48
        temperature: 0.4
    prompt: Would a {target} be found here? Why or why not?
    readout:
      image_grid: [4, 4]
      pca_width: 1024
      join_layers: width
    policy:
      class_path: pr2l.policies.TransformerPolicy
      init_args:
        width: 1024
        feedforward: 1024
        normalise_tokens: false
        extras_size: 128
        lstm_size: 2048
        lstm_layers: 2
        hidden_sizes: []
    epochs: 40
    keep_epochs: [40]
    batch_size: 16384
    learning_rate: 1.0e-4
    decay_steps: 24000
    inflection_weight: 3.477512060914205
    inflection_step: after_change
    action_weights: [1.5, 1.0, 1.5, 1.5]  # For stop, forward, left and right.
    evaluation:
      episodes: 2000
      validation_episodes: 200
      num_envs: 16
data:
  trajectories: data/habitat-web
  collect:
    only_successes: false  # The paper and PIRLNav keep the replays that fail.
    env_kwargs:
      demonstrations: data/datasets/objectnav/objectnav_hm3d_hd/train/train.json.gz
