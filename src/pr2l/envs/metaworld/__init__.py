"""The Meta-World benchmark of robot manipulation tasks (Yu et al., 2019)."""
