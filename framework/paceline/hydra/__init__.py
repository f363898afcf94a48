"""Configures a script from the command line and YAML files, with Hydra.

entry.py has `@paceline.main`. overrides.py rewrites the command line for Hydra, sources.py gives Hydra the
defaults and the user's files, and errors.py explains what it refuses. yaml_file.py reads one file, within
the limits of limits.py, and composition.py checks how the files combine. sweep.py runs each job of a
`--multirun` under its own torchrun.
"""
