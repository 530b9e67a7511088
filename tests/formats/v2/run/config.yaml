seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: false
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
  class_path: pr2l.algorithms.BC
  init_args:
    epochs: 2
    batch_size: 16384
    micro_batch_size: 1024
    learning_rate: 0.0001
    decay_steps: null
    weight_decay: 1.0e-06
    max_grad_norm: 0.2
    inflection_weight: 1.0
    inflection_step: change
    action_weights: null
    checkpoint_seconds: 300.0
    env:
      id: null
      factory: tests.support.observation_envs:HiddenCue
      kwargs:
        layout: second_camera
        delay: 1
      split_kwargs: {}
      python: null
      image_key: null
      extras: null
      info_extras: []
      scales: {}
      angles: []
      arrays: []
      success_key: null
      success_above: null
      goal_key: goal
      measures: []
      max_episode_steps: null
      start_timeout: 600.0
      step_timeout: 120.0
      max_restarts: 5
      image_layout: null
      success_rule: any_step
      wrappers:
      - class_path: gymnasium.wrappers.FrameStackObservation
        init_args:
          stack_size: 2
    encoder:
      class_path: pr2l.encoders.Pixels
      init_args:
        size:
        - 1
        - 1
        cache_gb: 0.02
    policy:
      class_path: pr2l.policies.TransformerPolicy
      init_args:
        width: 4
        feedforward: 4
        heads: 2
        encoder_layers: 1
        decoder_layers: 1
        dropout: 0.1
        normalise_tokens: true
        token_positions: 0
        summary_size: 4
        extras_size: 0
        hidden_sizes:
        - 4
        lstm_size: 0
        lstm_layers: 1
    prompt: null
    phrases: null
    readout: null
    evaluation:
      episodes: 8
      validation_episodes: 0
      num_envs: 1
      greedy: true
      videos: 0
      max_episode_steps: 10000
    init_from: null
    keep_epochs: null
data:
  class_path: pr2l.data.TrajectoryData
  init_args:
    trajectories: trajectories
    collect:
      episodes: 2
      checkpoint: null
      greedy: true
      noisy_share: 0.0
      only_successes: false
      max_length: 10000
      seed: 0
      env_kwargs: {}
      num_envs: 1
      trust_checkpoint: false
    features: features
    num_workers: 1
