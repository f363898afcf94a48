"""Times work on the host or on a GPU, without waiting for the GPU."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator, MutableSequence
from contextlib import AbstractContextManager
from typing import Any

import torch

# Seconds on the host, or a CUDA event.
Stamp = Any
Span = tuple[Stamp, Stamp]


def stamp(device: torch.device) -> Stamp:
    """Mark the time at which the device will have done what it was given so far."""
    if device.type != "cuda":
        return time.perf_counter()
    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))


def seconds_between(start: Stamp, end: Stamp) -> float:
    """Return the time between two stamps, waiting for a GPU that has not come that far."""
    if isinstance(end, float):
        return float(end - start)
    if not end.query():
        start.synchronize()
        end.synchronize()
    return float(start.elapsed_time(end) / 1000)


def has_passed(moment: Stamp) -> bool:
    return isinstance(moment, float) or bool(moment.query())


class WaitTimer:
    """Adds up the time for which this rank's device is idle while the host waits for other ranks."""

    def __init__(self, device: torch.device) -> None:
        # Waits count only while this is set.
        self.is_on = False
        self.device = device
        # While it is a list, it gets every span in which this rank waits or syncs.
        self.pauses: list[Span] | None = None
        self._spans: deque[Span] = deque()
        self._is_paused = False

    def waiting(self) -> AbstractContextManager[None]:
        """Return the context for a wait of the host's."""
        return self.pausing(self._spans) if self.is_on and not self._is_paused else contextlib.nullcontext()

    def waiting_in_backward(self) -> AbstractContextManager[None]:
        """Return the context for a wait that is worth timing only for `pauses`."""
        return contextlib.nullcontext() if self.pauses is None or self._is_paused else self.pausing([])

    @contextlib.contextmanager
    def pausing(self, spans: MutableSequence[Span]) -> Iterator[None]:
        """Add this context's span to `spans`. Waits inside it are not counted again."""
        start, was_paused, self._is_paused = stamp(self.device), self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused
        spans.append(span := (start, stamp(self.device)))
        if self.pauses is not None and not was_paused:
            self.pauses.append(span)

    def take_seconds(self) -> float:
        """Return the length of the waits that the device has come past since the last call."""
        seconds = 0.0
        # A broken device raises here, and its run still needs a report.
        with contextlib.suppress(RuntimeError):
            while self._spans and has_passed(self._spans[0][1]):
                seconds += seconds_between(*self._spans.popleft())
        return seconds

    def clear(self) -> None:
        self._spans.clear()
