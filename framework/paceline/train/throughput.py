"""What the present step holds, where a rank's time goes, and how many samples it gets through."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from paceline.distributed.timing import WaitTimer
from paceline.records.summary import Downsampler, Pace, Seconds
from paceline.state import State
from paceline.sync.clock import Clock
from paceline.sync.metrics import SyncMetrics

_SPANS = 64


class ThroughputMeter:
    """Splits this rank's time into compute, sync, waiting and evaluation, and counts its samples.

    Steady time leaves out evaluations, and the early steps, whose memory is measured closely.
    """

    def __init__(self, clock: Clock, waits: WaitTimer, sync_metrics: SyncMetrics) -> None:
        self.samples = self.steady_steps = 0
        self.steady_seconds = 0.0
        self._clock, self._waits, self._sync_metrics = clock, waits, sync_metrics
        self._steady_samples = 0
        self._training_s = self._waiting_s = self._evaluation_s = self._evaluation_in_epochs_s = 0.0
        # The time up to which the present epoch has been counted, and the training time at its last step.
        self._counted_until_s: float | None = None
        self._last_step_s = 0.0
        self._history = Downsampler[None, tuple[float, int]](_SPANS, max)

    def begin_epoch(self) -> None:
        self._counted_until_s, self._last_step_s = time.perf_counter(), self._training_s
        self._waits.is_on = True

    def end_step(self, examples: int, is_typical: bool) -> None:
        self._count()
        if is_typical:
            self.steady_steps += examples > 0
            self._steady_samples += examples
            self.steady_seconds += self._training_s - self._last_step_s
        self._last_step_s = self._training_s
        self._history.add(self._clock.steps, None, (self._training_s, self.samples))

    def end_epoch(self) -> None:
        self._count()
        self._counted_until_s, self._waits.is_on = None, False

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self._count()
        started_s, self._waits.is_on = time.perf_counter(), False
        try:
            yield
        finally:
            seconds = time.perf_counter() - started_s
            self._evaluation_s += seconds
            if self._counted_until_s is not None:
                self._counted_until_s, self._waits.is_on = time.perf_counter(), True
                self._evaluation_in_epochs_s += seconds

    def steady_speed(self) -> float | None:
        return self._steady_samples / self.steady_seconds if self.steady_seconds else None

    def pace(self) -> Pace:
        self._waiting_s += self._waits.take_seconds()
        sync_s, seconds = self._sync_metrics.seconds, None
        if self._training_s:
            compute_s = max(0.0, self._training_s - self._waiting_s - sync_s)
            seconds = Seconds(compute_s, sync_s, self._waiting_s, self._evaluation_s)
        in_epochs_s, history = (
            self._training_s + self._evaluation_in_epochs_s,
            [*self._history.values.values()],
        )
        return Pace(self.samples, in_epochs_s, self._steady_samples, self.steady_seconds, seconds, history)

    def state_dict(self) -> dict[str, Any]:
        self._count()
        history = [(step, *point) for (step, _), point in self._history.values.items()]
        times = {
            "steady_iterations": self.steady_steps,
            "steady_seconds": self.steady_seconds,
            "steady_samples": self._steady_samples,
            "training_s": self._training_s,
            "waiting_s": self._waiting_s,
            "evaluation_s": self._evaluation_s,
            "evaluation_in_passes_s": self._evaluation_in_epochs_s,
            "progress": np.array(history, np.float64),
        }
        return {"stopwatch": times, "samples": self.samples}

    def load_state_dict(self, state: State) -> None:
        times, self.samples = state["stopwatch"], state["samples"]
        self.steady_steps, self.steady_seconds = times["steady_iterations"], times["steady_seconds"]
        self._steady_samples, self._waiting_s = times["steady_samples"], times["waiting_s"]
        self._training_s = self._last_step_s = times["training_s"]
        self._evaluation_s, self._evaluation_in_epochs_s = (
            times["evaluation_s"],
            times["evaluation_in_passes_s"],
        )
        self._waits.clear()
        if self._counted_until_s is not None:
            self._counted_until_s = time.perf_counter()
        # On another number of ranks, this one has inherited other samples than the history counted.
        self._history, saved = Downsampler(_SPANS, max), times["progress"]
        for step, seconds, count in saved.tolist():
            self._history.add(int(step), None, (seconds, int(count * self.samples / saved[:, 2].max())))

    def _count(self) -> None:
        self._waiting_s += self._waits.take_seconds()
        if self._counted_until_s is not None:
            then_s, self._counted_until_s = self._counted_until_s, time.perf_counter()
            self._training_s += self._counted_until_s - then_s


class StepState:
    """Knows the examples of the present step, and whether an optimizer has stepped in it."""

    def __init__(self, clock: Clock, throughput: ThroughputMeter, splits_batches: bool) -> None:
        self.throughput, self._clock, self.splits_batches = throughput, clock, splits_batches
        self.examples = 0
        self.has_optimized = self.has_updated_scaler = self.is_warm = self._has_optimizers = False
        # Whether the batch came with a certain count that is not the length of its first dimension.
        self.is_counted_otherwise = False
        # That length, and whether the count is from the script's own function.
        self.length: int | None = None
        self.has_own_count = False
        # Whether no optimizer has stepped yet, as in a first epoch that only gathers statistics.
        self.awaits_training = False
        # Whether the ranks' gradients count equally by default, since a step's examples are known too late.
        self.weighs_ranks_equally = False

    def watch(self, optimizers: Sequence[Optimizer]) -> list[RemovableHandle]:
        self.awaits_training = self._has_optimizers = bool(optimizers)
        return [optimizer.register_step_post_hook(self._note_optimizer_step) for optimizer in optimizers]

    @property
    def examples_now(self) -> int | None:
        """The examples in this step's batch, or None between steps."""
        return self.examples if self._clock.in_step else None

    @property
    def has_trained(self) -> bool:
        """Whether the step may have changed weights. With no optimizer attached, any step may have."""
        return self.has_optimized or not self._has_optimizers

    @property
    def is_typical(self) -> bool:
        """Whether the step's time is typical of training."""
        return self.is_warm and not self.awaits_training

    def begin(self, examples: int, is_warm: bool) -> None:
        self.examples, self.is_warm = examples, is_warm
        self.has_optimized = self.has_updated_scaler = False

    def end(self, finished: bool) -> None:
        self.throughput.samples += finished * self.examples

    def state_dict(self) -> dict[str, Any]:
        return self.throughput.state_dict() | {"examples": self.examples, "stepped": self.has_optimized}

    def load_state_dict(self, state: State) -> None:
        self.throughput.load_state_dict(state)
        self.has_optimized = state["stepped"]

    def _note_optimizer_step(self, *_: object) -> None:
        self.has_optimized, self.awaits_training = True, False
