"""Gives unequal ranks unequal batches, for `sync.balance`. balancer.py is the way in."""
