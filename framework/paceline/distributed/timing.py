"""Timing work on the host or on a GPU, without waiting for the GPU."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

# Seconds on the host, or a CUDA event.
Stamp = Any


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
        self._device = device
        self._spans: deque[tuple[Stamp, Stamp]] = deque()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        start = stamp(self._device) if self.is_on else None
        yield
        if start is not None:
            self._spans.append((start, stamp(self._device)))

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
