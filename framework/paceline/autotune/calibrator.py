"""Feeds a script batches of chosen sizes inside a calibration trial, and records its steps."""

import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import psutil
import torch

from paceline.autotune.calibration import (
    Calibration,
    StepTraces,
    fakes_match,
    fit_curves,
    fit_requests,
    have_same_ops,
)
from paceline.autotune.recorder import FakeStepMode, Recorder, StepTrace, drop_fake_gradients
from paceline.autotune.trial import Trial
from paceline.memory.allocator import has_default_segments
from paceline.memory.monitor import MemoryMonitor
from paceline.recompute.trace import PassTrace

T = TypeVar("T")
Counted = tuple[Any, int]
Feeding = Generator[Counted, None, T]

# A batch of one runs other ops than any larger batch.
SMALL, LARGE, _FAKE = 2, 4, 64
# The last step on a GPU takes this share of the room for activations.
_FULL_SHARE = 0.6
_FIRST_STEPS, _MAX_ACCUMULATION_STEPS = 3, 130
# Where a loop accumulates gradients, the last passes before an optimizer step hold the most.
_MAX_PASSES = 3
_TIMED_S, _MIN_TIMED, _MAX_TIMED = 3.0, 3, 100
# Of a normal distribution, in standard deviations.
_INTERQUARTILE_RANGE = 1.349


@dataclass(frozen=True)
class Handles:
    """What a calibration needs of the training loop."""

    count: Callable[[Any, int], int]  # A batch and what it was counted as, to its examples.
    resized: Callable[[Any, int, int], Any]  # A batch and its examples, to one of that many on the device.
    set_sizes: Callable[[int, int | None], None]  # The batch size and the micro-batch size.
    has_stepped: Callable[[], bool]
    splits_batches: Callable[[], bool]
    tensors_of: Callable[[Any], Iterator[torch.Tensor]]
    tracing: Callable[[], AbstractContextManager[list[PassTrace]]]
    settings: dict[str, str]
    takes_overrides: bool
    trained_tensors: Callable[[], int]
    # The ranks over which FSDP shards the model, if it does.
    fsdp_ranks: int | None


class Calibrator:
    """Measures a script in stages: small real steps, steps on fake tensors, and a large step on a GPU.

    Each stage reports its result as it ends, since the next may run out of memory, or fail on fake tensors.
    """

    def __init__(self, trial: Trial, device: torch.device, memory: MemoryMonitor, handles: Handles) -> None:
        self._trial, self._device, self._memory, self._loop = trial, device, memory, handles

    def feed(self, source: Iterator[Counted], examples: int | None, micro: int | None) -> Iterator[Counted]:
        """Yield batches in place of `source`, and end the process once the calibration is done."""
        if (first := next(source, None)) is None:
            return
        self._batch, self._examples = first[0], self._loop.count(*first)
        self._recorder = recorder = Recorder(self._device)
        self._report(self._describe_run(examples))
        recorder.include(self._memory.existing_tensors())
        recorder.start()
        first_steps = [recorder.take(0)]
        for _ in range(_FIRST_STEPS):
            first_steps.append((yield from self._step(SMALL)))
            if not self._loop.has_stepped():
                # This epoch does not train, as when it gathers statistics. A later one may.
                recorder.stop()
                return
        traces = StepTraces(first_steps[-1], (yield from self._trace(LARGE)))
        self._first_steps = first_steps if self._device.type == "cuda" and has_default_segments() else []
        is_regular = have_same_ops(traces.small, traces.large)
        result = self._refit(self._describe_run(examples), traces, "lines" if is_regular else "aligned")
        if micro is not None and self._loop.splits_batches():
            # Should two parts not fit, this guess stands: the gradients stay from one part to the next.
            guess = [
                curve._replace(constant=curve.constant + result.trained_bytes) for curve in result.curves
            ]
            self._report(replace(result, split_curves=guess))
            split = StepTraces(
                (yield from self._trace(SMALL, parts=2)), (yield from self._trace(LARGE, parts=2))
            )
            result = self._report(replace(result, split_curves=fit_curves(split)))
        if self._trial.timed_sizes is not None or self._memory.budget_bytes:
            recorder.stop()
            if self._trial.timed_sizes is not None:
                result = self._report((yield from self._timed(result, source, micro)))
            if not self._loop.fsdp_ranks:
                result = self._report(replace(result, passes=(yield from self._passes())))
            recorder.include(self._memory.existing_tensors())
            recorder.start()
        # FSDP's own buffers would not survive steps on fake tensors.
        if is_regular and not self._loop.fsdp_ranks:
            yield from self._refine(result, traces)
        raise SystemExit(0)

    def _refine(self, result: Calibration, traces: StepTraces) -> Feeding[None]:
        """Extend the fit with steps on fake tensors, and on a GPU with one step that fills much of it."""
        self._batch, self._examples = self._batch_of(LARGE), LARGE
        self._recorder.is_fake = True
        with (fake_mode := FakeStepMode()), warnings.catch_warnings(action="ignore"):
            near = yield from self._trace(LARGE)
            is_sound = fakes_match(traces.large, near) and not fake_mode.has_invented_a_value
            if is_sound and have_same_ops(near, far := (yield from self._trace(_FAKE))):
                result = self._refit(result, traces := traces._replace(fakes=[near, far]), "fake")
        self._recorder.is_fake = False
        drop_fake_gradients(self._memory.existing_tensors())
        room_bytes = result.capacity_bytes - result.outside_bytes
        least_bytes = result.peak_bytes(1)
        most = self._trial.micro_batch_size or result.most_batch(1)
        size = result.largest(least_bytes + _FULL_SHARE * (room_bytes - least_bytes), most=most)
        is_needed = self._device.type == "cuda" and result.grows and size > LARGE
        if is_needed and have_same_ops(traces.large, full := (yield from self._trace(size))):
            self._refit(result, traces._replace(full=full), result.method)

    def _passes(self) -> Feeding[list[tuple[PassTrace, PassTrace]]]:
        """Trace each pass at two batch sizes, for the recomputation planner."""
        taken = []
        for size in (SMALL, LARGE):
            with self._loop.tracing() as traces:
                yield from self._step(size)
                traces.clear()
                yield from self._step(size)
            taken.append(traces[-_MAX_PASSES:])
        pairs = list(zip(*taken, strict=False))
        is_sound = all(small.is_like(large) and small.examples < large.examples for small, large in pairs)
        return pairs if is_sound else []

    def _refit(self, result: Calibration, traces: StepTraces, method: str) -> Calibration:
        requests = fit_requests(self._first_steps, traces)
        return self._report(replace(result, method=method, curves=fit_curves(traces), requests=requests))

    def _report(self, result: Calibration) -> Calibration:
        self._trial.report(result)
        return result

    def _describe_run(self, examples: int | None) -> Calibration:
        """Return a calibration that has the sizes of the model and the device, and no curves yet."""
        headroom, sizes = self._memory.headroom(), self._memory.expected_sizes()
        on_cpu = self._device.type == "cpu"
        resident_bytes = psutil.Process().memory_info().rss - self._recorder.live_bytes
        tensors_of = self._loop.tensors_of
        one, two = (sum(tensor.nbytes for tensor in tensors_of(self._batch_of(size))) for size in (1, 2))
        return Calibration(
            device=self._device.type,
            device_name="CPU" if on_cpu else torch.cuda.get_device_name(self._device),
            method="none",
            curves=[],
            split_curves=[],
            outside_bytes=resident_bytes if on_cpu else headroom.outside_bytes,
            capacity_bytes=headroom.capacity_bytes,
            parameter_bytes=sizes["parameters"],
            trained_bytes=sizes["gradients"],
            trained_tensors=self._loop.trained_tensors(),
            optimizer_bytes=sizes["optimizer"],
            example_bytes=two - one,
            examples=examples,
            first_batch=self._examples,
            settings=self._loop.settings,
            takes_overrides=self._loop.takes_overrides,
            fsdp_ranks=self._loop.fsdp_ranks,
        )

    def _batch_of(self, size: int) -> Any:
        with self._recorder.paused():
            return self._loop.resized(self._batch, self._examples, size)

    def _step(self, size: int, parts: int = 1) -> Feeding[StepTrace]:
        """Feed steps until the optimizer has stepped, and return their trace."""
        self._loop.set_sizes(size * parts, size if parts > 1 else None)
        for _ in range(_MAX_ACCUMULATION_STEPS):
            held = [self._batch_of(size * parts)]
            self._recorder.include(self._loop.tensors_of(held[0]))
            yield held.pop(), size * parts
            if self._loop.has_stepped():
                break
        return self._recorder.take(size)

    def _trace(self, size: int, parts: int = 1) -> Feeding[StepTrace]:
        """Return the second trace at a size, since the loop's variables hold tensors of the step before."""
        yield from self._step(size, parts)
        return (yield from self._step(size, parts))

    def _timed(
        self, result: Calibration, source: Iterator[Counted], micro: int | None
    ) -> Feeding[Calibration]:
        """Add the time to load an example, and to take a step at each size that was asked for."""
        started_s = time.perf_counter()
        loaded = sum(examples for _, examples in itertools.islice(source, 8))
        result = replace(result, load_seconds=(time.perf_counter() - started_s) / max(loaded, 1))
        room_bytes = 0.8 * (result.capacity_bytes - result.outside_bytes)
        wanted = sorted({self._examples, *(self._trial.timed_sizes or ())})
        sizes = [size for size in wanted if result.peak_bytes(size, micro) <= room_bytes] or [LARGE]
        spreads = []
        for size in sizes:
            self._loop.set_sizes(size, micro)
            batch, ends = self._batch_of(size), [self._now()]
            while len(ends) <= _MIN_TIMED + 1 or (ends[-1] - ends[1] < _TIMED_S and len(ends) < _MAX_TIMED):
                yield batch, size
                ends.append(self._now())
            steps_s = [end - start for start, end in itertools.pairwise(ends[1:])]
            quick_s, seconds, slow_s = statistics.quantiles(steps_s, method="inclusive")
            spreads.append((slow_s - quick_s) / seconds / _INTERQUARTILE_RANGE)
            timings = [*result.step_seconds, (size, seconds)]
            result = self._report(replace(result, step_seconds=timings, step_spread=statistics.mean(spreads)))
        return result

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()
