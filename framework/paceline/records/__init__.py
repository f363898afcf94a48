"""The files in a run's folder. Nothing here imports torch."""
