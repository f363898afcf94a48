"""Telling memory that grows at every step from memory that only varies."""

import itertools
import statistics

from paceline.records.history import Buckets
from paceline.settings import format_bytes

# The allocator's smallest block, which is what one kept loss costs.
LEAST_LEAK_BYTES = 512
_SPANS, _LEAST_SPANS = 16, 5


class Trend:
    """It keeps the lowest value in each span of steps. A leak lifts these floors; a large batch does not."""

    def __init__(self) -> None:
        self._floors = Buckets[None, tuple[int, int]](_SPANS, min)

    def add(self, step: int, value: int) -> None:
        self._floors.add(step, None, (value, step))

    def growth(self) -> tuple[float, int]:
        """The rise per step and in all, over the run's later half. Zeros unless it is steady."""
        floors = list(self._floors.values.values())
        floors = floors[-max(_LEAST_SPANS, len(floors) // 2 + 1) :]
        rates = [(b - a) / (end - start) for (a, start), (b, end) in itertools.pairwise(floors)]
        # The last span may hold nothing but a pass's short last batch.
        if len(floors) < _LEAST_SPANS or min(rates[:-1]) <= 0:
            return 0.0, 0
        return statistics.median(rates), max(floors)[0] - floors[0][0]


def describe_leak(what: str, bytes_per_step: float) -> str:
    return (
        f"{what} by {round(bytes_per_step)} bytes per step, or {format_bytes(1000 * bytes_per_step)} in "
        "1,000 steps. Look for a tensor that is kept, as in losses.append(loss) or total += loss. "
        "Keep loss.item() instead, or pass the tensor to run.log."
    )
