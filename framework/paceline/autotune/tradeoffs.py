"""Predicts what recomputation can do for a calibrated script, at any batch size."""

import bisect
import functools

import numpy as np

from paceline.autotune.calibration import Calibration, candidates
from paceline.recompute.planner import Planner
from paceline.recompute.review import lowest_budget_of, outcome_for, target_of
from paceline.records.budget import Choice

# A curve that grows by no more than this many copies of the batch is of an op between the passes.
_COPIES_OF_THE_BATCH = 3


class Tradeoffs:
    """Weighs memory against time, from the `passes` of a calibration.

    A micro-batch size of None stands for the whole batch.
    """

    def __init__(self, calibration: Calibration) -> None:
        self._calibration = calibration
        self._planners = functools.cache(self._make_planners)
        self._curve = functools.cache(lambda *sizes: self._largest_pass(*sizes).curve())

    def lowest_bytes(self, batch_size: int, micro_batch_size: int | None) -> int:
        """Return the lowest budget that can be met."""
        calibration = self._calibration
        flat = [
            each
            for each in calibration.curves
            if each.linear <= _COPIES_OF_THE_BATCH * calibration.example_bytes
        ]
        in_passes = map(lowest_budget_of, self._planners(batch_size, micro_batch_size))
        return round(max(*in_passes, *(curve.at(batch_size) for curve in flat), 0))

    def largest(self, budget_bytes: int, batch_size: int | None, most: int) -> int:
        """Return the largest batch that meets the budget, or micro-batch of `batch_size`. That may be 0."""
        sizes, target_bytes = (
            candidates(batch_size or most, are_parts=batch_size is not None),
            target_of(budget_bytes),
        )

        def fails(size: int, searches: bool) -> bool:
            return not all(
                each.can_meet(target_bytes) if searches else each.lowest_so_far.peak_bytes <= target_bytes
                for each in self._planners(batch_size or size, size)
            )

        # A search takes a second, so it looks only a little above what the first plans reach.
        reached = bisect.bisect_left(sizes, True, key=lambda size: fails(size, searches=False))
        near = bisect.bisect(sizes, 1.5 * sizes[max(reached - 1, 0)] + 1)
        found = bisect.bisect_left(sizes, True, reached, near, key=lambda size: fails(size, searches=True))
        return sizes[found - 1] if found else 0

    def extra_time(self, batch_size: int, micro_batch_size: int | None, budget_bytes: int) -> float:
        """Return the share of time that a budget adds. Reading it off the curve is quicker than planning."""
        curve = self._curve(batch_size, micro_batch_size)[::-1]
        peaks, times = [point.peak_bytes for point in curve], [point.extra_time for point in curve]
        return float(np.interp(target_of(budget_bytes), peaks, times))

    def choice(self, batch_size: int, micro_batch_size: int | None, budget_bytes: int | None) -> Choice:
        """Plan the script's largest pass. A budget below its lowest peak gets the plan with that peak."""
        planner = self._largest_pass(batch_size, micro_batch_size)
        return planner.plan(outcome_for(planner, budget_bytes)).choice

    def _largest_pass(self, batch_size: int, micro_batch_size: int | None) -> Planner:
        return max(self._planners(batch_size, micro_batch_size), key=lambda each: each.plain.peak_bytes)

    def _make_planners(self, batch_size: int, micro_batch_size: int | None) -> list[Planner]:
        size = min(batch_size, micro_batch_size or batch_size)
        traces = [large.towards(small, size) for small, large in self._calibration.passes]
        if size < batch_size:
            waiting_bytes = (batch_size - size) * self._calibration.example_bytes
            traces = [trace.as_later_part().raised(waiting_bytes) for trace in traces]
        return [Planner(trace) for trace in traces]
