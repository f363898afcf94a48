"""Records a rank's memory over a run, by phase, and finds the steady growth that shows a leak."""

import itertools
import statistics
import weakref
from collections import deque
from typing import Any, NamedTuple

from paceline.records.summary import PHASES, Downsampler, Reading
from paceline.settings import MiB, format_bytes
from paceline.tensors import tensors_in

_TIMELINE_SPANS = 64
# A sample of unknown phase has to beat the peak by this share to replace one whose phase is known.
_NOISE = 0.02
# Where tensors are not counted, the resident size has to rise this much to show a new peak.
_RESIDENT_RISE_BYTES = 64 * MiB

# The allocator's smallest block, which is what one kept loss costs.
MIN_LEAK_BYTES = 512
LEAK_ADVICE = (
    "Look for a tensor that is kept, as in losses.append(loss) or total += loss. "
    "Keep loss.item() instead, or pass the tensor to run.log."
)
_TREND_SPANS, _MIN_TREND_SPANS = 16, 5
# The optimizer's state and a loop's own variables have settled by this step.
_FIRST_SETTLED_STEP = 2
# Growth of which one step made this share is no leak.
_ONE_RISE_SHARE = 0.75


class Sample(NamedTuple):
    """The most that a meter has seen since its previous sample."""

    allocated_bytes: int | None
    reserved_bytes: int | None
    process_bytes: int | None


class MemoryTimeline:
    """Keeps samples by step and phase, thinned to a bounded size, and notes where the peak was."""

    def __init__(self) -> None:
        self.peak_phase: str | None = None
        self.peak_step: int | None = None
        # The step and phase in which the whole process last grew past its own peak.
        self.resident_peak: tuple[int, str] = (0, "setup")
        self._peak = Sample(0, 0, 0)
        self._spans = Downsampler[str, Sample](_TIMELINE_SPANS, _highest)

    def add(self, step: int, phase: str | None, sample: Sample, only_if_peak: bool = False) -> None:
        """Add a sample. One whose phase is None, from a step that was not sampled, only moves the peak."""
        process_rise_bytes = (sample.process_bytes or 0) - (self._peak.process_bytes or 0)
        if sample.allocated_bytes is None:
            is_peak = process_rise_bytes > _RESIDENT_RISE_BYTES
        else:
            margin = 1 if phase else 1 + _NOISE
            is_peak = sample.allocated_bytes > (self._peak.allocated_bytes or 0) * margin
        if is_peak or self.peak_step is None:
            self.peak_phase, self.peak_step = phase, step
        if phase and process_rise_bytes > MiB:
            self.resident_peak = (step, phase)
        self._peak = _highest(self._peak, sample)
        if phase and (is_peak or not only_if_peak):
            self._spans.add(step, phase, sample)

    def peak_bytes_in(self, phase: str) -> int:
        """Return the most that tensors have been seen to take in a phase."""
        samples = [sample for (_, each), sample in self._spans.values.items() if each == phase]
        return max((sample.allocated_bytes or 0 for sample in samples), default=0)

    def readings(self) -> list[Reading]:
        readings = [Reading(step, phase, *sample) for (step, phase), sample in self._spans.values.items()]
        return sorted(readings, key=lambda reading: (reading.step, PHASES.index(reading.phase)))


def _highest(one: Sample, other: Sample) -> Sample:
    return Sample._make(
        [a if b is None or (a is not None and a > b) else b for a, b in zip(one, other, strict=True)]
    )


class _Trend:
    """Keeps the lowest value in each span of steps. A leak lifts these floors, and a large batch does not."""

    def __init__(self) -> None:
        self._floors = Downsampler[None, tuple[int, int]](_TREND_SPANS, min)

    def add(self, step: int, value: int) -> None:
        self._floors.add(step, None, (value, step))

    def growth(self) -> tuple[float, int]:
        """Return the rise per step and in all, over the run's later half, or zeros unless it is steady."""
        floors = list(self._floors.values.values())
        floors = floors[-max(_MIN_TREND_SPANS, len(floors) // 2 + 1) :]
        rates = [(b - a) / (end - start) for (a, start), (b, end) in itertools.pairwise(floors)]
        # The last span may hold nothing but an epoch's short last batch.
        if len(floors) < _MIN_TREND_SPANS or min(rates[:-1]) <= 0:
            return 0.0, 0
        return statistics.median(rates), max(floors)[0] - floors[0][0]


class _GraphMarker:
    """An object that an autograd graph holds, so that a weak reference shows whether the graph lives."""


class LeakDetector:
    """Finds steady growth in what is held between steps: over the run, in an epoch, or from epoch to epoch.

    Growth in bytes alone may be only longer batches, so it counts from `min_bytes`. Growth in the number of
    allocations, where that is known, is surer.
    """

    def __init__(self, min_bytes: int) -> None:
        self._min_bytes = min_bytes
        self._bytes, self._blocks, self._epoch_floors = _Trend(), _Trend(), _Trend()
        self._epoch_bytes, self._epoch_blocks = _Trend(), _Trend()
        # The fewest bytes in this epoch, and its first step.
        self._floor: tuple[int, int] | None = None
        self._earlier_epoch_rate = 0.0
        self._first_bytes: int | None = None
        # The very last reading may be of a step that failed, and still holds its activations.
        self._last_bytes: deque[int] = deque([0], maxlen=2)
        self._largest_rise_bytes = 0
        self._graphs: dict[int, weakref.ref[_GraphMarker]] = {}

    def add(self, step: int, held_bytes: int, blocks: int | None = None) -> None:
        """Note what is held at the end of a step, and in how many allocations."""
        self._first_bytes = self._first_bytes or held_bytes
        before_bytes = max(min(self._last_bytes), self._first_bytes)
        self._last_bytes.append(held_bytes)
        self._largest_rise_bytes = max(self._largest_rise_bytes, min(self._last_bytes) - before_bytes)
        if step < _FIRST_SETTLED_STEP:
            return
        floor_bytes, start = self._floor or (held_bytes, step)
        self._floor = (min(floor_bytes, held_bytes), start)
        self._bytes.add(step, held_bytes)
        if blocks is not None:
            self._blocks.add(step, blocks)
            self._epoch_bytes.add(step - start, held_bytes)
            self._epoch_blocks.add(step - start, blocks)

    def end_epoch(self) -> None:
        if self._floor is not None:
            self._epoch_floors.add(self._floor[1], self._floor[0])
        self._earlier_epoch_rate = self._rate_within_epochs()
        self._epoch_bytes, self._epoch_blocks, self._floor = _Trend(), _Trend(), None

    def mark_graph(self, step: int, roots: Any) -> None:
        """Mark the graph of a backward pass, for `keeps_graphs`."""
        for root in tensors_in(roots):
            if root.grad_fn is not None:
                metadata: Any = root.grad_fn.metadata
                metadata["paceline"] = marker = _GraphMarker()
                self._graphs[step] = weakref.ref(marker)

    def keeps_graphs(self) -> bool:
        """Return whether the marked graphs of several steps are all still alive."""
        return len(self._graphs) > 1 and all(marker() for marker in self._graphs.values())

    def grown_bytes(self, state_bytes: int) -> int:
        """Return what has piled up beside the training state since the first step. One rise is no pile."""
        grown_bytes = max(0, min(self._last_bytes) - max(self._first_bytes or 0, state_bytes))
        return grown_bytes if self._largest_rise_bytes < _ONE_RISE_SHARE * grown_bytes else 0

    def rate(self, min_growth_bytes: int = 0) -> float:
        """Return the leak in bytes per step, or 0. Growth in bytes alone must also reach the argument."""
        rate, total_bytes = self._bytes.growth()
        if rate and (self._blocks.growth()[0] or total_bytes >= max(self._min_bytes, min_growth_bytes)):
            return rate
        rate, total_bytes = self._epoch_floors.growth()
        return rate if total_bytes >= self._min_bytes else self._rate_within_epochs()

    def _rate_within_epochs(self) -> float:
        rate, total_bytes = self._epoch_bytes.growth()
        is_leak = total_bytes >= self._min_bytes and self._epoch_blocks.growth()[0]
        return rate if is_leak else self._earlier_epoch_rate


def describe_leak(what: str, bytes_per_step: float) -> str:
    in_1000 = format_bytes(1000 * bytes_per_step)
    return f"{what} by {round(bytes_per_step)} bytes per step, or {in_1000} in 1,000 steps. {LEAK_ADVICE}"
