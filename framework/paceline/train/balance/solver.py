"""Works out the batch sizes at which unequal ranks take equally long, for `sync.balance=auto`."""

import heapq
import statistics
from collections.abc import Sequence
from typing import NamedTuple

# A new cut must shorten the step by this much even at the least favourable times: in the latest steps, in
# the first steps after another change, or in a long window.
_QUICK_GAIN, _REFINING_GAIN, _LASTING_GAIN = 0.08, 0.025, 0.03
_LEAST_STEPS, _QUICK_STEPS, _LASTING_STEPS = 3, 10, 50
# The most that a step's fixed cost is taken to be, in whole steps of all ranks.
_MOST_OVERHEAD = 2.0


class StepTime(NamedTuple):
    """A rank whose step of `size` examples takes `seconds`. Its fixed cost is that of `overhead` examples."""

    size: int
    seconds: float
    overhead: float

    def seconds_for(self, size: int) -> float:
        return self.seconds * (self.overhead + size) / (self.overhead + self.size)


def level(paces: Sequence[StepTime], examples: int, least: int, limits: Sequence[float]) -> list[int]:
    """Return the sizes that end a step soonest. Limits are passed only if the examples leave no choice."""

    def cost(rank: int, size: int) -> tuple[float, float, int]:
        return max(size / limits[rank], 1), paces[rank].seconds_for(size), rank

    sizes = [least] * len(paces)
    queue = [cost(rank, least + 1) for rank in range(len(paces))]
    heapq.heapify(queue)
    for _ in range(examples - sum(sizes)):
        sizes[rank := queue[0][2]] += 1
        heapq.heapreplace(queue, cost(rank, sizes[rank] + 1))
    return sizes


def gain_of(paces: Sequence[StepTime], sizes: Sequence[int]) -> float:
    """Return the share of a step's time that these sizes would save."""
    after = max(pace.seconds_for(size) for pace, size in zip(paces, sizes, strict=True))
    return 1 - after / max(pace.seconds for pace in paces)


def overhead_between(before: StepTime, after: StepTime, examples: int) -> float:
    """Return a rank's fixed cost from its times at two sizes, or the old one if those are too close."""
    (size, seconds, overhead), (new_size, new_seconds, _) = before, after
    if abs(new_size - size) < 0.2 * max(size, new_size):
        return overhead
    slope, most = (new_seconds - seconds) / (new_size - size), _MOST_OVERHEAD * examples
    return min(max(seconds / slope - size, 0.0), most) if slope > 0 else most


class Proposal(NamedTuple):
    """Better sizes by the ranks' median times, and whether their gain stands clear of the noise."""

    paces: list[StepTime]
    sizes: list[int]
    is_sure: bool


def propose(
    times: Sequence[Sequence[float]],
    sizes: Sequence[int],
    overheads: Sequence[float],
    least: int,
    limits: Sequence[float],
    is_refining: bool,
) -> Proposal | None:
    """Return a new cut if the ranks' `times` at these `sizes` suggest one. Equal sizes win a near tie."""
    known, examples, doubtful = min(map(len, times)), sum(sizes), None
    windows = [(_QUICK_STEPS, 0.1, _REFINING_GAIN if is_refining else _QUICK_GAIN)] * has_enough(times)
    windows += [(_LASTING_STEPS, 0.25, _LASTING_GAIN)] * (known >= _LASTING_STEPS)
    for steps, outliers, least_gain in windows:
        latest = [sorted(own[-steps:]) for own in times]
        paces = list(map(StepTime, sizes, map(statistics.median, latest), overheads))
        better, equal = level(paces, examples, least, limits), [examples // len(sizes)] * len(sizes)
        if gain_of(paces, equal) > gain_of(paces, better) - _REFINING_GAIN and equal[0] <= min(limits):
            better = equal
        # A rank that is to get less counts at its quickest, and one that is to get more at its slowest.
        worst = [
            pace._replace(seconds=own[edge if size < pace.size else -1 - edge])
            for pace, own, size in zip(paces, latest, better, strict=True)
            for edge in [int(outliers * len(own))]
        ]
        if gain_of(worst, better) > least_gain:
            return Proposal(paces, better, is_sure=True)
        if steps == _QUICK_STEPS and gain_of(paces, better) > _QUICK_GAIN:
            doubtful = Proposal(paces, better, is_sure=False)
    return doubtful


def has_enough(times: Sequence[Sequence[float]]) -> bool:
    return min(map(len, times)) >= _LEAST_STEPS
