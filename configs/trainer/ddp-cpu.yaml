# Overlay: starts two ranks without a GPU, to try distributed training on any machine.
trainer:
  accelerator: cpu
  devices: 2
  strategy: ddp
