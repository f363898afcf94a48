"""The training loop: data, steps, evaluation and metrics."""
