# Overlay for objectnav.yaml: PR2L without chain of thought, from the paper's Table 3.
model:
  init_args:
    prompt: Would a {target} be found here?
