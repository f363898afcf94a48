"""Reads and limits the device's allocator: `Gauge` measures memory, and `ReservedCap` caps the cache."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from paceline._torch import has_compiled
from paceline.memory.oom import find_oom
from paceline.memory.tensor_meter import TensorMeter

# The cap starts this share above the budget, for the gaps between tensors, and rises by as much at a time.
_LEVEL_SHARE = 0.08
_MAX_LEVEL = 6


class Gauge:
    """Measures the bytes that count against the budget, as the memory report counts them.

    On a GPU it reads the allocator's statistics. On CPU it follows tensors with a meter, from `start` until
    `stop`.
    """

    def __init__(self, device: torch.device, meter: TensorMeter | None = None) -> None:
        self.device = device
        # Added to each reading: memory that the meter cannot see, or that syncing has yet to take.
        self.unseen_bytes = 0
        self._meter = meter or (None if device.type == "cuda" else TensorMeter(device))

    def include(self, tensors: Callable[[], Iterable[Tensor]]) -> None:
        """On CPU, count tensors that were made while the gauge was stopped. A GPU never calls `tensors`."""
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
            self._allocator_stats()["current"] if self._meter is None else self._meter.live_bytes
        )

    def peak_bytes(self) -> int:
        """Return torch's own peak on a GPU, and 0 on CPU."""
        return self._allocator_stats()["peak"] if self._meter is None else 0

    def mark(self) -> tuple[int, int]:
        """Return the bytes allocated so far and those in use, for a later `scratch_bytes`."""
        stats = self._allocator_stats() if self._meter is None else {}
        return stats.get("allocated", 0), stats.get("current", 0)

    def scratch_bytes(self, mark: tuple[int, int]) -> int:
        """Estimate what an op has allocated and freed since `mark`, without resetting torch's peak."""
        if self._meter is not None:
            return 0
        stats = self._allocator_stats()
        temporary_bytes = stats["allocated"] - mark[0] - (stats["current"] - mark[1])
        return max(0, min(temporary_bytes, stats["peak"] - stats["current"]))

    def _allocator_stats(self) -> dict[str, int]:
        stats: dict[str, int] = torch.cuda.memory_stats_as_nested_dict(self.device)["allocated_bytes"]["all"]
        return stats


class ReservedCap:
    """Keeps a GPU's reserved memory near the budget, so that the saving shows in nvidia-smi.

    torch gives cached memory back only when it meets a cap. So a pass runs under one, and an op that still
    finds no room is tried again under a higher one. The cap itself never ends a run, nor changes a result.
    Level n caps memory at the budget plus n times `_LEVEL_SHARE` of it, and level None lifts the cap.
    """

    def __init__(
        self, budget_bytes: int, device: torch.device, set_cap: Callable[[int | None], None]
    ) -> None:
        self.is_enabled = False
        self._budget_bytes, self._device, self._set_cap = budget_bytes, device, set_cap
        self._level: int | None = None
        self._requests = -1

    def is_needed(self) -> bool:
        """Return whether the allocator has asked the driver for memory since the last call.

        Once a whole step has been served from the cache, the next one will be too.
        """
        requests: int = torch.cuda.memory_stats_as_nested_dict(self._device)["num_device_alloc"]
        before, self._requests = self._requests, requests
        return requests != before

    def enable(self) -> None:
        if not self.is_enabled:
            self.is_enabled = True
            self._set_level(1)

    def disable(self) -> None:
        self.is_enabled = False
        self._set_level(None)

    def run(self, call: Callable[[], Any], can_retry: bool, free: Callable[[int], int] | None) -> Any:
        """Return `call()`. If it runs out of memory, evict with `free` or raise the cap, and try again.

        A call that cannot be retried runs with the cap lifted.
        """
        # Compiled code allocates between ops, where nothing could try again.
        if self._level is not None and has_compiled():
            self._set_level(None)
        if not can_retry:
            level = self._level
            self._set_level(None)
            try:
                return call()
            finally:
                self._set_level(level)
        while True:
            try:
                return call()
            except RuntimeError as error:
                if find_oom(error) is None:
                    raise
                if free is not None and free(int(_LEVEL_SHARE / 2 * self._budget_bytes)):
                    continue
                if self._level is None:
                    raise
                self._set_level(self._level + 1 if self._level < _MAX_LEVEL else None)

    def prepare(self, size_bytes: int) -> None:
        """Get a free block of this size into the cache, under the cap, for an op that will run uncapped."""
        if self._level is not None:
            with contextlib.suppress(torch.OutOfMemoryError):
                torch.empty(size_bytes, dtype=torch.uint8, device=self._device)

    def run_uncapped(
        self, call: Callable[[], Any], can_retry: bool, free: Callable[[int], int] | None
    ) -> Any:
        """Run a convolution with the cap lifted, and then give back the cache as the cap would have.

        When cuDNN is refused a workspace it raises nothing, but changes to another algorithm for good.
        """
        level, before_bytes = self._level, self._reserved_bytes()
        self._set_level(None)
        try:
            result = self.run(call, can_retry, free)
        finally:
            self._set_level(level)
        if level is not None and self._reserved_bytes() > max(before_bytes, self._cap_bytes(level)):
            torch.cuda.empty_cache()
        return result

    def _reserved_bytes(self) -> int:
        return int(torch.cuda.memory_stats_as_nested_dict(self._device)["reserved_bytes"]["all"]["current"])

    def _cap_bytes(self, level: int) -> int:
        return int(self._budget_bytes * (1 + level * _LEVEL_SHARE))

    def _set_level(self, level: int | None) -> None:
        if level != self._level:
            self._level = level
            self._set_cap(level and self._cap_bytes(level))


def restoring_generator(call: Callable[[], Any], generator: torch.Generator) -> Callable[[], Any]:
    """Wrap `call` so that each try starts from the generator's present state.

    An op may have drawn its random numbers by the time that it runs out of memory.
    """
    state = generator.get_state()

    def again() -> Any:
        generator.set_state(state)
        return call()

    return again


def restoring_tensors(call: Callable[[], Any], tensors: list[torch.Tensor]) -> Callable[[], Any]:
    """Wrap `call` so that each try starts from the same content of `tensors`.

    BatchNorm may have updated its statistics by the time that it runs out of memory.
    """
    before: list[torch.Tensor] = []

    def again() -> Any:
        for tensor, content in zip(tensors, before, strict=False):
            tensor.copy_(content)
        before.extend([tensor.clone() for tensor in tensors[len(before) :]])
        return call()

    return again
