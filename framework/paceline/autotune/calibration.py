"""Predicts a script's peak memory at any batch size, from the steps that a calibration trial recorded.

Each op of a step gets a curve of memory against batch size, and the peak is the highest of them. A line
through two steps' peaks would be far too low: small batches peak in the optimizer, and large ones early in
backward.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from paceline.autotune.recorder import SCRATCH, Allocation, OpMemory, StepTrace
from paceline.recompute.trace import PassTrace
from paceline.settings import MiB

_GRAIN_BYTES, _SMALL_BYTES, _MEDIUM_BYTES = 512, MiB, 10 * MiB
_SMALL_SEGMENT_BYTES, _MEDIUM_SEGMENT_BYTES = 2 * MiB, 20 * MiB

LARGEST_BATCH = 2**20
# Sizes are 1.6% to 3% apart, so that a few pages more or less of resident memory seldom change an answer.
_SIGNIFICANT_BITS = 6
# Fragmentation is erratic, and a run has a little more room than its trial, so all these caps have to work.
_CAP_SHARES = (0.99, 1.0, 1.02)

# cuDNN chooses its algorithm by the batch and by what is free, so its scratch space follows no line.
_CONVOLUTION = "convolution"
_SAMPLES_OF_A_CHANGED_PHASE = 32
# Growth that is less than this far above a line is only padding.
_MIN_BEND = 0.01


class AllocationRequest(NamedTuple):
    """One allocation, which lives until just before request number `until`. Its size is a polynomial."""

    until: int
    constant: float
    linear: float
    quadratic: float


@dataclass(slots=True, eq=False)
class _SegmentBlock:
    """A piece of a segment, linked to its neighbours there."""

    size: int
    address: int
    is_small: bool
    is_free: bool = False
    before: "_SegmentBlock | None" = None
    after: "_SegmentBlock | None" = None


class AllocatorModel:
    """Models torch's native caching allocator with its default options, on one stream.

    The sum of a step's tensors does not tell whether they fit. The optimizer's state lands in the gaps of the
    first step's activations, and holds segments that can then be neither given back nor used for a large
    tensor. That can waste a quarter of a GPU.
    """

    def __init__(self, cap_bytes: float) -> None:
        self.reserved_bytes = 0
        self._cap_bytes, self._lowest_address = cap_bytes, 0
        # The free blocks of the large pool and of the small one, by size and address.
        self._pools: tuple[list[tuple[int, int, _SegmentBlock]], ...] = ([], [])

    def allocate(self, size: int) -> _SegmentBlock | None:
        """Return a block, or None where torch would raise its out-of-memory error."""
        size = _round_up(size, _GRAIN_BYTES)
        is_small = size <= _SMALL_BYTES
        pool = self._pools[is_small]
        best = bisect.bisect_left(pool, (size,))
        block = pool.pop(best)[2] if best < len(pool) else self._new_segment(size, is_small)
        if block is None:
            return None
        block.is_free = False
        if block.size - size > (0 if is_small else _SMALL_BYTES):
            rest = _SegmentBlock(
                block.size - size, block.address + size, is_small, before=block, after=block.after
            )
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            self._cache(rest)
        return block

    def free(self, block: _SegmentBlock) -> None:
        pool = self._pools[block.is_small]
        for other in (block.before, block.after):
            if other and other.is_free:
                del pool[bisect.bisect_left(pool, (other.size, other.address))]
                first, second = (other, block) if other.address < block.address else (block, other)
                first.size, first.after = first.size + second.size, second.after
                if second.after:
                    second.after.before = first
                block = first
        self._cache(block)

    def _cache(self, block: _SegmentBlock) -> None:
        block.is_free = True
        bisect.insort(self._pools[block.is_small], (block.size, block.address, block))

    def _new_segment(self, size: int, is_small: bool) -> _SegmentBlock | None:
        is_medium = not is_small and size < _MEDIUM_BYTES
        size = _MEDIUM_SEGMENT_BYTES if is_medium else _round_up(size, _SMALL_SEGMENT_BYTES)
        if self.reserved_bytes + size > self._cap_bytes:
            for pool in self._pools:
                self.reserved_bytes -= sum(b.size for *_, b in pool if not (b.before or b.after))
                pool[:] = [entry for entry in pool if entry[2].before or entry[2].after]
        if self.reserved_bytes + size > self._cap_bytes:
            return None
        self.reserved_bytes += size
        self._lowest_address -= size
        return _SegmentBlock(size, self._lowest_address, is_small)


def fits_under_cap(requests: Sequence[AllocationRequest], examples: int, cap_bytes: float) -> bool:
    """Return whether the allocator could meet all the requests for a batch of `examples`."""
    allocator = AllocatorModel(cap_bytes)
    ending: dict[int, list[_SegmentBlock]] = {}
    for number, (until, constant, linear, quadratic) in enumerate(requests):
        for block in ending.pop(number, ()):
            allocator.free(block)
        if (size := round(constant + examples * (linear + examples * quadratic))) > 0:
            if (made := allocator.allocate(size)) is None:
                return False
            ending.setdefault(until, []).append(made)
    return True


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class MemoryCurve(NamedTuple):
    """The bytes that are live at one op, as a function of the examples in a pass."""

    constant: float
    linear: float
    quadratic: float

    def at(self, examples: int) -> float:
        return self.constant + examples * (self.linear + examples * self.quadratic)


Curve = MemoryCurve


@dataclass(frozen=True)
class Calibration:
    """A script's memory and speed as functions of the batch size, on one device with no sync.

    `sync.footprint.sync_bytes` gives what a rule adds.
    """

    device: str
    device_name: str
    # fake: confirmed and extended on fake tensors. lines: from two real steps. aligned: from two real steps
    # whose ops differed, so less certain.
    method: str
    # Only the ops that are the highest at some batch size. `split_curves` are of a step in micro-batches.
    curves: list[MemoryCurve]
    split_curves: list[MemoryCurve]
    # What the process holds beside its tensors, and the most that it could have had.
    outside_bytes: int
    capacity_bytes: int
    parameter_bytes: int
    trained_bytes: int
    trained_tensors: int
    optimizer_bytes: int
    example_bytes: int
    # The data set's examples, where it has a length, and those in the source's own first batch.
    examples: int | None
    first_batch: int
    # The script's config, with dotted keys such as sync.name and sync.every.
    settings: dict[str, str] = field(default_factory=dict)
    takes_overrides: bool = True
    # Pairs of a batch size and the seconds that its step took, and the seconds to load one example.
    step_seconds: list[tuple[int, float]] = field(default_factory=list)
    load_seconds: float = 0.0
    # The standard deviation of a step's time, as a share of it.
    step_spread: float = 0.0
    # On a GPU, the allocations of the first steps, where they are regular and the allocator is the usual one.
    requests: list[AllocationRequest] = field(default_factory=list)
    # Under a budget, and for a plan: each pass of a step at two batch sizes, where its ops were the same.
    passes: list[tuple[PassTrace, PassTrace]] = field(default_factory=list)
    # Under FSDP, the ranks that share the model. The sizes above are then those of one shard.
    fsdp_ranks: int | None = None

    @property
    def synced_bytes(self) -> int:
        """The size of the whole model's trained parameters."""
        return self.trained_bytes * (self.fsdp_ranks or 1)

    def peak_bytes(self, batch_size: int, micro_batch_size: int | None = None) -> int:
        """Predict the peak of allocated bytes."""
        if micro_batch_size is None or micro_batch_size >= batch_size or not self.split_curves:
            return round(max(curve.at(batch_size) for curve in self.curves))
        # Those curves were drawn with two parts, and the other parts' examples wait on the device.
        waiting_bytes = (batch_size - 2 * micro_batch_size) * self.example_bytes
        in_step_bytes = max(curve.at(micro_batch_size) for curve in self.split_curves) + waiting_bytes
        # The next batch arrives while the loop still holds this one.
        state_bytes = self.parameter_bytes + self.trained_bytes + self.optimizer_bytes
        return round(max(in_step_bytes, state_bytes + 2 * batch_size * self.example_bytes))

    @property
    def grows(self) -> bool:
        """Whether memory grows with the batch. It does not if the script ignores the batch that it is fed."""
        return bool(self.curves) and self.peak_bytes(LARGEST_BATCH) - self.peak_bytes(1) >= 2**20

    def most_batch(self, ranks: int) -> int:
        """Return the largest batch worth trying, which is a rank's share of the data."""
        return min(max(1, self.examples // ranks), LARGEST_BATCH) if self.examples else LARGEST_BATCH

    def fits(self, room_bytes: float, batch_size: int, micro_batch_size: int | None = None) -> bool:
        """Predict whether a step fits in `room_bytes`, with the allocator's fragmentation if it is close."""
        peak_bytes = self.peak_bytes(batch_size, micro_batch_size)
        if not room_bytes / 2 < peak_bytes <= room_bytes:
            return peak_bytes <= room_bytes
        # A step in parts is taken to fragment as one part does, beside the gradients and examples that wait.
        size = min(micro_batch_size or batch_size, batch_size)
        waiting_bytes = peak_bytes - self.peak_bytes(size)
        return all(
            fits_under_cap(self.requests, size, share * room_bytes - waiting_bytes) for share in _CAP_SHARES
        )

    def largest(self, room_bytes: float, batch_size: int | None = None, most: int = LARGEST_BATCH) -> int:
        """Return the largest batch that fits, or micro-batch of `batch_size`. That may be 0."""
        sizes = reversed(candidates(batch_size or most, are_parts=batch_size is not None))
        return next((size for size in sizes if self.fits(room_bytes, batch_size or size, size)), 0)


def candidates(most: int, are_parts: bool) -> list[int]:
    """Return the sizes worth trying, in order. Parts split a batch of `most` as evenly as they can."""
    mantissas = range(1, 2**_SIGNIFICANT_BITS)
    sizes = {size for shift in range(most.bit_length()) for m in mantissas if (size := m << shift) < most}
    return sorted({-(-most // -(-most // size)) if are_parts else size for size in sizes | {most}})


class StepTraces(NamedTuple):
    """Two real steps of different sizes, and later ones that ran the same ops."""

    small: StepTrace
    large: StepTrace
    # The larger step and a far larger one on fake tensors, if those are sound.
    fakes: Sequence[StepTrace] = ()
    # A real step that fills much of a GPU. Many kernels take scratch space only at such a size.
    full: StepTrace | None = None

    def curve(self, small_bytes: int, large_bytes: int, fake_bytes: Sequence[int] = ()) -> MemoryCurve:
        """Return the line through the real steps, bent by as much as the fake ones outgrow it."""
        low, high = self.small.examples, self.large.examples
        slope, bend = max(0.0, (large_bytes - small_bytes) / (high - low)), 0.0
        if fake_bytes:
            far = self.fakes[1].examples
            on_line = slope * (far - high)
            if (excess := fake_bytes[1] - fake_bytes[0] - on_line) > _MIN_BEND * on_line:
                bend = excess / ((far - high) * (far - low))
        return MemoryCurve(large_bytes - slope * high + bend * low * high, slope - bend * (low + high), bend)

    def scratch_curve(self, op: str, small_bytes: int, large_bytes: int, full_bytes: int) -> MemoryCurve:
        """Return the curve of the scratch space inside an op."""
        if _CONVOLUTION in op:
            return MemoryCurve(max(large_bytes, full_bytes), 0, 0)
        if self.full is None:
            return self.curve(small_bytes, large_bytes)
        return StepTraces(self.large, self.full).curve(large_bytes, full_bytes)


def fit_curves(traces: StepTraces) -> list[MemoryCurve]:
    """Return the curves of the ops that are the highest at some batch size."""
    curves = []
    for index, (one, other) in enumerate(_paired(traces.small.ops, traces.large.ops)):
        fake_bytes = [fake.ops[index].tensor_bytes for fake in traces.fakes]
        full_bytes = traces.full.ops[index].scratch_bytes if traces.full else 0
        parts = (
            traces.curve(one.tensor_bytes, other.tensor_bytes, fake_bytes),
            traces.curve(one.workspace_bytes, other.workspace_bytes),
            traces.scratch_curve(other.op, one.scratch_bytes, other.scratch_bytes, full_bytes),
        )
        curves.append(MemoryCurve(*map(sum, zip(*parts, strict=True))))
    sizes = np.unique(np.geomspace(1, LARGEST_BATCH, 200).round())
    highest = (np.array(curves) @ np.stack([sizes**0, sizes, sizes**2])).argmax(axis=0)
    return [curves[index] for index in np.unique(highest)]


def fit_requests(first_steps: Sequence[StepTrace], traces: StepTraces) -> list[AllocationRequest]:
    """Return the allocations of a run's first steps as functions of the batch, or none if they vary.

    An allocation that a later step does not repeat, such as the optimizer's state, keeps its size.
    """
    if not _allocate_alike(traces.small, traces.large):
        return []
    fakes = traces.fakes if all(_allocate_alike(traces.large, fake) for fake in traces.fakes) else ()
    full_scratch = iter([each.scratch_bytes for each in traces.full.ops] if traces.full else ())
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
        if any(curve := curves.get(key, MemoryCurve(each.size, 0, 0)))
    ]
    numbers = [each.number for each, _ in sized]
    return [
        AllocationRequest(
            len(sized) if each.until is None else bisect.bisect_left(numbers, each.until), *curve
        )
        for each, curve in sized
    ]


def have_same_ops(one: StepTrace, other: StepTrace) -> bool:
    return [each.op for each in one.ops] == [each.op for each in other.ops]


def fakes_match(real: StepTrace, fake: StepTrace) -> bool:
    """Return whether fake tensors reproduce a step. An RNN's fused kernel, for one, hides its workspace."""
    slack = 0.002 * max(each.tensor_bytes for each in real.ops)
    pairs = zip(real.ops, fake.ops, strict=False)
    return have_same_ops(real, fake) and all(abs(a.tensor_bytes - b.tensor_bytes) <= slack for a, b in pairs)


def _allocate_alike(one: StepTrace, other: StepTrace) -> bool:
    return [each.op for each in one.allocations] == [each.op for each in other.allocations]


def _keyed(allocations: list[Allocation]) -> Iterator[tuple[tuple[str, int, int], Allocation]]:
    """Yield each allocation with a key that finds it again in another step of the same size."""
    seen = Counter[tuple[str, int]]()
    for each in allocations:
        seen[each.op, each.size] += 1
        yield (each.op, each.size, seen[each.op, each.size]), each


def _paired(small: list[OpMemory], large: list[OpMemory]) -> Iterator[tuple[OpMemory, OpMemory]]:
    """Pair the ops of two steps. Where control flow made a phase differ, pair its peaks and even samples."""
    for one, other in zip(_phases(small), _phases(large), strict=False):
        if [each.op for each in one] == [each.op for each in other]:
            yield from zip(one, other, strict=True)
            continue
        yield max(one, key=_total), max(other, key=_total)
        for share in np.linspace(0, 1, _SAMPLES_OF_A_CHANGED_PHASE):
            yield one[round(share * (len(one) - 1))], other[round(share * (len(other) - 1))]


def _total(each: OpMemory) -> int:
    return each.tensor_bytes + each.workspace_bytes + each.scratch_bytes


def _phases(ops: list[OpMemory]) -> list[list[OpMemory]]:
    """Split a step's ops into its forward and backward parts."""
    return [list(run) for _, run in itertools.groupby(ops, key=lambda each: each.in_backward)]
