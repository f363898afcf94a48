"""The bucketed all-reduce of gradients, which overlaps with backward. reducer.py is the way in."""
