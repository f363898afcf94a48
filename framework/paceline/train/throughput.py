"""Measures where a rank's time goes, and how many samples it gets through."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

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
