"""Logs each sync's time, its bytes, and how far the replicas had drifted apart."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from paceline.distributed.timing import Span, WaitTimer, has_passed, seconds_between
from paceline.state import State
from paceline.sync.layout import Chunk, windows
from paceline.sync.replica_slice import ReplicaSlice

# Logs values at a step.
LogFn = Callable[[int, dict[str, Any]], None]

_WINDOWS, _WINDOW_NUMEL = 64, 64


class SyncMetrics:
    """Logs `sync_seconds`, `sync_bytes` and `sync_drift`. A GPU's sync is logged once its events are done."""

    def __init__(self, waits: WaitTimer, log: LogFn) -> None:
        self.seconds = 0.0
        # What the next line has to count beside its own sync.
        self.carried_bytes = 0
        self._waits, self._log = waits, log
        self._spans: list[Span] = []
        self._pending: deque[tuple[int, str, dict[str, Any], list[Span]]] = deque()
        self._sampled: tuple[int, Chunk] | None = None

    def timing(self) -> AbstractContextManager[None]:
        """Time a span for which training is held up. The next line counts it."""
        return self._waits.pausing(self._spans)

    def write(self, step: int, sent_bytes: int, drift: Tensor | float | None = None) -> None:
        values = {"sync_bytes": sent_bytes + self.carried_bytes, "sync_drift": drift}
        self._pending.append((step, "sync_seconds", values, self._spans))
        self._spans, self.carried_bytes = [], 0
        self.flush()

    def flush(self, wait: bool = False) -> None:
        while self._pending:
            step, name, values, spans = self._pending[0]
            if not (wait or all(has_passed(end) for _, end in spans)):
                return
            seconds = sum(seconds_between(*span) for span in spans)
            self.seconds += seconds
            self._log(step, {name: seconds, **values})
            self._pending.popleft()

    def flush_until(self, step: int) -> int:
        """Log the syncs that have ended, and return the earliest step, up to this one, that awaits a line."""
        self.flush()
        return self._pending[0][0] if self._pending else step

    def state_dict(self) -> dict[str, Any]:
        self.flush(wait=True)
        return {"sync_seconds": self.seconds}

    def load_state_dict(self, state: State) -> None:
        self.seconds = state["sync_seconds"]

    def sample(self, shard: ReplicaSlice) -> Tensor:
        """Return this rank's share of up to 4,096 of the weights, from the same places in every replica."""
        if self._sampled is None or self._sampled[0] != shard.replica.version:
            pieces = windows([*shard.views.values()], -(-_WINDOWS // shard.parts), _WINDOW_NUMEL)
            numel = sum(piece.numel() for piece in pieces)
            chunk = Chunk(torch.float32, torch.float32, 1, pieces, numel, numel)
            self._sampled = (shard.replica.version, chunk)
        chunk = self._sampled[1]
        sample = torch.empty(chunk.numel, dtype=torch.float32, device=self._waits.device)
        chunk.pack_once(sample)
        return sample


class IslandMetrics(SyncMetrics):
    """Logs what goes on inside an island as `sync_island_seconds` and `sync_island_bytes`, through `main`."""

    def __init__(self, main: SyncMetrics) -> None:
        super().__init__(main._waits, main._log)
        self._main = main

    def write(self, step: int, sent_bytes: int, drift: Tensor | float | None = None) -> None:
        self._main._pending.append(
            (step, "sync_island_seconds", {"sync_island_bytes": sent_bytes}, self._spans)
        )
        self._spans = []
        self._main.flush()


def drift(sample: Tensor, reference: Tensor) -> Tensor:
    """Return the distance between two samples, as a share of the reference's size."""
    distance: Tensor = torch.dist(sample, reference) / torch.linalg.vector_norm(reference)
    return distance
