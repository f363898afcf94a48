"""`run.log_to`: the ranks' means of what is logged go to experiment trackers, from a thread on rank 0."""

from paceline.trackers.relay import Trackers
from paceline.trackers.targets import Target

__all__ = ["Target", "Trackers"]
