"""Reads LeRobot data sets of versions 2 and 3 without the `lerobot` package, which needs an older NumPy."""
