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

from paceline.autotune.calibration import LARGEST_BATCH, Curve
from paceline.autotune.packing import Request
from paceline.autotune.recorder import SCRATCH, Allocation, Moment, Trace

# cuDNN chooses its algorithm by the batch and by what is free, so its scratch space follows no line.
_FICKLE = "convolution"
_SAMPLES_OF_A_CHANGED_PHASE = 32
# Growth that is less than this far above a line is only padding.
_LEAST_BEND = 0.01


class Traces(NamedTuple):
    """Two real steps, and later ones that ran the same ops."""

    small: Trace
    large: Trace
    # The larger step and a far larger one on fake tensors, if those are sound.
    fakes: Sequence[Trace] = ()
    # A real step that fills much of a GPU. Many kernels take scratch space only at such a size.
    full: Trace | None = None

    def curve(self, small_bytes: int, large_bytes: int, fake_bytes: Sequence[int] = ()) -> Curve:
        """The line through the real steps, bent by as much as the fake ones outgrow it."""
        low, high = self.small.examples, self.large.examples
        slope, bend = max(0.0, (large_bytes - small_bytes) / (high - low)), 0.0
        if fake_bytes:
            far = self.fakes[1].examples
            on_line = slope * (far - high)
            if (excess := fake_bytes[1] - fake_bytes[0] - on_line) > _LEAST_BEND * on_line:
                bend = excess / ((far - high) * (far - low))
        return Curve(large_bytes - slope * high + bend * low * high, slope - bend * (low + high), bend)

    def scratch_curve(self, op: str, small_bytes: int, large_bytes: int, full_bytes: int) -> Curve:
        if _FICKLE in op:
            return Curve(max(large_bytes, full_bytes), 0, 0)
        if self.full is None:
            return self.curve(small_bytes, large_bytes)
        return Traces(self.large, self.full).curve(large_bytes, full_bytes)


def fit(traces: Traces) -> list[Curve]:
    """The curves of the ops that are the highest at some batch size."""
    curves = []
    for index, (one, other) in enumerate(_paired(traces.small.moments, traces.large.moments)):
        fake_bytes = [fake.moments[index].tensor_bytes for fake in traces.fakes]
        full_bytes = traces.full.moments[index].scratch_bytes if traces.full else 0
        parts = (
            traces.curve(one.tensor_bytes, other.tensor_bytes, fake_bytes),
            traces.curve(one.workspace_bytes, other.workspace_bytes),
            traces.scratch_curve(other.op, one.scratch_bytes, other.scratch_bytes, full_bytes),
        )
        curves.append(Curve(*map(sum, zip(*parts, strict=True))))
    sizes = np.unique(np.geomspace(1, LARGEST_BATCH, 200).round())
    highest = (np.array(curves) @ np.stack([sizes**0, sizes, sizes**2])).argmax(axis=0)
    return [curves[index] for index in np.unique(highest)]


def requests_of(first_steps: Sequence[Trace], traces: Traces) -> list[Request]:
    """The allocations of a run's first steps, which were small, for any batch. Empty if they are irregular.

    An allocation that a later step does not repeat, such as the optimizer's state, keeps its size.
    """
    if not _allocate_alike(traces.small, traces.large):
        return []
    fakes = traces.fakes if all(_allocate_alike(traces.large, fake) for fake in traces.fakes) else ()
    full_scratch = iter([moment.scratch_bytes for moment in traces.full.moments] if traces.full else ())
    curves = {}
    for index, (key, one) in enumerate(_keyed(traces.small.allocations)):
        size = traces.large.allocations[index].size
        if one.op.startswith(SCRATCH):
            curves[key] = traces.scratch_curve(one.op, one.size, size, next(full_scratch, 0))
        else:
            curves[key] = traces.curve(one.size, size, [fake.allocations[index].size for fake in fakes])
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


def _allocate_alike(one: Trace, other: Trace) -> bool:
    return [each.op for each in one.allocations] == [each.op for each in other.allocations]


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
    return moment.tensor_bytes + moment.workspace_bytes + moment.scratch_bytes


def _phases(moments: list[Moment]) -> list[list[Moment]]:
    return [list(run) for _, run in itertools.groupby(moments, key=lambda moment: moment.in_backward)]
