"""Encoders that do not prompt a VLM."""
