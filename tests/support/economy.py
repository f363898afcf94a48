"""Makes long series of small runs cheaper. Call these before the first run."""

import contextlib
import gc

from paceline.memory.cpu import CpuMeter
from paceline.recompute import planner
from paceline.report.writer import RunWriter

_close_meter = CpuMeter.close
_counts_every_run = False


def plan_hastily(set_attribute=setattr):
    """Shorten every round of the planner's search, for tests that need a sound plan but not the quickest."""
    set_attribute(planner, "_MOVES_FOR_A_CHOICE", 3)


def expect_many_runs():
    """Plan hastily, draw no reports and keep no live snapshots. Runs still write their final records.

    On the CPU, only a process's first run counts its tensors op by op, unless `count_every_run` is called.
    """
    plan_hastily()
    gc.freeze()  # Runs collect garbage as they start.
    RunWriter._present = RunWriter.publish = lambda *_, **__: None
    CpuMeter.close = _close_and_stop_counting


def count_every_run():
    """Keep counting tensors on the CPU, for tests that read peaks, or assert that nothing leaks."""
    global _counts_every_run
    _counts_every_run = True


def _close_and_stop_counting(meter):
    _close_meter(meter)
    if not _counts_every_run:
        CpuMeter.begin_early_step = lambda *_: None
        CpuMeter.syncing = lambda *_: contextlib.nullcontext()
