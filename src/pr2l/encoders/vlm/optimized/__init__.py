"""Faster implementations of parts of a VLM."""
