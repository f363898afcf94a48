"""Telling memory that grows at every step from memory that only varies."""

import itertools
import statistics
import weakref
from collections import deque
from typing import Any

from paceline.records.history import Downsampler
from paceline.settings import format_bytes
from paceline.tensors import tensors_in

# The allocator's smallest block, which is what one kept loss costs.
LEAST_LEAK_BYTES = 512
_SPANS, _LEAST_SPANS = 16, 5
# The optimizer's state and a loop's own variables have settled by this step.
_FIRST_STEP = 2
ADVICE = (
    "Look for a tensor that is kept, as in losses.append(loss) or total += loss. "
    "Keep loss.item() instead, or pass the tensor to run.log."
)


class Trend:
    """It keeps the lowest value in each span of steps. A leak lifts these floors; a large batch does not."""

    def __init__(self) -> None:
        self._floors = Downsampler[None, tuple[int, int]](_SPANS, min)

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


class _Mark:
    """It lives as long as the graph that holds it."""


class Leaks:
    """What is held between iterations: over the run, within each pass, and from one pass to the next.

    `blocks` counts the allocations, where that is known. Growth in size alone may be only longer batches.
    """

    def __init__(self, least_bytes: int) -> None:
        self._least_bytes = least_bytes
        self._bytes, self._blocks, self._passes = Trend(), Trend(), Trend()
        self._pass_bytes, self._pass_blocks = Trend(), Trend()
        # The least bytes in this pass, and its first step.
        self._floor: tuple[int, int] | None = None
        self._rate_in_a_pass = 0.0
        self._first_bytes: int | None = None
        # The very last reading may be of an iteration that failed, and still holds its activations.
        self._last_bytes: deque[int] = deque([0], maxlen=2)
        self._graphs: dict[int, weakref.ref[_Mark]] = {}

    def add(self, step: int, held_bytes: int, blocks: int | None = None) -> None:
        self._first_bytes = self._first_bytes or held_bytes
        self._last_bytes.append(held_bytes)
        if step < _FIRST_STEP:
            return
        floor_bytes, start = self._floor or (held_bytes, step)
        self._floor = (min(floor_bytes, held_bytes), start)
        self._bytes.add(step, held_bytes)
        if blocks is not None:
            self._blocks.add(step, blocks)
            self._pass_bytes.add(step - start, held_bytes)
            self._pass_blocks.add(step - start, blocks)

    def end_epoch(self) -> None:
        if self._floor is not None:
            self._passes.add(self._floor[1], self._floor[0])
        self._rate_in_a_pass = self._rate_in_this_pass() or self._rate_in_a_pass
        self._pass_bytes, self._pass_blocks, self._floor = Trend(), Trend(), None

    def follow_graph(self, step: int, roots: Any) -> None:
        for root in tensors_in(roots):
            if root.grad_fn is not None:
                metadata: Any = root.grad_fn.metadata
                metadata["paceline"] = mark = _Mark()
                self._graphs[step] = weakref.ref(mark)

    def keeps_graphs(self) -> bool:
        return len(self._graphs) > 1 and all(mark() for mark in self._graphs.values())

    def grown_bytes(self, state_bytes: int) -> int:
        """What has come to stay since the first iteration, beside the training state."""
        return max(0, min(self._last_bytes) - max(self._first_bytes or 0, state_bytes))

    def rate(self, least_swelling_bytes: int = 0) -> float:
        """Bytes per step, or 0."""
        rate, total_bytes = self._bytes.growth()
        if rate and (self._blocks.growth()[0] or total_bytes >= max(self._least_bytes, least_swelling_bytes)):
            return rate
        rate, total_bytes = self._passes.growth()
        return rate if total_bytes >= self._least_bytes else self._rate_in_this_pass() or self._rate_in_a_pass

    def _rate_in_this_pass(self) -> float:
        rate, total_bytes = self._pass_bytes.growth()
        return rate if total_bytes >= self._least_bytes and self._pass_blocks.growth()[0] else 0.0


def describe_leak(what: str, bytes_per_step: float) -> str:
    in_a_thousand = format_bytes(1000 * bytes_per_step)
    return f"{what} by {round(bytes_per_step)} bytes per step, or {in_a_thousand} in 1,000 steps. {ADVICE}"
