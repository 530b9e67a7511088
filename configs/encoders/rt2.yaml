# Overlay for the RT-2-style baseline: the VLM is asked what to do, and the policy receives only the states of
# its answer. Each task defines the question in `phrases.instruction`.
model:
  init_args:
    prompt: "{instruction}"
    readout: {keep: [generated]}
