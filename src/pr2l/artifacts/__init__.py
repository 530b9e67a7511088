"""The files that runs and commands write: checkpoints, run directories, grids and other outputs."""
