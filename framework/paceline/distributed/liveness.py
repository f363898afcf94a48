"""Telling a rank that is lost from one that is only busy, by its heartbeat."""

import time
from collections.abc import Callable, Collection

# The last pulse of a rank whose run has ended.
FAREWELL = 0
# Compiling or unpickling holds the GIL, and so stops a sound rank's pulse for some seconds.
LEAST_SILENCE_S = 10.0
_LONGEST_TICK_S = 2.0
_POLL_S = 0.5


class AwakeClock:
    """A clock that skips the time for which the process was suspended. It must be read every second or so."""

    def __init__(self) -> None:
        self._seconds, self._read_s = 0.0, time.monotonic()

    def now(self) -> float:
        before_s, self._read_s = self._read_s, time.monotonic()
        self._seconds += min(self._read_s - before_s, _LONGEST_TICK_S)
        return self._seconds


class PeerMonitor:
    """Finds the ranks whose pulse has stopped for good.

    It follows only `nearest` until one of those falls silent, so a sound job's load on the store grows with
    the number of ranks, and not with its square.
    """

    def __init__(
        self,
        nearest: Collection[int],
        others: Collection[int],
        timeout_s: float,
        read_pulses: Callable[[Collection[int]], list[int]],
        has_ended: Callable[[int], bool],
    ) -> None:
        self._nearest, self._others, self._timeout_s = nearest, others, max(timeout_s, LEAST_SILENCE_S)
        self._read_pulses, self._has_ended = read_pulses, has_ended
        self._clock = AwakeClock()
        self._next_poll_s = 0.0
        # Each rank's latest pulse and this rank's progress, with the time at which they were first seen.
        self._pulses: dict[int, tuple[int, float]] = {}
        self._progress = (0, 0.0)
        self._silent: list[int] = []

    def find_lost(self, own_progress: int) -> list[int]:
        """Return the silent ranks whose process has ended, or that have held this one up for the timeout."""
        now_s = self._clock.now()
        if now_s < self._next_poll_s:
            return []
        self._next_poll_s = now_s + _POLL_S
        if own_progress != self._progress[0]:
            self._progress = (own_progress, now_s)
        # This comes before the pulses are read, so that the farewell of a rank that has exited is seen.
        ended = [rank for rank in self._silent if self._has_ended(rank)]
        self._poll(self._others if self._silent else self._nearest, now_s)
        if dead := [rank for rank in self._silent if rank in ended]:
            return dead
        silences_s = {rank: now_s - max(self._pulses[rank][1], self._progress[1]) for rank in self._silent}
        if max(silences_s.values(), default=0.0) <= self._timeout_s:
            return []
        # The ranks of a lost node fall silent together, but the nearest is noticed first.
        return [rank for rank, seconds in silences_s.items() if seconds > self._timeout_s / 2]

    def _poll(self, ranks: Collection[int], now_s: float) -> None:
        self._silent = []
        for rank, pulse in zip(ranks, self._read_pulses(ranks), strict=True):
            if pulse == FAREWELL or rank not in self._pulses or self._pulses[rank][0] != pulse:
                self._pulses[rank] = (pulse, now_s)
            else:
                self._silent.append(rank)
