"""The training loop. engine.py has the order of events, and everything else here hangs on it."""
