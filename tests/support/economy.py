"""Makes long series of small runs cheaper. Call these before the first run."""

import gc

from paceline.recompute import planner
from paceline.report.writer import RunWriter


def plan_hastily(set_attribute=setattr):
    """Shorten every round of the planner's search, for tests that need a sound plan but not the quickest."""
    set_attribute(planner, "_MOVES_FOR_A_CHOICE", 3)


def expect_many_runs():
    """Plan hastily, and draw no reports. Runs still write their records."""
    plan_hastily()
    gc.freeze()  # Runs collect garbage as they start.
    RunWriter._present = lambda *_, **__: None
