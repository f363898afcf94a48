"""Where a rank's time goes, and how many samples it gets through."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from paceline.records.history import Downsampler
from paceline.records.snapshot import Pace
from paceline.records.summary import Seconds
from paceline.sync.controller import Controller
from paceline.sync.journal import Stamp, seconds_between, stamp

_SPANS = 64
_SAVED = (
    "steady_iterations",
    "steady_seconds",
    "_steady_samples",
    "_training_s",
    "_waiting_s",
    "_evaluation_s",
    "_evaluation_in_passes_s",
)


class Stopwatch:
    """Steady time leaves out evaluations, and the early iterations, which are measured closely."""

    def __init__(self, controller: Controller) -> None:
        self.samples = self.steady_iterations = 0
        self.steady_seconds = 0.0
        self._controller = controller
        self._steady_samples = 0
        self._training_s = self._waiting_s = self._evaluation_s = self._evaluation_in_passes_s = 0.0
        # The time, and the wait for other ranks, up to which the present pass has been counted.
        self._mark: tuple[float, float] | None = None
        self._uncounted_s = 0.0
        self._progress = Downsampler[None, tuple[float, int]](_SPANS, max)
        self._device = controller.world.device
        # The events around each meeting that the GPU has yet to reach.
        self._meetings: deque[tuple[Stamp, Stamp]] = deque()
        self._is_evaluating = False
        if self._device.type == "cuda":
            controller.world.timing_wait = self._timing_wait

    def begin_pass(self) -> None:
        self._mark, self._uncounted_s = self._now(), self._training_s

    def end_step(self, examples: int, is_steady: bool) -> None:
        self._count()
        self.samples += examples
        if is_steady:
            self.steady_iterations += examples > 0
            self._steady_samples += examples
            self.steady_seconds += self._training_s - self._uncounted_s
        self._uncounted_s = self._training_s
        self._progress.add(self._controller.clock.steps, None, (self._training_s, self.samples))

    def end_pass(self) -> None:
        self._count()
        self._mark = None

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self._count()
        started_s, self._is_evaluating = time.perf_counter(), True
        try:
            yield
        finally:
            self._is_evaluating = False
            seconds = time.perf_counter() - started_s
            self._evaluation_s += seconds
            if self._mark:
                self._mark = self._now()
                self._evaluation_in_passes_s += seconds

    def steady_speed(self) -> float | None:
        return self._steady_samples / self.steady_seconds if self.steady_seconds else None

    def pace(self) -> Pace:
        self._count_meetings()
        sync_s, seconds = self._controller.sync_seconds, None
        if self._training_s:
            compute_s = max(0.0, self._training_s - self._waiting_s - sync_s)
            seconds = Seconds(compute_s, sync_s, self._waiting_s, self._evaluation_s)
        in_passes_s, progress = (
            self._training_s + self._evaluation_in_passes_s,
            [*self._progress.values.values()],
        )
        return Pace(self.samples, in_passes_s, self._steady_samples, self.steady_seconds, seconds, progress)

    def state(self) -> dict[str, Any]:
        self._count()
        progress = np.array(
            [(step, *point) for (step, _), point in self._progress.values.items()], np.float64
        )
        return {key.lstrip("_"): getattr(self, key) for key in _SAVED} | {"progress": progress}

    def restore(self, state: Mapping[str, Any], samples: int) -> None:
        for key in _SAVED:
            setattr(self, key, state[key.lstrip("_")])
        self._meetings.clear()
        self.samples, self._uncounted_s, self._mark = samples, self._training_s, self._mark and self._now()
        self._progress = Downsampler(_SPANS, max)
        for step, seconds, count in state["progress"].tolist():
            self._progress.add(
                int(step), None, (seconds, int(count * samples / state["progress"][:, 2].max()))
            )

    @contextlib.contextmanager
    def _timing_wait(self) -> Iterator[None]:
        """A GPU works through its queue while the host is in a meeting, so only its idle time is a wait."""
        start = stamp(self._device) if self._mark and not self._is_evaluating else None
        yield
        if start is not None:
            self._meetings.append((start, stamp(self._device)))

    def _count_meetings(self) -> None:
        # A broken device raises here, and its run still needs a report.
        with contextlib.suppress(RuntimeError):
            while self._meetings and self._meetings[0][1].query():
                self._waiting_s += seconds_between(*self._meetings.popleft())

    def _now(self) -> tuple[float, float]:
        return time.perf_counter(), 0.0 if self._device.type == "cuda" else self._controller.meetings.waited_s

    def _count(self) -> None:
        self._count_meetings()
        if self._mark:
            (then_s, waited_s), self._mark = self._mark, self._now()
            self._training_s += self._mark[0] - then_s
            self._waiting_s += self._mark[1] - waited_s
