# Overlay for pdit.yaml: uses a prompted VLM instead of PDiT, with the mission in the prompt.
model:
  init_args:
    env:
      kwargs: {level: BabyAI-GoToLocal-v0, tile_size: 32}
      extras: [previous_action]
    encoder:
      class_path: pr2l.encoders.PromptedVLM
      init_args: {model: HuggingFaceTB/SmolVLM-256M-Instruct, layers: 2, min_new_tokens: 6, max_new_tokens: 6}
    prompt: "I am the red triangle, and I must {mission}. Where is that object?"
    readout: {last_text_tokens: 8, join_layers: width}
    policy:
      class_path: pr2l.policies.TransformerPolicy
      init_args: {width: 128, feedforward: 128, token_positions: 64}
    contrastive: {coeff: 0}
