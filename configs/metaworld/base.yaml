# The settings that the cloning configs share: MT10, 50 demonstrations of each task, and chunks of 8 actions.
model:
  class_path: pr2l.algorithms.BC
  init_args:
    env:
      id: pr2l/MetaWorld-v0
      # A report compares only runs with equal kwargs, so env.extras selects whether a policy reads `task`.
      kwargs: {tasks: MT10, observe_task: true, terminate_on_success: true}
    action_chunk_size: 8
    batch_size: 128
    learning_rate: 1.0e-3
    weight_decay: 0.05
    max_grad_norm: 1.0
    evaluation:
      episodes: 200  # 20 layouts of each task.
      validation_episodes: 0
      num_envs: 4
      videos: 10  # One of each task.
data:
  collect:
    episodes: 500
    only_successes: true
