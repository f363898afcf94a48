"""Makes long series of small runs or syncs cheaper. Call these before the first run."""

import contextlib
import gc
import os
import sys

from paceline.recompute import planner
from paceline.report.writer import RunWriter
from paceline.sync.transports import shared


def share_one_core():
    """Keep this launch's ranks on one core, if pytest's workers have no more than a core each.

    Ranks in lockstep otherwise spend a third of their time in spinning, and in waking each other's cores.
    """
    if sys.platform != "linux":
        return
    cores = sorted(os.sched_getaffinity(0))
    if int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)) < len(cores):
        return
    worker = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
    with contextlib.suppress(OSError):  # A sandbox may forbid it.
        os.sched_setaffinity(0, [cores[worker % len(cores)]])
        shared._SPINS = 1
        # gloo's thread spins on a connection's lock, so it must not preempt the thread that holds it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def plan_hastily(set_attribute=setattr):
    """Shorten every round of the planner's search, for tests that need a sound plan but not the quickest."""
    set_attribute(planner, "_MOVES_FOR_A_CHOICE", 3)


def expect_many_runs():
    """Share one core, plan hastily and draw no reports. Runs still write their records."""
    share_one_core()
    plan_hastily()
    gc.freeze()  # Runs collect garbage as they start.
    RunWriter._present = lambda *_, **__: None
