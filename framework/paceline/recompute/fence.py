"""Keeping a GPU's reserved memory near the budget, so that the saving shows in nvidia-smi.

torch gives cached memory back only when it meets a cap. So a pass runs under one, and an op that still finds
no room is tried again under a higher one. The fence itself never ends a run, nor changes a result.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from paceline._torch import has_compiled
from paceline.memory.oom import find_oom

# The cap starts this share above the budget, for the gaps between tensors, and rises by as much at a time.
_NOTCH = 0.08
_MOST_NOTCHES = 6


class Fence:
    def __init__(
        self, budget_bytes: int, device: torch.device, set_cap: Callable[[int | None], None]
    ) -> None:
        self.is_up = False
        self._budget_bytes, self._device, self._set_cap = budget_bytes, device, set_cap
        self._notches: int | None = None
        self._requests = -1

    def is_needed(self) -> bool:
        """Not once a whole step has been served from the cache, since the next one will be too."""
        requests: int = torch.cuda.memory_stats_as_nested_dict(self._device)["num_device_alloc"]
        before, self._requests = self._requests, requests
        return requests != before

    def put_up(self) -> None:
        if not self.is_up:
            self.is_up = True
            self._move(1)

    def take_down(self) -> None:
        self.is_up = False
        self._move(None)

    def run(self, call: Callable[[], Any], can_retry: bool, free: Callable[[int], int] | None) -> Any:
        # Compiled code allocates between ops, where nothing could try again.
        if self._notches is not None and has_compiled():
            self._move(None)
        if not can_retry:
            notches = self._notches
            self._move(None)
            try:
                return call()
            finally:
                self._move(notches)
        while True:
            try:
                return call()
            except RuntimeError as error:
                if find_oom(error) is None:
                    raise
                if free is not None and free(int(_NOTCH / 2 * self._budget_bytes)):
                    continue
                if self._notches is None:
                    raise
                self._move(self._notches + 1 if self._notches < _MOST_NOTCHES else None)

    def prepare(self, size_bytes: int) -> None:
        """Gets a free block of this size into the cache, under the cap, for an op that will run uncapped."""
        if self._notches is not None:
            with contextlib.suppress(torch.OutOfMemoryError):
                torch.empty(size_bytes, dtype=torch.uint8, device=self._device)

    def run_uncapped(
        self, call: Callable[[], Any], can_retry: bool, free: Callable[[int], int] | None
    ) -> Any:
        """Runs a convolution with the cap lifted, and then gives back the cache as the cap would have.

        When cuDNN is refused a workspace it raises nothing, but changes to another algorithm for good.
        """
        notches, before_bytes = self._notches, self._reserved_bytes()
        self._move(None)
        try:
            result = self.run(call, can_retry, free)
        finally:
            self._move(notches)
        if notches is not None and self._reserved_bytes() > max(before_bytes, self._cap_bytes(notches)):
            torch.cuda.empty_cache()
        return result

    def _reserved_bytes(self) -> int:
        return int(torch.cuda.memory_stats_as_nested_dict(self._device)["reserved_bytes"]["all"]["current"])

    def _cap_bytes(self, notches: int) -> int:
        return int(self._budget_bytes * (1 + notches * _NOTCH))

    def _move(self, notches: int | None) -> None:
        if notches != self._notches:
            self._notches = notches
            self._set_cap(notches and self._cap_bytes(notches))


def from_same_state(call: Callable[[], Any], generator: torch.Generator) -> Callable[[], Any]:
    """An op may have drawn its numbers by the time that it runs out of memory."""
    state = generator.get_state()

    def again() -> Any:
        generator.set_state(state)
        return call()

    return again


def from_same_content(call: Callable[[], Any], tensors: list[torch.Tensor]) -> Callable[[], Any]:
    """And BatchNorm may have updated its statistics."""
    before: list[torch.Tensor] = []

    def again() -> Any:
        for tensor, content in zip(tensors, before, strict=False):
            tensor.copy_(content)
        before.extend([tensor.clone() for tensor in tensors[len(before) :]])
        return call()

    return again
