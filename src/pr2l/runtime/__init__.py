"""Process-level utilities: distributed ranks, seeding, signals, locks and atomic files."""
