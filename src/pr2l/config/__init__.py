"""Reading, merging, comparing and trusting configs."""
