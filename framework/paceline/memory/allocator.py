"""Reads the statistics of torch's CUDA caching allocator, sets its options, and preallocates in it."""

import contextlib
import os
from dataclasses import dataclass
from typing import NamedTuple

import torch

from paceline._torch import allocator_settings, set_allocator_settings
from paceline.settings import MiB

FRAGMENTATION_ADVICE = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad batches to a few shapes."
# Requests of up to 1 MiB come from a pool of 2 MiB segments, and never from a larger segment.
SMALL_SEGMENT_BYTES = 2 * MiB
# The segment for any request between 1 and 10 MiB.
MEDIUM_SEGMENT_BYTES = 20 * MiB
_SMALL_KEEPALIVE_BYTES, _LARGE_KEEPALIVE_BYTES = 512, MiB + 512
# Below this size a request gets a medium segment, whose end a keep-alive block would miss.
_MIN_LARGE_BYTES = 12 * MiB


class AllocatorStats(NamedTuple):
    """The allocator's statistics for one device. The peaks are torch's, which a script may reset."""

    allocated_bytes: int = 0
    peak_allocated_bytes: int = 0
    ever_freed_bytes: int = 0
    reserved_bytes: int = 0
    peak_reserved_bytes: int = 0
    # What was asked for, before rounding.
    requested_bytes: int = 0
    peak_requested_bytes: int = 0
    # What is reserved for requests of up to 1 MiB.
    small_pool_bytes: int = 0
    peak_small_pool_bytes: int = 0
    # Free space inside segments that also hold live blocks.
    gap_bytes: int = 0
    blocks: int = 0
    retries: int = 0
    ooms: int = 0

    def most_allocated_since(self, earlier: "AllocatorStats") -> int:
        """Return the most that is known to have been allocated since an earlier reading.

        A peak that has changed, by a rise or by a reset, was reached in between, maybe inside an op.
        """
        has_changed = self.peak_allocated_bytes != earlier.peak_allocated_bytes
        return self.peak_allocated_bytes if has_changed else self.allocated_bytes

    def most_reserved_since(self, earlier: "AllocatorStats") -> int:
        has_changed = self.peak_reserved_bytes != earlier.peak_reserved_bytes
        return self.peak_reserved_bytes if has_changed else self.reserved_bytes


def read_stats(device: torch.device | int) -> AllocatorStats:
    """Read the statistics without touching the GPU. They are all zero before CUDA is initialised."""
    if not (stats := torch.cuda.memory_stats_as_nested_dict(device)):
        return AllocatorStats()
    allocated, requested = stats["allocated_bytes"]["all"], stats["requested_bytes"]["all"]
    reserved, small_pool = stats["reserved_bytes"]["all"], stats["reserved_bytes"]["small_pool"]
    return AllocatorStats(
        allocated_bytes=allocated["current"],
        peak_allocated_bytes=allocated["peak"],
        ever_freed_bytes=allocated["freed"],
        reserved_bytes=reserved["current"],
        peak_reserved_bytes=reserved["peak"],
        requested_bytes=requested["current"],
        peak_requested_bytes=requested["peak"],
        small_pool_bytes=small_pool["current"],
        peak_small_pool_bytes=small_pool["peak"],
        gap_bytes=stats["inactive_split_bytes"]["all"]["current"],
        blocks=stats["allocation"]["all"]["current"],
        retries=stats["num_alloc_retries"],
        ooms=stats["num_ooms"],
    )


@dataclass(frozen=True)
class AllocatorOptions:
    """The options in force, whether they came from either environment variable or from a call."""

    text: str
    expandable_segments: bool
    max_split_bytes: int | None
    collects_garbage: bool

    def apply(self, *additions: str) -> None:
        """Put these options in force, with `additions` such as `"key:value"`."""
        # torch resets most options that a call omits, but keeps this one.
        expandable = (
            "" if "expandable_segments" in self.text else f"expandable_segments:{self.expandable_segments}"
        )
        set_allocator_settings(",".join(filter(None, (self.text.strip(", "), expandable, *additions))))


def read_options() -> AllocatorOptions:
    settings = allocator_settings()
    return AllocatorOptions(
        text=settings["PYTORCH_CUDA_ALLOC_CONF"],
        expandable_segments=settings["expandable_segments"],
        max_split_bytes=settings["max_split_size"] if settings["max_split_size"] > 0 else None,
        collects_garbage=settings["garbage_collection_threshold"] > 0,
    )


def is_native() -> bool:
    """Return False under cudaMallocAsync or a user's allocator, which have neither options nor segments."""
    return torch.cuda.get_allocator_backend() == "native"


def has_default_segments() -> bool:
    """Return whether segments are split and cached as they are with no options."""
    return is_native() and not ((options := read_options()).expandable_segments or options.max_split_bytes)


def may_choose_segments() -> bool:
    """Return whether segments are the default ones, and not by the user's own choice."""
    variables = (os.environ.get(name, "") for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))
    return has_default_segments() and not any("expandable_segments" in text for text in variables)


class Preallocation:
    """Memory that the caching allocator holds, hands out as usual, and cannot give back.

    The allocator returns a segment to the driver only when all of it is free. So each segment here has one
    keep-alive block at its very end. That outlasts `empty_cache`, the retry after a failed allocation and the
    allocator's garbage collection, and leaves the rest of the segment in one piece.

    Close to a limit, the last part is a *spare* segment with no such block, on a stream that nothing else
    uses. No tensor lands in it, so the allocator can give it back when a request or a library needs the room.
    """

    def __init__(self, device: torch.device) -> None:
        self.keepalive_bytes = 0
        self._device = device
        self._small_pool_bytes = 0
        self._keepalives: list[torch.UntypedStorage] = []
        self._spare_stream: torch.cuda.Stream | None = None

    def claim(self, reserved_bytes: int, small_bytes: int) -> None:
        """Grow the allocator to `reserved_bytes`, with `small_bytes` of the growth for small requests.

        The claim shows in torch's peak counters, so they are reset afterwards.
        """
        options, before = read_options(), read_stats(self._device)
        # Expandable segments give back free pages anyway, and rounding would misplace the keep-alive blocks.
        set_allocator_settings("expandable_segments:False")
        fillers: list[torch.UntypedStorage] = []
        try:
            self._fill_small(min(reserved_bytes, before.reserved_bytes + small_bytes), fillers)
            self._fill_large(reserved_bytes, options.max_split_bytes, fillers)
            self._fill_small(reserved_bytes, fillers)
        finally:
            fillers.clear()
            options.apply()
            torch.cuda.reset_peak_memory_stats(self._device)
            after = read_stats(self._device)
            self.keepalive_bytes = after.allocated_bytes - before.allocated_bytes
        self._small_pool_bytes = after.small_pool_bytes

    def claim_spare(self, reserved_bytes: int, may_reset_peaks: bool) -> None:
        """Grow the allocator to `reserved_bytes` with a spare segment, if the device has the room.

        Unless `may_reset_peaks`, it takes no more than fits under torch's peak, which is the user's to read.
        """
        before, size = read_stats(self._device), self._missing_bytes(reserved_bytes)
        under_peak = before.peak_allocated_bytes - before.allocated_bytes
        if not may_reset_peaks:
            size = min(size, _whole_segments(under_peak))
        if size < _MIN_LARGE_BYTES or size > torch.cuda.mem_get_info(self._device)[0]:
            return
        # Streams come from a pool in turn, and few users draw on that of high priority.
        self._spare_stream = self._spare_stream or torch.cuda.Stream(self._device, priority=-1)
        with contextlib.suppress(torch.OutOfMemoryError), torch.cuda.stream(self._spare_stream):
            self._allocate(size)
        if size > under_peak:
            torch.cuda.reset_peak_memory_stats(self._device)

    def has_starved_small_requests(self) -> bool:
        """Return whether an allocation has failed, and small requests have outgrown their share."""
        if not self._keepalives:
            return False
        stats = read_stats(self._device)
        return stats.ooms > 0 and stats.peak_small_pool_bytes > self._small_pool_bytes

    def release(self) -> None:
        """Give back every segment in which no tensor lives."""
        if self._keepalives:
            self._keepalives.clear()
            self.keepalive_bytes = 0
            torch.cuda.empty_cache()

    def _fill_small(self, reserved_bytes: int, fillers: list[torch.UntypedStorage]) -> None:
        while (missing := self._missing_bytes(reserved_bytes)) > 0:
            fillers.append(self._allocate(MiB))
            # Otherwise the filler went into an older gap, and opened no segment.
            if self._missing_bytes(reserved_bytes) < missing:
                fillers.append(self._allocate(MiB - _SMALL_KEEPALIVE_BYTES))
                self._keepalives.append(self._allocate(_SMALL_KEEPALIVE_BYTES))

    def _fill_large(
        self, reserved_bytes: int, max_split_bytes: int | None, fillers: list[torch.UntypedStorage]
    ) -> None:
        while (size := self._missing_bytes(reserved_bytes)) >= _MIN_LARGE_BYTES:
            if max_split_bytes is not None:
                # A block of max_split_size_mb or more would serve only requests of nearly its own size.
                size = min(size, _whole_segments(max_split_bytes - 1))
            # The filler leaves a gap of exactly the next block's size, so that no older gap fits it better.
            fillers.append(self._allocate(size - _LARGE_KEEPALIVE_BYTES))
            self._keepalives.append(self._allocate(_LARGE_KEEPALIVE_BYTES))

    def _missing_bytes(self, reserved_bytes: int) -> int:
        return _whole_segments(reserved_bytes - read_stats(self._device).reserved_bytes)

    def _allocate(self, size_bytes: int) -> torch.UntypedStorage:
        return torch.UntypedStorage(size_bytes, device=self._device)


def _whole_segments(size_bytes: int) -> int:
    return size_bytes // SMALL_SEGMENT_BYTES * SMALL_SEGMENT_BYTES
