"""`paceline plan`: predicted memory and speed over a grid of settings, from a few measurements."""
