# Overlay for simplified.yaml: the baseline of the paper's Appendix D, InstructBLIP's Q-Former without a
# prompt.
model:
  init_args:
    encoder:
      class_path: pr2l.encoders.QFormer
