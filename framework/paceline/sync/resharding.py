"""Reads saved slices and replicas back, whatever the transport and the number of ranks were then."""

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from paceline.errors import ConfigError
from paceline.state import SavedTensor
from paceline.sync.layout import Chunk
from paceline.sync.replica_slice import ReplicaSlice, Slice
from paceline.tensors import address_of, local_start, local_tensor

_MEAN_NUMEL = 2**17

# A parameter's name, and the first and the number of its elements, counted in memory order.
ElementRange = tuple[str, int, int]
ElementRanges = list[list[Any]]


def read_ranges(
    targets: Mapping[str, list[Tensor]], ranges: list[ElementRanges], sources: Sequence[Callable[[], Any]]
) -> None:
    """Fill flat tensors that hold those ranges, from the first sources that have them.

    Each source returns a saved shard, and is called only if it is needed.
    """

    @cache
    def index_of(source: int) -> dict[str, list[tuple[int, int, int, int]]]:
        index: dict[str, list[tuple[int, int, int, int]]] = {}
        for number, saved_ranges in enumerate(sources[source]()["runs"]):
            for (name, first, count), offset in _with_offsets(saved_ranges):
                index.setdefault(name, []).append((first, count, number, offset))
        return index

    def fill(parts: Mapping[str, Tensor], elements: ElementRange) -> None:
        name, first, missing = elements
        end = first + missing
        for source, saved in enumerate(sources):
            for their_first, count, number, offset in index_of(source).get(name, ()):
                if (start := max(first, their_first)) < (stop := min(end, their_first + count)):
                    for key, part in parts.items():
                        stored = saved()["state"][key][number]
                        stored.read_part_into(
                            part[start - first : stop - first], offset + start - their_first
                        )
                    missing -= stop - start
            if not missing:
                return
        raise ConfigError(f"The checkpoint lacks part of the sync rule's state for {name}.")

    for number, own_ranges in enumerate(ranges if targets else ()):
        for elements, offset in _with_offsets(own_ranges):
            fill({key: own[number][offset:] for key, own in targets.items()}, elements)


def load_mean(
    target: Tensor, replicas: Sequence[SavedTensor], rank_weights: Sequence[float], span: range | None = None
) -> None:
    """Set this rank's part of `target`, or a span, to the replicas' mean. Where they agree, it is exact."""
    (base, _), *others = sorted(zip(replicas, rank_weights, strict=True), key=lambda pair: -pair[1])
    in_order = local_tensor(target).permute(base.order)
    flat = in_order.contiguous().view(-1)
    offset = local_start(target)
    span = span or range(offset, offset + len(flat))
    wide = torch.promote_types(base.dtype, torch.float32) if others else base.dtype
    for first in span[::_MEAN_NUMEL]:
        count = min(_MEAN_NUMEL, span.stop - first)
        start = _read_part(base, first, count).to(wide)
        mean = start.clone()
        for replica, weight in others:
            if weight:
                part = _read_part(replica, first, count).to(wide)
                mean += torch.where(part == start, 0, part - start) * (weight / sum(rank_weights))
        flat[first - offset : first - offset + count] = mean.to(base.dtype)
    if not in_order.is_contiguous():
        in_order.copy_(flat.view(in_order.shape))


def _read_part(saved: SavedTensor, first: int, count: int) -> Tensor:
    saved.read_part_into(part := torch.empty(count, dtype=saved.dtype, device="cpu"), first)
    return part


def ranges_of(slices: Sequence[Chunk], shard: ReplicaSlice) -> list[ElementRanges]:
    """Return, for each slice, which elements of which parameters it holds."""
    views = sorted(shard.slices.items(), key=_address)
    addresses = list(map(_address, views))

    def range_of(piece: Tensor) -> list[Any]:
        name, (view, start) = views[bisect.bisect(addresses, address_of(piece)) - 1]
        offset, first = (address_of(piece) - address_of(view)) // view.element_size(), 0
        for size, stride in zip(view.shape, view.stride(), strict=True):
            index, offset = divmod(offset, stride) if size > 1 else (0, offset)
            first = first * size + index
        return [name, start + first, piece.numel()]

    return [[range_of(piece) for piece in own.pieces] for own in slices]


def _address(named: tuple[str, Slice]) -> int:
    return address_of(named[1].view)


def _with_offsets(ranges: Sequence[Sequence[Any]]) -> Iterator[tuple[ElementRange, int]]:
    offset = 0
    for name, first, count in ranges:
        yield (name, first, count), offset
        offset += count
