# Overlay: trains on four goals, and tests on the other two.
model:
  init_args:
    env:
      split_kwargs:
        test: {goals: [chair, tv_monitor]}
    decay_steps: 730
    evaluation: {episodes: 40}
data:
  filter: {goal: [bed, plant, toilet, sofa]}
