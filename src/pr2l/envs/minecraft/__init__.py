"""Minecraft environments on MineDojo. This package runs on Python 3.9."""
