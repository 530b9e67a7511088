# Overlay: uses VC-1's class token. VC-1's weights are licensed under CC BY-NC 4.0.
model:
  init_args:
    encoder:
      class_path: pr2l.encoders.VC1
      init_args:
        weights: weights/vc1_vitl.pth  # From https://dl.fbaipublicfiles.com/eai-vc/vc1_vitl.pth
        tokens: class
        dtype: float32  # As in the published code. This replaces the dtype that a task sets for its VLM.
    readout: {image_grid: null, pca_width: null}
