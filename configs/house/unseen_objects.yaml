# Task: choose the named one of four objects. Validation and test use kinds of object that training never shows.
model:
  class_path: pr2l.algorithms.PPO
  init_args:
    env:
      id: pr2l/HouseObjectChoice-v0
      kwargs: {rotation: 0}
    encoder:
      class_path: pr2l.encoders.PromptedVLM
      init_args:
        layers: [18]
        max_new_tokens: 0
        cache_dir: checkpoints/feature-cache
        tower_cache_dir: checkpoints/tower-cache-objects
    prompt: Is there a {goal} in this image?
    # Image tokens do not depend on the prompt, so the policy reads only the prompt's last token.
    readout: {keep: [prompt], last_text_tokens: 1}
    policy:
      class_path: pr2l.policies.TransformerPolicy
      init_args: {width: 64, feedforward: 64}
    total_steps: 8192
    num_envs: 8
    rollout_steps: 512
    batch_size: 128
    update_epochs: 4
    learning_rate: 1.0e-3
    min_learning_rate: 1.0e-4
    gamma: 0.95
    gae_lambda: 0.8
    entropy_coeff: 0.01
    # Once nearly every episode succeeds, standardizing turns small advantages into large, destructive updates.
    normalise_advantage: false
    evaluation: {episodes: 200, validation_episodes: 0, num_envs: 2, videos: 0}
