"""Locating pretrained models, and loading their weights without running code from them."""
