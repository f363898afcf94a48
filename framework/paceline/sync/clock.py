"""Counting iterations, so that all ranks agree on when things are due."""

import sys
from collections.abc import Mapping
from typing import Any

from paceline.sync.queue import Queue

_SAVED = ("steps", "position", "passes", "_pass_start", "_strides", "_seen")
_MOST_PERIODS = 8


class Clock:
    """`position` is the run's time: the iterations finished by the rank that has done the most.

    It equals `steps` until some rank's stream ends early; that rank then skips ahead. While ranks draw from
    a queue, it counts the queue's rounds instead.
    """

    def __init__(self, max_steps: int | None) -> None:
        self.steps = 0
        self.position = 0
        self.passes = 0
        self.in_iteration = False
        self.was_asked_due = False
        self.queue: Queue | None = None
        # How far this iteration moves the run's time, as this rank sees it.
        self.stride = 1
        self.in_pass, self._max_steps = False, max_steps or sys.maxsize
        self._pass_start = self._strides = 0
        self._seen = (0, 0)
        self._periods: set[int] = set()

    def begin_pass(self) -> None:
        self.passes += 1
        self.in_pass, self._pass_start = True, self.position

    def begin_step(self, closes_queue: bool) -> None:
        self.in_iteration = True
        sure = self.position
        if self.queue:
            present, sure_round = self.queue.start_iteration(closes_queue)
            self.position = self._pass_start + present
            sure = self._pass_start + sure_round if sure_round >= 0 else self._seen[1]
        self._seen = (self._seen[1], sure)
        reached = min(self.position + 1, self._max_steps)
        self.stride, self._strides = reached - self._strides if self.queue else 1, reached

    def end_step(self, finished: bool) -> None:
        self.in_iteration, self.stride = False, 1
        self.steps += finished
        self.position += finished

    def end_pass(self, positions: list[int]) -> None:
        self.in_pass, self.position, self.queue = False, max(positions), None

    def may_be_due(self) -> bool:
        """Whether `due` may be true in the next iteration, going by the n that it has been asked about."""
        return self.position == self._pass_start or any(self.position % n == 0 for n in self._periods)

    def state(self) -> dict[str, Any]:
        return {key.lstrip("_"): getattr(self, key) for key in _SAVED} | {"periods": sorted(self._periods)}

    def restore(self, state: Mapping[str, Any]) -> None:
        for key in _SAVED:
            setattr(self, key, state[key.lstrip("_")])
        self.stride, self._periods = 1, set(state["periods"])
        if self.queue:
            # It holds only the batches that were left, and counts its rounds from here.
            self._pass_start, self._seen = self.position, (self.position - 1, self.position - 1)

    def due(self, n: int) -> bool:
        self.was_asked_due = True
        if len(self._periods) < _MOST_PERIODS:
            self._periods.add(n)
        if self.queue:
            return self._seen[1] // n > self._seen[0] // n
        if self.in_pass:
            return self.position > 0 and self.position % n == 0
        return self.position // n > self._pass_start // n
