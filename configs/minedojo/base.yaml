# The settings that the tasks of the paper's Table 2 share. The defaults of PPO and of the policy are the
# remaining values of Tables 6 and 7.
model:
  class_path: pr2l.algorithms.PPO
  init_args:
    env:
      id: pr2l/MineDojo-v0
      python: .venv-minedojo/bin/python
      start_timeout: 1800  # Every launch builds MineDojo's mod, and the first also downloads Minecraft.
      scales: {position: 0.01, pitch: 0.0174533, yaw: 0.0174533}  # 0.0174533 converts degrees to radians.
      angles: [yaw]
    encoder:
      class_path: pr2l.encoders.PromptedVLM
      init_args:
        model: Salesforce/instructblip-vicuna-7b
        dtype: float16
        min_new_tokens: 6
    policy:
      class_path: pr2l.policies.TransformerPolicy
      init_args: {normalise_tokens: false}
    total_steps: 100000
    num_envs: 4
    dropout_in_updates: true
    evaluation: {validation_episodes: 0, greedy: false}
