"""The bytes that count against the budget, as the memory report counts them."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from paceline.memory.tensor_meter import TensorMeter


class Gauge:
    """On a GPU it reads the allocator's books. On CPU it follows tensors, from `start` until `stop`."""

    def __init__(self, device: torch.device, meter: TensorMeter | None = None) -> None:
        self.device = device
        # What has to be added: memory that the meter cannot see, or that syncing has yet to take.
        self.unseen_bytes = 0
        self._meter = meter or (None if device.type == "cuda" else TensorMeter(device))

    def include(self, tensors: Callable[[], Iterable[Tensor]]) -> None:
        if self._meter is not None:
            self._meter.include(tensors())

    def start(self) -> None:
        if self._meter is not None:
            self._meter.start()

    def stop(self) -> None:
        if self._meter is not None and self._meter.running:
            self._meter.stop()

    def live_bytes(self) -> int:
        return self.unseen_bytes + (
            self._books()["current"] if self._meter is None else self._meter.live_bytes
        )

    def peak_bytes(self) -> int:
        """torch's own figure for a GPU, and 0 for a CPU."""
        return self._books()["peak"] if self._meter is None else 0

    def mark(self) -> tuple[int, int]:
        books = self._books() if self._meter is None else {}
        return books.get("allocated", 0), books.get("current", 0)

    def scratch_bytes(self, mark: tuple[int, int]) -> int:
        """At least what an op has taken and given back since `mark`. torch's peak counter is left alone."""
        if self._meter is not None:
            return 0
        books = self._books()
        passing_bytes = books["allocated"] - mark[0] - (books["current"] - mark[1])
        return max(0, min(passing_bytes, books["peak"] - books["current"]))

    def _books(self) -> dict[str, int]:
        books: dict[str, int] = torch.cuda.memory_stats_as_nested_dict(self.device)["allocated_bytes"]["all"]
        return books
