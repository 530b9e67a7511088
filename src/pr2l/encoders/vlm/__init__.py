"""Encoders that are built on a vision-language model."""
