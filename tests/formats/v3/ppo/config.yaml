seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 10
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  enable_autolog_hparams: false
  model_registry: null
model:
  class_path: pr2l.algorithms.PPO
  init_args:
    rollout_steps: 8
    batch_size: 4
    update_epochs: 4
    learning_rate: 0.03
    min_learning_rate: null
    gamma: 0.99
    gae_lambda: 0.95
    clip_range: 0.2
    entropy_coeff: 0.005
    value_coeff: 0.5
    max_grad_norm: 0.5
    normalise_advantage: true
    dropout_in_updates: false
    sequence_length: 16
    max_rollout_gb: 8.0
    imitation_coeff: 0.0
    contrastive: null
    normalize_reward: false
    log_std_init: 0.0
    total_steps: 8
    num_envs: 1
    env:
      id: Pendulum-v1
      factory: null
      kwargs: {}
      split_kwargs: {}
      python: null
      image_key: null
      extras:
      - observation
      info_extras: []
      scales: {}
      angles: []
      arrays: []
      success_key: null
      success_above: null
      goal_key: goal
      measures: []
      max_episode_steps: 5
      start_timeout: 600.0
      step_timeout: 120.0
      max_restarts: 5
      image_layout: null
      success_rule: any_step
      wrappers: []
    encoder:
      class_path: pr2l.encoders.Blind
    policy:
      class_path: pr2l.policies.MLPPolicy
      init_args:
        hidden_sizes:
        - 4
        extras_size: 0
        lstm_size: 0
        lstm_layers: 1
    prompt: null
    phrases: null
    readout: null
    evaluation:
      episodes: 2
      validation_episodes: 0
      num_envs: 1
      greedy: true
      videos: 0
      max_episode_steps: 10000
      overlay_grounding: true
    reward: null
    action_chunk_size: 2
    normalize_extras: null
    init_from: null
    keep_epochs: null
data:
  class_path: pr2l.data.TrajectoryData
  init_args:
    trajectories: null
    collect: null
    features: null
    num_workers: 1
    filter: null
    frame_stride: null
    validation_fraction: null
    test_fraction: null
