# One Meta-World task: SAC on SmolVLM's features, with 10 demonstrations. The settings follow RLPD, untuned.
model:
  class_path: pr2l.algorithms.SAC
  init_args:
    env:
      id: pr2l/MetaWorld-v0
      kwargs: {tasks: drawer-open-v3}
      # Every step has a positive reward, so an agent whose training episodes ended on success would avoid it.
      split_kwargs:
        validation: {terminate_on_success: true}
        test: {terminate_on_success: true}
    encoder:
      class_path: pr2l.encoders.PromptedVLM
      init_args:
        model: HuggingFaceTB/SmolVLM-256M-Instruct
        layers: [2, 18]
        max_new_tokens: 0
        preprocessing: {size: {longest_edge: 512}}  # Resizes once instead of twice, as the default does.
    prompt: How should the robot move to do this task? {instruction}
    # Pooling keeps the replay buffer at 2.3 GB.
    readout: {image_grid: [4, 4], last_text_tokens: 4, join_layers: width}
    policy:
      class_path: pr2l.policies.TransformerPolicy
      init_args:
        width: 64
        feedforward: 128
        heads: 4
        token_positions: 16
        hidden_sizes: [256, 256]
    action_chunk_size: 4
    total_steps: 100000
    num_envs: 4
    rollout_steps: 512
    replay_steps: 25000
    batch_size: 128
    updates_per_step: 2
    learning_rate: 3.0e-4
    gamma: 0.99
    entropy_coeff: 1.0  # A step's reward is between 0 and 10.
    critic_count: 10
    target_critic_count: 2
    evaluation: {episodes: 20, validation_episodes: 0, num_envs: 4}
data:
  trajectories: data/metaworld-drawer-open
  collect: {episodes: 10, only_successes: true}
