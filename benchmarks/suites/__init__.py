"""The suites of run.py. Each launches workers, and prints their results as tables."""
