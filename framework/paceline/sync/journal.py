"""Logging each sync's time, its bytes, and how far the replicas had drifted apart."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from paceline.sync.layout import Chunk, in_memory_order, windows
from paceline.sync.replica import Replica

Record = Callable[[int, dict[str, Any]], None]

_WINDOWS, _WINDOW_NUMEL = 64, 64


class Journal:
    """A GPU's sync is timed by events, and is logged once they are seen to be done."""

    def __init__(self, device: torch.device, record: Record) -> None:
        self.seconds = 0.0
        self._device, self._record = device, record
        self._pending: deque[tuple[int, dict[str, Any], Any, Any]] = deque()
        self._sampled: tuple[int, Chunk] | None = None

    @contextlib.contextmanager
    def entry(self, step: int, sent_bytes: Callable[[], int]) -> Iterator[dict[str, Any]]:
        values: dict[str, Any] = {"sync_drift": None}
        start, before = self._now(), sent_bytes()
        yield values
        self._pending.append((step, {"sync_bytes": sent_bytes() - before, **values}, start, self._now()))
        self.flush()

    def flush(self, wait: bool = False) -> None:
        while self._pending:
            step, values, start, end = self._pending[0]
            if isinstance(end, float):
                seconds = end - start
            elif wait or end.query():
                if wait:
                    end.synchronize()
                seconds = start.elapsed_time(end) / 1000
            else:
                return
            self.seconds += seconds
            self._record(step, {"sync_seconds": seconds, **values})
            self._pending.popleft()

    def sample(self, replica: Replica) -> Tensor:
        """Up to 4,096 of the weights, from the same places on every rank."""
        if self._sampled is None or self._sampled[0] != replica.version:
            views = [in_memory_order(tensor) for tensor in replica.trained.values()]
            pieces = windows(views, _WINDOWS, _WINDOW_NUMEL)
            chunk = Chunk(torch.float32, torch.float32, 1, pieces, sum(piece.numel() for piece in pieces))
            self._sampled = (replica.version, chunk)
        chunk = self._sampled[1]
        sample = torch.empty(chunk.numel, dtype=torch.float32, device=self._device)
        chunk.pack_once(sample)
        return sample

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))


def drift(sample: Tensor, reference: Tensor) -> Tensor:
    """The distance between them, as a share of the reference's size."""
    distance: Tensor = torch.dist(sample, reference) / torch.linalg.vector_norm(reference)
    return distance
