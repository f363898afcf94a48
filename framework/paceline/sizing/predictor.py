"""Memory as a function of the batch: a curve for each op of a step, of which the highest counts.

A line through two steps' peaks would be far too low. Small batches peak in the optimizer, and large ones
early in backward.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from paceline.sizing.calibration import LARGEST_BATCH, Curve
from paceline.sizing.packing import Request
from paceline.sizing.recorder import Allocation, Moment, Trace

# cuDNN chooses its algorithm by the batch and by what is free, so its scratch space follows no line.
_FICKLE = "convolution"
_SAMPLES_OF_A_CHANGED_PHASE = 32
# Growth that is less than this far above a line is only padding.
_LEAST_BEND = 0.01


class Traces(NamedTuple):
    """Two real steps. `fakes` are the larger one and a far larger one on fake tensors, if those are sound."""

    small: Trace
    large: Trace
    fakes: Sequence[Trace] = ()

    def curve(self, small_bytes: int, large_bytes: int, slope_bytes: int, fake_bytes: Sequence[int]) -> Curve:
        """The line through the real steps, bent by as much as the fake ones outgrow `slope_bytes`."""
        low, high = self.small.examples, self.large.examples
        slope, bend = max(0.0, (large_bytes - small_bytes) / (high - low)), 0.0
        if fake_bytes:
            far = self.fakes[1].examples
            on_line = max(0, slope_bytes) * (far - high) / (high - low)
            if (excess := fake_bytes[1] - fake_bytes[0] - on_line) > _LEAST_BEND * on_line:
                bend = excess / ((far - high) * (far - low))
        return Curve(large_bytes - slope * high + bend * low * high, slope - bend * (low + high), bend)


def fit(traces: Traces) -> list[Curve]:
    """The curves of the ops that are the highest at some batch size."""
    curves = []
    for index, (one, other) in enumerate(_paired(traces.small.moments, traces.large.moments)):
        low = one.tensor_bytes + (other if _FICKLE in other.op else one).scratch_bytes
        fake_bytes = [fake.moments[index].tensor_bytes for fake in traces.fakes]
        curves.append(traces.curve(low, _total(other), other.tensor_bytes - one.tensor_bytes, fake_bytes))
    sizes = np.unique(np.geomspace(1, LARGEST_BATCH, 200).round())
    highest = (np.array(curves) @ np.stack([sizes**0, sizes, sizes**2])).argmax(axis=0)
    return [curves[index] for index in np.unique(highest)]


def requests_of(first_steps: Sequence[Trace], traces: Traces) -> list[Request]:
    """The allocations of a run's first steps, which were small, for any batch. Empty if they are irregular.

    An allocation that a later step does not repeat, such as the optimizer's state, keeps its size.
    """
    names = [[each.op for each in trace.allocations] for trace in (traces.small, traces.large, *traces.fakes)]
    if names[0] != names[1]:
        return []
    fakes = traces.fakes if all(each == names[0] for each in names) else ()
    curves = {}
    for index, (key, one) in enumerate(_keyed(traces.small.allocations)):
        size = traces.large.allocations[index].size
        low = size if _FICKLE in one.op and one.op.startswith("inside") else one.size
        curves[key] = traces.curve(low, size, size - low, [fake.allocations[index].size for fake in fakes])
    sized = [
        (each, curve)
        for step in first_steps
        for key, each in _keyed(step.allocations)
        if any(curve := curves.get(key, Curve(each.size, 0, 0)))
    ]
    numbers = [each.number for each, _ in sized]
    return [
        Request(len(sized) if each.until is None else bisect.bisect_left(numbers, each.until), *curve)
        for each, curve in sized
    ]


def have_same_ops(one: Trace, other: Trace) -> bool:
    return [moment.op for moment in one.moments] == [moment.op for moment in other.moments]


def agree(real: Trace, fake: Trace) -> bool:
    """Whether fake tensors are sound for this step. An RNN's fused kernel, for one, hides its workspace."""
    slack = 0.002 * max(moment.tensor_bytes for moment in real.moments)
    pairs = zip(real.moments, fake.moments, strict=False)
    return have_same_ops(real, fake) and all(abs(a.tensor_bytes - b.tensor_bytes) <= slack for a, b in pairs)


def _keyed(allocations: list[Allocation]) -> Iterator[tuple[tuple[str, int, int], Allocation]]:
    """With a key that finds the same allocation in another step of the same size."""
    seen = Counter[tuple[str, int]]()
    for each in allocations:
        seen[each.op, each.size] += 1
        yield (each.op, each.size, seen[each.op, each.size]), each


def _paired(small: list[Moment], large: list[Moment]) -> Iterator[tuple[Moment, Moment]]:
    """Where control flow made a phase differ, its peaks are paired, and moments at equal shares of it."""
    for one, other in zip(_phases(small), _phases(large), strict=False):
        if [moment.op for moment in one] == [moment.op for moment in other]:
            yield from zip(one, other, strict=True)
            continue
        yield max(one, key=_total), max(other, key=_total)
        for share in np.linspace(0, 1, _SAMPLES_OF_A_CHANGED_PHASE):
            yield one[round(share * (len(one) - 1))], other[round(share * (len(other) - 1))]


def _total(moment: Moment) -> int:
    return moment.tensor_bytes + moment.scratch_bytes


def _phases(moments: list[Moment]) -> list[list[Moment]]:
    return [list(run) for _, run in itertools.groupby(moments, key=lambda moment: moment.in_backward)]
