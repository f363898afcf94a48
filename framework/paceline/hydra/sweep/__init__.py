"""Sweeps in which each job runs under its own torchrun."""
