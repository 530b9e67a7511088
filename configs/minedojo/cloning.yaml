# Overlay for the paper's Appendix G: records a trained agent, keeps its short successful episodes, and clones
# them.
model:
  class_path: pr2l.algorithms.BC
  init_args:
    epochs: 10
    batch_size: 1024
    micro_batch_size: 256
    learning_rate: 1.0e-4
data:
  trajectories: data/combat_spider
  collect:
    checkpoint: checkpoints/combat_spider+mineclip/last.ckpt
    greedy: false
    episodes: 500
    only_successes: true
    max_length: 300  # The paper uses 250 for milk_cow, and 500 for shear_sheep.
