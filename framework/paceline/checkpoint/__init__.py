"""Stores checkpoints as files: their format, their folder, and the state of torch's objects."""
