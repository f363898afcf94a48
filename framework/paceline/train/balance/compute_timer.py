"""Times what a rank computes in a step, without its waits for the others, and without waiting for a GPU."""

import statistics
from collections import deque
from typing import NamedTuple

from paceline.distributed.timing import Span, Stamp, WaitTimer, has_passed, seconds_between, stamp
from paceline.records.summary import Compute

# For the report alone, these first steps are timed, and then one in so many.
_FIRST_STEPS, _SPACING = 32, 16
_KEPT_STEPS = 50


class Timing(NamedTuple):
    """A step's examples, and the seconds that loading and computing them took."""

    examples: int
    seconds: float


class ComputeTimer:
    """Keeps the `timings` of the latest steps. On a GPU, each comes once the device has passed that step."""

    def __init__(self, waits: WaitTimer, times_all: bool) -> None:
        self._waits, self._times_all = waits, times_all
        self._timings: deque[Timing] = deque(maxlen=_KEPT_STEPS)
        self._pending: deque[tuple[int, Span, list[Span]]] = deque()
        self._start: Stamp = None
        self._steps = 0

    def begin(self) -> None:
        self._steps += 1
        if self._times_all or self._steps <= _FIRST_STEPS or self._steps % _SPACING == 0:
            self._start, self._waits.pauses = stamp(self._waits.device), []

    def cancel(self) -> None:
        self._waits.pauses = None

    def end(self, examples: int) -> None:
        if (pauses := self._waits.pauses) is not None:
            self._pending.append((examples, (self._start, stamp(self._waits.device)), pauses))
            self.cancel()
            self._read()

    def forget(self) -> None:
        self._timings.clear()
        self._pending.clear()

    def seconds_of(self, examples: int) -> list[float]:
        """Return the times of the latest steps that had so many examples."""
        self._read()
        return [each.seconds for each in self._timings if each.examples == examples]

    def summary(self) -> Compute | None:
        """Return the quartiles of the steps' times, for a step of their mean size."""
        if len(self._timings) < 2:
            return None
        examples = statistics.fmean(each.examples for each in self._timings)
        times = [each.seconds * examples / each.examples for each in self._timings]
        low, median, high = statistics.quantiles(times, method="inclusive")
        return Compute(examples, len(times), low, median, high)

    def _read(self) -> None:
        while self._pending and has_passed(self._pending[0][1][1]):
            examples, step, pauses = self._pending.popleft()
            seconds = seconds_between(*step) - sum(seconds_between(*each) for each in pauses)
            if examples and seconds > 0:
                self._timings.append(Timing(examples, seconds))
