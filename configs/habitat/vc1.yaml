# Overlay: VC-1 after 40 and 120 epochs, from the paper's Table 3. Apply it after objectnav.yaml and either
# encoders/vc1_cls.yaml or encoders/vc1_patches.yaml.
model:
  init_args:
    encoder:
      init_args: {size: 256}
    epochs: 120
    keep_epochs: [40, 120]
