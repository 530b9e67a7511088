"""Environments that run in worker processes and step together."""
