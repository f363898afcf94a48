"""Configures a script from the command line and YAML files, with Hydra.

entry.py has `@paceline.main`. overrides.py rewrites the command line for Hydra, sources.py gives Hydra the
defaults and the user's files, within the limits of limits.py, and errors.py explains what it refuses.
composition.py checks how the files combine. sweep.py runs each job of a `--multirun` under its own torchrun.
"""
