"""The agent's pose, obstacle map and object locations, estimated from depth and segmentation."""
