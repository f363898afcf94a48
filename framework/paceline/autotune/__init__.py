"""Measuring the user's script in fresh processes."""
