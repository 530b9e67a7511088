# A grid for `pr2l grid`: compares chunk sizes on one Meta-World task, with equal demonstrations and updates.
config:
  - configs/metaworld/bc.yaml
  - model.env.kwargs.tasks: button-press-topdown-v3
    model.evaluation.episodes: 20
    model.evaluation.videos: 2
    model.epochs: 1000
    model.decay_steps: 2000
    trainer.max_steps: 2000
    data.trajectories: data/metaworld-button-press
    data.collect.episodes: 50
values:
  model.action_chunk_size: [1, 8]
seeds: [0]
