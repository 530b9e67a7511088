"""Runs episodes with an actor, and reports their metrics and videos."""
