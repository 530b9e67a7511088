# Overlay: the paper's readout, which has the image, prompt and generated tokens of the last two layers.
model:
  init_args:
    encoder:
      class_path: pr2l.encoders.PromptedVLM
      init_args: {layers: 2, min_new_tokens: 6, max_new_tokens: 6}
    readout: {keep: [image, prompt, generated], image_grid: [2, 2], last_text_tokens: null, join_layers: width}
    learning_rate: 3.0e-4
