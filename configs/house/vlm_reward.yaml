# Task: choose the named one of four objects. PPO never receives the environment's reward: it learns from the
# probability that SmolVLM answers "yes" about the chosen object.
model:
  class_path: pr2l.algorithms.PPO
  init_args:
    env:
      id: pr2l/HouseObjectChoice-v0
    encoder:
      class_path: pr2l.encoders.PromptedVLM
      init_args:
        layers: [18]
        max_new_tokens: 0
        cache_dir: checkpoints/feature-cache
        tower_cache_dir: checkpoints/tower-cache-objects
    prompt: Is there a {goal} in this image?
    readout: {keep: [prompt], last_text_tokens: 1}  # One hidden state, and not the probability itself.
    reward:
      question: Is there a {goal} in this image?
      mode: replace
      steps: terminal  # A reward at every step would favor turning forever.
    policy:
      class_path: pr2l.policies.TransformerPolicy
      init_args: {width: 32, feedforward: 32}
    total_steps: 6144
    num_envs: 2
    rollout_steps: 256
    batch_size: 64
    update_epochs: 4
    learning_rate: 3.0e-4
    min_learning_rate: 3.0e-5
    gamma: 0.95
    gae_lambda: 0.8
    entropy_coeff: 0.01
    evaluation: {episodes: 200, validation_episodes: 0, num_envs: 1, videos: 1}
