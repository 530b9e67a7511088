# Overlay: uses VPT as the encoder, which keeps its attention state during an episode.
model:
  init_args:
    encoder:
      class_path: pr2l.encoders.VPT
      init_args:
        weights: weights/foundation-model-2x.weights  # From https://github.com/openai/Video-Pre-Training
        dtype: float32  # As in the published code. This replaces the dtype that a task sets for its VLM.
    readout: {image_grid: null, pca_width: null}
