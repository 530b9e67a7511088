"""Lightning callbacks that keep a run directory. Each has one job."""
