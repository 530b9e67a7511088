"""On-disk stores of trajectories and features."""
