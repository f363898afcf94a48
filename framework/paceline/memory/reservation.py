"""Memory that the caching allocator holds, hands out as usual, and cannot give back.

The allocator returns a segment to the driver only when all of it is free. So each segment here keeps one
live block, a pin, at its very end. That outlasts `empty_cache`, the retry after a failed allocation and the
allocator's garbage collection, and leaves the rest of the segment in one piece.

Close to a limit, the last part of a claim is a spare segment with no pin, on a stream that nothing else uses.
No tensor lands in it, so the allocator can give it back whenever a request or a library needs the room.
"""

import contextlib

import torch

from paceline.memory import allocator
from paceline.settings import MiB

# Requests of up to 1 MiB come from a pool of 2 MiB segments, and never from a larger segment.
SEGMENT_BYTES = 2 * MiB
SMALL_PIN_BYTES = 512
LARGE_PIN_BYTES = MiB + 512
# Below this size a request gets a 20 MiB segment, whose end a pin would miss.
MIN_LARGE_BYTES = 12 * MiB


class Reservation:
    def __init__(self, device: torch.device) -> None:
        self.pinned_bytes = 0
        self._small_pool_bytes = 0
        self._device = device
        self._pins: list[torch.UntypedStorage] = []
        self._spare_stream: torch.cuda.Stream | None = None

    def claim(self, reserved_bytes: int, small_bytes: int) -> None:
        """Grow the allocator to `reserved_bytes`, with `small_bytes` of the growth for small requests.

        The claim passes through torch's peak counters, which are reset afterwards.
        """
        options = allocator.read_options()
        before = allocator.read_counters(self._device)
        # Free pages of an expandable segment go back despite a pin, and rounding would misplace the pins.
        allocator.set_options("expandable_segments:False")
        fillers: list[torch.UntypedStorage] = []
        try:
            small_end = min(reserved_bytes, before.reserved_bytes + small_bytes)
            self._fill_small(small_end, fillers)
            self._fill_large(reserved_bytes, options.max_split_bytes, fillers)
            self._fill_small(reserved_bytes, fillers)
        finally:
            fillers.clear()
            options.apply()
            torch.cuda.reset_peak_memory_stats(self._device)
            self.pinned_bytes = torch.cuda.memory_allocated(self._device) - before.allocated_bytes
        self._small_pool_bytes = torch.cuda.memory_stats(self._device)["reserved_bytes.small_pool.current"]

    def claim_spare(self, reserved_bytes: int, may_reset_peaks: bool) -> None:
        """Grow the allocator to `reserved_bytes` with a spare segment, if the device has the room.

        Unless `may_reset_peaks`, it takes no more than fits under torch's peak, which is the user's to read.
        """
        before, size = allocator.read_counters(self._device), self._missing(reserved_bytes)
        under_peak = before.peak_allocated_bytes - before.allocated_bytes
        if not may_reset_peaks:
            size = min(size, under_peak // SEGMENT_BYTES * SEGMENT_BYTES)
        if size < MIN_LARGE_BYTES or size > torch.cuda.mem_get_info(self._device)[0]:
            return
        # Streams come from a pool in turn, and few users draw on that of high priority.
        self._spare_stream = self._spare_stream or torch.cuda.Stream(self._device, priority=-1)
        with contextlib.suppress(torch.OutOfMemoryError), torch.cuda.stream(self._spare_stream):
            self._block(size)
        if size > under_peak:
            torch.cuda.reset_peak_memory_stats(self._device)

    def starved_small_requests(self) -> bool:
        """Whether an allocation has failed, and small requests have outgrown their share."""
        if not self._pins:
            return False
        stats = torch.cuda.memory_stats(self._device)
        return bool(stats["num_ooms"] and stats["reserved_bytes.small_pool.peak"] > self._small_pool_bytes)

    def release(self) -> None:
        """Give back every segment in which no tensor lives."""
        if self._pins:
            self._pins.clear()
            self.pinned_bytes = 0
            torch.cuda.empty_cache()

    def _fill_small(self, reserved_bytes: int, fillers: list[torch.UntypedStorage]) -> None:
        while (missing := self._missing(reserved_bytes)) > 0:
            fillers.append(self._block(MiB))
            # Otherwise the filler went into an older hole, and opened no segment.
            if self._missing(reserved_bytes) < missing:
                fillers.append(self._block(MiB - SMALL_PIN_BYTES))
                self._pins.append(self._block(SMALL_PIN_BYTES))

    def _fill_large(
        self, reserved_bytes: int, max_split_bytes: int | None, fillers: list[torch.UntypedStorage]
    ) -> None:
        while (size := self._missing(reserved_bytes)) >= MIN_LARGE_BYTES:
            if max_split_bytes is not None:
                # A block of max_split_size_mb or more would serve only requests of nearly its own size.
                size = min(size, (max_split_bytes - 1) // SEGMENT_BYTES * SEGMENT_BYTES)
            # The filler leaves a hole of exactly the pin's size, so that no older hole fits the pin better.
            fillers.append(self._block(size - LARGE_PIN_BYTES))
            self._pins.append(self._block(LARGE_PIN_BYTES))

    def _missing(self, reserved_bytes: int) -> int:
        missing = reserved_bytes - allocator.read_counters(self._device).reserved_bytes
        return missing // SEGMENT_BYTES * SEGMENT_BYTES

    def _block(self, size_bytes: int) -> torch.UntypedStorage:
        return torch.UntypedStorage(size_bytes, device=self._device)
