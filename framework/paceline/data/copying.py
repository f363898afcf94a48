"""Copying batches to the GPU on a stream of their own, while it still computes on the batch before."""

import functools
from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from paceline.data.batch import copy_in_order, is_from_worker, to_device
from paceline.settings import KiB

# A smaller copy is over sooner than the host can switch streams for it.
_LEAST_BYTES = 256 * KiB
# A batch holds its memory from its copy until its step has run, and the host may be many steps ahead.
_MOST_AHEAD = 3
# Reading the allocator's counters is too slow for every batch.
_BATCHES_PER_READING = 8


class BatchCopier:
    """Moves the batches of one pass to the device. It never waits for the GPU, and draws no batch early.

    The copy stream has its own pool in torch's allocator. So once memory runs short, the rest of the pass is
    copied on the current stream, and the two pools do not keep emptying each other.
    """

    def __init__(self, device: torch.device, source: Any) -> None:
        self._device = device
        self._gives_fresh_tensors = isinstance(source, DataLoader) and (
            source.num_workers > 0 or source.collate_fn is default_collate
        )
        self._has_room, self._has_copied = True, False
        self._batches = self._retries = 0
        # An event for each copied batch whose step the GPU has not begun.
        self._ahead: deque[torch.cuda.Event] = deque()

    def move(self, batch: Any) -> Any:
        """Return the batch on the device. What is then queued on the current stream runs after the copy."""
        if self._device.type == "cpu":
            return batch
        while self._ahead and self._ahead[0].query():
            self._ahead.popleft()
        if not self._has_room or len(self._ahead) >= _MOST_AHEAD:
            return to_device(batch, self._device)
        self._has_copied = False
        moved = to_device(batch, self._device, self._copy)
        if self._has_copied:
            compute = torch.cuda.current_stream(self._device)
            compute.wait_stream(_copy_stream(self._device))
            self._ahead.append(compute.record_event())
            self._look_for_shortage()
        return moved

    def _copy(self, tensor: Tensor, device: torch.device) -> Tensor:
        if not (self._has_room and self._may_overtake(tensor)):
            return copy_in_order(tensor, device)
        try:
            with torch.cuda.stream(_copy_stream(device)):
                copied = copy_in_order(tensor, device)
        except torch.OutOfMemoryError:
            self._has_room = False
            return copy_in_order(tensor, device)
        # Without this, the next copy could overwrite the block while queued kernels still read it.
        copied.record_stream(torch.cuda.current_stream(device))
        self._has_copied = True
        return copied

    def _may_overtake(self, tensor: Tensor) -> bool:
        # Autograd would run a copy's backward on the copy's stream.
        is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.requires_grad
        if not is_plain or tensor.is_nested or tensor.nbytes < _LEAST_BYTES:
            return False
        # Work that is queued on the current stream may have yet to fill a buffer that the user pinned.
        return self._gives_fresh_tensors or is_from_worker(tensor) or not tensor.is_pinned()

    def _look_for_shortage(self) -> None:
        """The allocator retries when it has had to give its cache back, which waits for the GPU."""
        if self._batches % _BATCHES_PER_READING == 0:
            retries = torch.cuda.memory_stats_as_nested_dict(self._device)["num_alloc_retries"]
            self._has_room &= self._batches == 0 or retries == self._retries
            self._retries = retries
        self._batches += 1


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """All passes share one stream, since a new one could not use the blocks that this one has cached."""
    return torch.cuda.Stream(device)
