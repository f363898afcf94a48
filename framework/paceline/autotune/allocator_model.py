"""Models torch's caching allocator, to tell whether a step's tensors fit under a cap.

Their sum is not enough. The optimizer's state lands in the gaps of the first step's activations, and holds
segments that can then be neither given back nor used for a large tensor. That can waste a quarter of a GPU.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from paceline.settings import MiB

_GRAIN_BYTES, _SMALL_BYTES, _MEDIUM_BYTES = 512, MiB, 10 * MiB
_SMALL_SEGMENT_BYTES, _MEDIUM_SEGMENT_BYTES = 2 * MiB, 20 * MiB


class AllocationRequest(NamedTuple):
    """One allocation, which lives until just before request number `until`. Its size is a polynomial."""

    until: int
    constant: float
    linear: float
    quadratic: float


@dataclass(slots=True, eq=False)
class _SegmentBlock:
    """A piece of a segment, linked to its neighbours there."""

    size: int
    address: int
    is_small: bool
    is_free: bool = False
    before: "_SegmentBlock | None" = None
    after: "_SegmentBlock | None" = None


class AllocatorModel:
    """Models the native allocator with its default options, on one stream."""

    def __init__(self, cap_bytes: float) -> None:
        self.reserved_bytes = 0
        self._cap_bytes, self._lowest_address = cap_bytes, 0
        # The free blocks of the large pool and of the small one, by size and address.
        self._pools: tuple[list[tuple[int, int, _SegmentBlock]], ...] = ([], [])

    def allocate(self, size: int) -> _SegmentBlock | None:
        """Return a block, or None where torch would raise its out-of-memory error."""
        size = _round_up(size, _GRAIN_BYTES)
        is_small = size <= _SMALL_BYTES
        pool = self._pools[is_small]
        best = bisect.bisect_left(pool, (size,))
        block = pool.pop(best)[2] if best < len(pool) else self._new_segment(size, is_small)
        if block is None:
            return None
        block.is_free = False
        if block.size - size > (0 if is_small else _SMALL_BYTES):
            rest = _SegmentBlock(
                block.size - size, block.address + size, is_small, before=block, after=block.after
            )
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            self._cache(rest)
        return block

    def free(self, block: _SegmentBlock) -> None:
        pool = self._pools[block.is_small]
        for other in (block.before, block.after):
            if other and other.is_free:
                del pool[bisect.bisect_left(pool, (other.size, other.address))]
                first, second = (other, block) if other.address < block.address else (block, other)
                first.size, first.after = first.size + second.size, second.after
                if second.after:
                    second.after.before = first
                block = first
        self._cache(block)

    def _cache(self, block: _SegmentBlock) -> None:
        block.is_free = True
        bisect.insort(self._pools[block.is_small], (block.size, block.address, block))

    def _new_segment(self, size: int, is_small: bool) -> _SegmentBlock | None:
        is_medium = not is_small and size < _MEDIUM_BYTES
        size = _MEDIUM_SEGMENT_BYTES if is_medium else _round_up(size, _SMALL_SEGMENT_BYTES)
        if self.reserved_bytes + size > self._cap_bytes:
            for pool in self._pools:
                self.reserved_bytes -= sum(b.size for *_, b in pool if not (b.before or b.after))
                pool[:] = [entry for entry in pool if entry[2].before or entry[2].after]
        if self.reserved_bytes + size > self._cap_bytes:
            return None
        self.reserved_bytes += size
        self._lowest_address -= size
        return _SegmentBlock(size, self._lowest_address, is_small)


def fits_under_cap(requests: Sequence[AllocationRequest], examples: int, cap_bytes: float) -> bool:
    """Return whether the allocator could meet all the requests for a batch of `examples`."""
    allocator = AllocatorModel(cap_bytes)
    ending: dict[int, list[_SegmentBlock]] = {}
    for number, (until, constant, linear, quadratic) in enumerate(requests):
        for block in ending.pop(number, ()):
            allocator.free(block)
        if (size := round(constant + examples * (linear + examples * quadratic))) > 0:
            if (made := allocator.allocate(size)) is None:
                return False
            ending.setdefault(until, []).append(made)
    return True


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
