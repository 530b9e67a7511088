# A config for `pr2l household`: runs all of ALFRED's valid_unseen split in AI2-THOR.
env:
  id: pr2l/Alfred-v0
  python: .venv-alfred/bin/python
  kwargs: {root: data/alfred, alfred_split: valid_unseen}
  start_timeout: 1800  # The first start downloads the Unity player.
evaluation:
  episodes: 821
