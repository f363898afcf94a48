"""Keeps the replicas of a model together. engine.py is the way in."""
