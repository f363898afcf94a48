"""Takes one step: forward, backward, gradient sync and optimizer. stepper.py is the way in."""
