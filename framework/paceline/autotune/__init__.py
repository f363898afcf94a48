"""Finds `auto` batch sizes and the memory baseline, by running the user's script in trial processes."""
