# Overlay for pdit.yaml: runs all perception layers first, and then all decision layers.
model:
  init_args:
    policy:
      init_args: {interleaved: false}
