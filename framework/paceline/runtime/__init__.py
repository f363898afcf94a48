"""Builds the parts of a run and ends it: startup.py, then attach.py, and at last teardown.py."""
