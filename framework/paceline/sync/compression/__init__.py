"""`sync.compress`: sending changes in place of values, with fewer bytes for each."""
