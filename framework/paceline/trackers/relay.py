"""Brings every rank's logged rows to rank 0, and averages them by step. No step waits for any of it."""

import json
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from paceline.distributed.worker import Worker
from paceline.records.metrics import Row
from paceline.sync.coordinator import Coordinator, Op
from paceline.trackers.targets import Delivery, Point, Target, check_target, tracker_for

_PERIOD_S = 0.25
# Until it hears of a tracker, a rank keeps only its latest rows. The store limits a value's size.
_MOST_ROWS = 1000
# Memory is sent at each power of two, and then at this distance.
_STEPS_BETWEEN_FIGURES = 1024
# A job that has been preempted or has failed is about to be killed.
_HURRIED_WAIT_S, _LONGEST_WAIT_S = 10.0, 60.0

Figures = Callable[[], dict[str, float]]


class Trackers:
    """Holds a run's trackers. Other ranks post their rows in the store, on the heartbeat's thread.

    With each post, a rank names the first step for which it may still log. Rank 0 hands on the steps before
    the earliest of those.
    """

    def __init__(self, worker: Worker, run_dir: Path, is_trial: bool) -> None:
        self._worker, self._heartbeat, self._run_dir = worker, worker.heartbeat, run_dir
        self._is_trial, self._has_ended = is_trial, False
        self._deliveries: list[Delivery] = []
        # A step may take the first lock. Only the second is held while the store is called.
        self._lock, self._posting = threading.Lock(), threading.Lock()
        self._rows: list[Point] = []
        # By rank: the first step that is still open, and the number of posts so far.
        self._open_steps, self._posts = [0] * worker.size, [0] * worker.size
        self._posted_step = 0
        # On rank 0, each rank's values by step and name.
        self._values: dict[int, dict[str, dict[int, list[Any]]]] = {}
        self._next_beat_s = self._next_step_s = 0.0
        self._heartbeat.subscribe(self)

    @property
    def is_on(self) -> bool:
        return bool(self._deliveries) or "tracked" in self._heartbeat.flags

    def add(self, target: Target, config: Mapping[str, Any], is_resumed: bool) -> None:
        """Serve `run.log_to`. Only rank 0 has to call it."""
        target = check_target(target)
        if self._worker.rank == 0 and not self._is_trial:
            self._deliveries.append(Delivery(tracker_for(target, self._run_dir, config, is_resumed)))
            self._heartbeat.post("tracked", True)

    def write(self, rows: list[Row]) -> None:
        with self._lock:
            self._rows += [(row.step, row.values) for row in rows]
            if not self.is_on:
                del self._rows[:-_MOST_ROWS]

    def after_step(self, step: int, first_open_step: Callable[[int], int], memory: Figures) -> None:
        if not self.is_on:
            return
        if step & (step - 1) == 0 or step % _STEPS_BETWEEN_FIGURES == 0:
            self.write([Row(step, 0.0, memory())])
        self._open_steps[self._worker.rank] = first_open_step(step)
        if self._deliveries and (now_s := time.monotonic()) > self._next_step_s:
            self._next_step_s = now_s + _PERIOD_S
            self._hand_on(min(self._open_steps))

    def on_beat(self) -> None:
        if not self.is_on or time.monotonic() < self._next_beat_s:
            return
        self._next_beat_s = time.monotonic() + _PERIOD_S
        if self._worker.rank == 0:
            self._fetch()
        else:
            self._post()

    def collect(self, coordinator: Coordinator, step: int, memory: Figures) -> None:
        """Bring the last rows to rank 0, at the end of the run. All ranks call it together."""
        if not any(coordinator.all_gather(Op.END_RUN, self.is_on)):
            return
        last = (step, memory())
        with self._posting:
            self._has_ended = True
            rest = [*self._take_rows(), last]
        gathered = coordinator.all_gather(Op.END_RUN, rest)
        if self._worker.rank == 0:
            self._fetch()
            for rank, rows in enumerate(gathered):
                self._add(rank, rows)

    def close(self, status: str) -> None:
        """Deliver all that has reached this rank, and end the tracked runs."""
        self._hand_on(math.inf)
        is_hurried = status in ("preempted", "failed")
        patience_s = min(self._worker.timeout_s, _HURRIED_WAIT_S if is_hurried else _LONGEST_WAIT_S)
        while self._deliveries:
            self._deliveries.pop().close(status, patience_s, is_hurried)

    def _take_rows(self) -> list[Point]:
        with self._lock:
            rows, self._rows = self._rows, []
        return rows

    def _post(self) -> None:
        rank = self._worker.rank
        with self._posting:
            # Read first, so that all rows of earlier steps are among those taken.
            open_step = self._open_steps[rank]
            rows = [] if self._has_ended else self._take_rows()
            for start in range(0, len(rows) or open_step != self._posted_step, _MOST_ROWS):
                if start + _MOST_ROWS >= len(rows):
                    self._posted_step = open_step
                post = (self._posted_step, rows[start : start + _MOST_ROWS])
                self._heartbeat.post(f"rows/{rank}/{self._posts[rank]}", post)
                self._posts[rank] += 1

    def _fetch(self) -> None:
        with self._posting:
            for rank in range(1, self._worker.size):
                while (store := self._heartbeat.store).check([key := f"rows/{rank}/{self._posts[rank]}"]):
                    open_step, rows = json.loads(store.get(key))
                    store.delete_key(key)
                    self._add(rank, rows)
                    self._open_steps[rank], self._posts[rank] = open_step, self._posts[rank] + 1

    def _add(self, rank: int, rows: Iterable[Point]) -> None:
        with self._lock:
            for step, values in rows:
                of_step = self._values.setdefault(step, {})
                for name, value in values.items():
                    if value is not None:
                        of_step.setdefault(name, defaultdict(list))[rank].append(value)

    def _hand_on(self, first_open_step: float) -> None:
        self._add(0, self._take_rows())
        with self._lock:
            steps = sorted(step for step in self._values if step < first_open_step)
            ready = [(step, self._values.pop(step)) for step in steps]
        points = [(step, {name: _mean(each) for name, each in own.items()}) for step, own in ready if own]
        for delivery in self._deliveries if points else ():
            delivery.send(points)


def _mean(by_rank: Mapping[int, list[Any]]) -> Any:
    """Return the mean of the ranks' means. Of text, the lowest rank's latest stands for all."""
    first, values = by_rank[min(by_rank)][-1], [value for own in by_rank.values() for value in own]
    if any(isinstance(value, str) for value in values) or all(value == first for value in values):
        return first
    return sum(sum(own) / len(own) for _, own in sorted(by_rank.items())) / len(by_rank)
