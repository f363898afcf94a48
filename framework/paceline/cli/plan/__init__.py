"""`paceline plan` predicts memory and speed over a grid of settings, from a few measurements.

grid.py and hardware.py read the command line. measurement.py measures the script's step and, with
link_worker.py, a sync. prediction.py works out every point of the grid, and advice.py picks one. command.py
runs these in order, and presents the result.
"""
