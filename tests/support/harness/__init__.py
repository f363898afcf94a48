"""Runs test functions and scripts on fresh ranks. docs/testing.md shows how to use it."""

from harness.launcher import Launcher, Outcome

__all__ = ["Launcher", "Outcome"]
