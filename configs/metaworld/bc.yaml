# MT10: one policy on SmolVLM's features, which learns the task only from the prompt.
extends: base.yaml
model:
  init_args:
    env:
      extras: [proprioception]
    encoder:
      class_path: pr2l.encoders.PromptedVLM
      init_args:
        model: HuggingFaceTB/SmolVLM-256M-Instruct
        layers: [2, 18]
        max_new_tokens: 0
        preprocessing: {size: {longest_edge: 512}}  # Resizes once instead of twice, as the default does.
    prompt: How should the robot move to do this task? {instruction}
    # All 64 image tokens are kept, because a goal marker is smaller than one of their cells.
    readout: {last_text_tokens: 16, join_layers: width}
    policy:
      class_path: pr2l.policies.TransformerPolicy
      init_args:
        width: 64
        feedforward: 128
        heads: 4
        token_positions: 64
        hidden_sizes: [256, 256]
    epochs: 100
    decay_steps: 3700
data:
  trajectories: data/metaworld
