"""Shows a run's folder to people. Nothing here imports torch."""
