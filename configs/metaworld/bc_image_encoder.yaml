# MT10: the policy of bc.yaml on SmolVLM's image encoder, with the task's index instead of a prompt.
extends: [bc.yaml, ../encoders/image_encoder.yaml]
model:
  init_args:
    env:
      extras: [proprioception, task]
    readout: {image_grid: [8, 8], last_text_tokens: null}
data:
  trajectories: data/metaworld-task-index
