"""Checkpoints on disk: their files, and the state of torch's objects. It knows nothing of training."""
