"""Saves a run and resumes it. checkpointer.py is the way in, and state.py lists what a checkpoint holds."""
