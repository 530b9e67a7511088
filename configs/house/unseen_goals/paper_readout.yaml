# Overlay: the paper's readout, which has the image, prompt and generated tokens of the last two layers.
model:
  init_args:
    encoder:
      init_args: {layers: 2, min_new_tokens: 4, max_new_tokens: 4, answers: null, grounding_field: null}
    readout: {keep: [image, prompt, generated], last_text_tokens: 8, join_layers: width}
    policy:
      init_args: {token_positions: 24}
