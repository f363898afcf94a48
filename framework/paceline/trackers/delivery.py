"""Calls a tracker on a thread of its own, so that a slow or failing one costs training nothing."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from paceline.trackers.targets import Tracker

log = logging.getLogger(__name__)

# A step, and the values at it.
Point = tuple[int, dict[str, Any]]

_SLOW_S = 1.0


class Delivery:
    """Opens one tracker, gives it points in order, and closes it. It warns once of each kind of trouble."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        # Lists of points, and last the run's status.
        self._queue: queue.SimpleQueue[list[Point] | str] = queue.SimpleQueue()
        self._calls = 0
        self._warned: set[str] = set()
        self._thread = threading.Thread(target=self._deliver, name="paceline-tracker", daemon=True)
        self._thread.start()

    def send(self, points: list[Point]) -> None:
        self._queue.put(points)

    def close(self, status: str, patience_s: float, is_hurried: bool) -> None:
        """Wait for the rest to be delivered, until one call has taken `patience_s`, or all if hurried."""
        self._queue.put(status)
        while True:
            calls = self._calls
            self._thread.join(patience_s)
            if not self._thread.is_alive():
                return
            if is_hurried or self._calls == calls:
                self._warn("stuck", f"has not finished in {patience_s:g} s, so it misses the last steps")
                return

    def _deliver(self) -> None:
        is_open = self._call(self._tracker.open)
        behind_s = 0.0
        while not isinstance(points := self._queue.get(), str):
            started_s = time.monotonic()
            for step, values in points if is_open else ():
                self._call(self._tracker.log, step, dict(values))
            if is_open:
                self._call(self._tracker.flush)
            behind_s += time.monotonic() - started_s
            if behind_s > _SLOW_S:
                self._warn("slow", "is slow. Training goes on at full speed, and the run's end waits for it")
            behind_s *= not self._queue.empty()
        if is_open:
            self._call(self._tracker.close, points)

    def _call(self, method: Callable[..., object], *arguments: object) -> bool:
        try:
            method(*arguments)
        except (Exception, SystemExit) as error:
            self._warn("failed", f"has failed, and training goes on: {type(error).__name__}: {error}")
            return False
        finally:
            self._calls += 1
        return True

    def _warn(self, kind: str, problem: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning(
                "The tracker %s %s. metrics.jsonl has every value.", self._tracker.name, problem.rstrip(".")
            )
