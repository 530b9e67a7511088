"""Learned depth and segmentation, and the frames that train them."""
