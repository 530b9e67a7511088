# Overlay: uses SigLIP's image encoder.
model:
  init_args:
    encoder:
      class_path: pr2l.encoders.ImageModel
      init_args:
        model: google/siglip-base-patch16-224
        dtype: auto  # This replaces the dtype that a task sets for its VLM.
    readout: {pca_width: null}
