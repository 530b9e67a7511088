# Overlay: trains on four goals, and tests on the other two.
model:
  init_args:
    env:
      split_kwargs:
        test: {goals: [toilet, sofa]}
    decay_steps: 730
    evaluation: {episodes: 40}
data:
  filter: {goal: [chair, bed, plant, tv_monitor]}
