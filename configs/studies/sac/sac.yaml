# Overlay for base.yaml: trains with SAC instead of PPO.
model:
  class_path: pr2l.algorithms.SAC
  init_args:
    tau: 0.02
