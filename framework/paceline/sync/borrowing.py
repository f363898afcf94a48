"""Borrows a sync's staging from the memory that a step's activations have just left."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.settings import MiB
from paceline.state import State

# Largest first. There are few, so that a small change in a script's memory seldom changes the size.
_SIZES = tuple(size * MiB for size in (256, 192, 128, 96, 64, 48, 32, 24, 16, 12, 8))
# A larger buffer than takes the model in this many chunks would save little, and add to the cache.
_CHUNKS, _LEAST_WANTED_BYTES = 4, 32 * MiB
# The second step is the first with optimizer state, and the third with all that a loop carries over.
_MEASURED_STEPS = 3
# What a sync allocates beside its chunks, and what a loop's logged values may add between two syncs.
_SLACK_BYTES = MiB


class StagingLender:
    """Knows how far this rank's GPU is below its peak between steps, and lends no more than that.

    NCCL's rounding can depend on the size of a message. So the room is measured in the run's first
    steps only, and is saved in checkpoints. A later sync takes less only if the room has shrunk.
    """

    def __init__(
        self, device: torch.device, spent: Callable[[], Sequence[Tensor]], budget_bytes: int | None
    ) -> None:
        """`spent()` gives the parameters whose gradients the next step drops unread."""
        self._device, self._spent, self._budget_bytes = device, spent, budget_bytes
        self._peak_bytes = self._room_bytes = self._steps = self._largest_bytes = 0

    def end_step(self, stepped: bool) -> None:
        if self._steps < _MEASURED_STEPS and self._device.type == "cuda":
            self._measure()
            self._steps += stepped

    def lend(
        self, staged_bytes: int, overhead: float, may_drop_gradients: bool, most_bytes: int = _SIZES[0]
    ) -> Tensor | None:
        """Allocate staging for `staged_bytes` of chunks, if there is room for more than a transport has.

        `overhead` is what the sync allocates beside the buffer, as a multiple of it.
        """
        if staged_bytes < _SIZES[-1] or self._device.type != "cuda":
            return None
        if self._steps < _MEASURED_STEPS:
            self._measure()
        free_bytes, spent_bytes = self._free_bytes(), self._spent_bytes() * may_drop_gradients
        room_bytes = min(self._room_bytes - _SLACK_BYTES, free_bytes + spent_bytes)
        wanted_bytes = max(staged_bytes / _CHUNKS, min(staged_bytes, _LEAST_WANTED_BYTES))
        most_bytes = min([most_bytes, *(size for size in _SIZES if size >= wanted_bytes)])
        for size in _SIZES:
            if size > most_bytes or (needed_bytes := int(size * (1 + overhead))) > room_bytes:
                continue
            if needed_bytes > free_bytes:
                for parameter in self._spent():
                    parameter.grad = None
                # A gradient to which the script has a reference is still there.
                return self.lend(staged_bytes, overhead, False, most_bytes)
            if (buffer := self._allocate(size, needed_bytes - size)) is not None:
                return buffer
        return None

    def state_dict(self) -> dict[str, Any]:
        if self._device.type == "cuda":
            self._free_bytes()
        return {"peak_bytes": self._peak_bytes, "room_bytes": self._room_bytes, "steps": self._steps}

    def load_state_dict(self, state: State) -> None:
        self._peak_bytes, self._room_bytes = state["peak_bytes"], state["room_bytes"]
        self._steps = state["steps"]

    def _measure(self) -> None:
        self._room_bytes = self._free_bytes() + self._spent_bytes()

    def _allocate(self, nbytes: int, other_bytes: int) -> Tensor | None:
        """Return a buffer if it and `other_bytes` fit. The room may be in pieces, or taken by a neighbour."""
        if nbytes + other_bytes > self._largest_bytes:
            self._largest_bytes = nbytes + other_bytes
            if not self._is_cached(nbytes, other_bytes):
                # New blocks would come on top of the cache's. In their place, they serve the next steps too.
                torch.cuda.empty_cache()
        try:
            buffer = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
            torch.empty(other_bytes, dtype=torch.uint8, device=self._device)
        except torch.OutOfMemoryError:
            return None
        return buffer

    def _is_cached(self, *sizes: int) -> bool:
        """Say whether the allocator has free blocks for all of these sizes."""
        if torch.cuda.get_allocator_backend() != "native":
            return True
        own = (self._device.index, torch.cuda.current_stream(self._device).cuda_stream)
        segments = [each for each in torch.cuda.memory_snapshot() if (each["device"], each["stream"]) == own]
        free = [
            block["size"] for each in segments for block in each["blocks"] if block["state"] == "inactive"
        ]
        for size in filter(None, sizes):
            if not (best := min((each for each in free if each >= size), default=0)):
                return False
            free[free.index(best)] -= size
        return True

    def _free_bytes(self) -> int:
        allocated = torch.cuda.memory_stats_as_nested_dict(self._device)["allocated_bytes"]["all"]
        self._peak_bytes = max(self._peak_bytes, allocated["peak"])
        return int(min(self._peak_bytes, self._budget_bytes or self._peak_bytes) - allocated["current"])

    def _spent_bytes(self) -> int:
        gradients = (parameter.grad for parameter in self._spent())
        return sum(each.nbytes for each in gradients if each is not None and each.layout is torch.strided)
