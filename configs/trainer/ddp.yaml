# Overlay: trains on every GPU of one machine. The numbers of environments and steps are totals over all GPUs,
# so each must be a multiple of the number of GPUs.
trainer:
  accelerator: cuda
  devices: -1
  strategy: ddp
