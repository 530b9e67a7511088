"""Tables, plots and pages that compare runs. Nothing here imports torch."""
