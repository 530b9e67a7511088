# VC-1's patch tokens. Its weights are CC BY-NC 4.0.
model:
  init_args:
    encoder:
      class_path: pr2l.encoders.VC1
      init_args:
        weights: weights/vc1_vitl.pth  # From https://dl.fbaipublicfiles.com/eai-vc/vc1_vitl.pth
        tokens: patches
        dtype: float32  # As upstream. It replaces the dtype that a task sets for its VLM.
    readout: {pca_width: null}
