"""Inside a calibration trial: feeding the user's loop batches of chosen sizes, and recording its steps."""

import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import psutil
import torch

from paceline.memory.allocator import has_default_packing
from paceline.memory.monitor import Memory
from paceline.sizing.calibration import Calibration
from paceline.sizing.predictor import Traces, agree, fit, have_same_ops, requests_of
from paceline.sizing.recorder import Recorder, Trace
from paceline.sizing.trial import Trial

T = TypeVar("T")
Counted = tuple[Any, int]
Feeding = Generator[Counted, None, T]

# A batch of one runs other ops than any larger batch.
SMALL, LARGE, _FAKE = 2, 4, 64
_FIRST_STEPS, _MOST_ITERATIONS_IN_A_STEP = 3, 130
_TIMED_S, _LEAST_TIMED, _MOST_TIMED = 1.5, 3, 100


@dataclass(frozen=True)
class Handles:
    """What a calibration needs of the training loop."""

    resized: Callable[[Any, int, int], Any]  # A batch and its examples, to one of that many on the device.
    set_sizes: Callable[[int, int | None], None]  # The batch size and the micro-batch size.
    has_stepped: Callable[[], bool]
    splits_batches: Callable[[], bool]
    tensors_of: Callable[[Any], Iterator[torch.Tensor]]
    settings: dict[str, str]


class Calibrator:
    """Each stage reports as it ends, since the next may run out of memory, or fail on fake tensors."""

    def __init__(self, trial: Trial, device: torch.device, memory: Memory, handles: Handles) -> None:
        self._trial, self._device, self._memory, self._handles = trial, device, memory, handles
        self._recorder = Recorder(device)

    def feed(self, source: Iterator[Counted], examples: int | None, micro: int | None) -> Iterator[Counted]:
        if (first := next(source, None)) is None:
            return
        self._batch, self._examples = first
        result = self._report(self._facts(examples))
        recorder = self._recorder
        recorder.include(self._memory.existing_tensors())
        recorder.start()
        first_steps = [recorder.take(0)]
        for _ in range(_FIRST_STEPS):
            first_steps.append((yield from self._step(SMALL)))
        traces = Traces(first_steps[-1], (yield from self._trace(LARGE)))
        is_regular = have_same_ops(traces.small, traces.large)
        first_steps = first_steps if self._device.type == "cuda" and has_default_packing() else []
        result = replace(self._facts(examples), method="lines" if is_regular else "aligned")
        result = self._report(replace(result, curves=fit(traces), requests=requests_of(first_steps, traces)))
        if micro is not None and self._handles.splits_batches():
            split = Traces((yield from self._trace(SMALL, parts=2)), (yield from self._trace(LARGE, parts=2)))
            result = self._report(replace(result, split_curves=fit(split)))
        if self._trial.timed_sizes is not None:
            recorder.stop()
            result = self._report((yield from self._timed(result, source, micro)))
            recorder.include(self._memory.existing_tensors())
            recorder.start()
        if is_regular and (fakes := (yield from self._fakes(traces.large))):
            traces = traces._replace(fakes=fakes)
            requests = requests_of(first_steps, traces)
            self._report(replace(result, method="fake", curves=fit(traces), requests=requests))
        raise SystemExit(0)

    def _fakes(self, real: Trace) -> Feeding[list[Trace]]:
        """Empty where fake tensors are not sound."""
        from paceline.sizing.faking import Faking

        self._batch, self._examples = self._batch_of(LARGE), LARGE
        self._recorder.is_fake = True
        with Faking(), warnings.catch_warnings(action="ignore"):
            if not agree(real, near := (yield from self._trace(LARGE))):
                return []
            far = yield from self._trace(_FAKE)
        return [near, far] if have_same_ops(near, far) else []

    def _report(self, result: Calibration) -> Calibration:
        self._trial.report(result)
        return result

    def _facts(self, examples: int | None) -> Calibration:
        room, sizes, on_cpu = self._memory.room(), self._memory.expected_sizes(), self._device.type == "cpu"
        resident_bytes = psutil.Process().memory_info().rss - self._recorder.live_bytes
        tensors_of = self._handles.tensors_of
        one, two = (sum(tensor.nbytes for tensor in tensors_of(self._batch_of(size))) for size in (1, 2))
        return Calibration(
            device=self._device.type,
            device_name="CPU" if on_cpu else torch.cuda.get_device_name(self._device),
            method="none",
            curves=[],
            split_curves=[],
            outside_bytes=resident_bytes if on_cpu else room.outside_bytes,
            capacity_bytes=room.capacity_bytes,
            parameter_bytes=sizes["parameters"],
            trained_bytes=sizes["gradients"],
            trained_tensors=sum(tensor.requires_grad for tensor in self._memory.existing_tensors()),
            optimizer_bytes=sizes["optimizer"],
            example_bytes=two - one,
            examples=examples,
            first_batch=self._examples,
            settings=self._handles.settings,
        )

    def _batch_of(self, size: int) -> Any:
        with self._recorder.paused():
            return self._handles.resized(self._batch, self._examples, size)

    def _step(self, size: int, parts: int = 1) -> Feeding[Trace]:
        """As many iterations as one step of the optimizer takes."""
        self._handles.set_sizes(size * parts, size if parts > 1 else None)
        for _ in range(_MOST_ITERATIONS_IN_A_STEP):
            held = [self._batch_of(size * parts)]
            self._recorder.include(self._handles.tensors_of(held[0]))
            yield held.pop(), size * parts
            if self._handles.has_stepped():
                break
        return self._recorder.take(size)

    def _trace(self, size: int, parts: int = 1) -> Feeding[Trace]:
        """The second step at a size counts, since the loop's variables hold tensors of the one before."""
        yield from self._step(size, parts)
        return (yield from self._step(size, parts))

    def _timed(
        self, result: Calibration, source: Iterator[Counted], micro: int | None
    ) -> Feeding[Calibration]:
        started_s = time.perf_counter()
        loaded = sum(examples for _, examples in itertools.islice(source, 8))
        result = replace(result, load_seconds=(time.perf_counter() - started_s) / max(loaded, 1))
        room_bytes = 0.8 * (result.capacity_bytes - result.outside_bytes)
        wanted = sorted({self._examples, *(self._trial.timed_sizes or ())})
        sizes = [size for size in wanted if result.peak_bytes(size, micro) <= room_bytes] or [LARGE]
        for size in sizes:
            self._handles.set_sizes(size, micro)
            batch, ends = self._batch_of(size), [self._now()]
            while len(ends) <= _LEAST_TIMED + 1 or (
                ends[-1] - ends[1] < _TIMED_S and len(ends) < _MOST_TIMED
            ):
                yield batch, size
                ends.append(self._now())
            seconds = statistics.median(end - start for start, end in itertools.pairwise(ends[1:]))
            result = self._report(replace(result, step_seconds=[*result.step_seconds, (size, seconds)]))
        return result

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()
