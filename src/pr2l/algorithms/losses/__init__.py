"""The loss functions of the algorithms, separate from their training loops."""
