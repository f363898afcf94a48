"""Reads saved replicas and slices back, whatever the transport, the ranks and the islands were then."""

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.errors import ConfigError
from paceline.state import SavedTensor, State
from paceline.sync.layout import Chunk
from paceline.sync.replica_slice import ReplicaSlice, Slice
from paceline.tensors import address_of, local_start, local_tensor

_MEAN_NUMEL = 2**17

# A parameter's name, and the first and the number of its elements, counted in memory order.
ElementRange = tuple[str, int, int]
ElementRanges = list[list[Any]]


class ReplicaLayout(NamedTuple):
    """How a run's ranks hold its replicas."""

    ranks: int
    island_size: int
    has_fsdp: bool

    @classmethod
    def saved_in(cls, state: State, ranks: int) -> "ReplicaLayout":
        """Return the layout of the run that saved this `SyncEngine.state_dict`."""
        return cls(ranks, *state.get("islands", (1, False)))

    def island_of(self, rank: int) -> list[int]:
        """Return that rank, and then the others of its island."""
        first = rank - rank % self.island_size
        return sorted(range(first, first + self.island_size), key=lambda each: each != rank)

    def sharers_of(self, rank: int) -> list[int]:
        """Return that rank, and then those among which its model or its optimizer may be sharded."""
        everyone = sorted(range(self.ranks), key=lambda each: each != rank)
        return self.island_of(rank) if self.island_size > 1 or self.has_fsdp else everyone


class IslandSteps(NamedTuple):
    """Each island's steps, which are those that any of its ranks took, and the ranks' own at that count."""

    of_islands: list[int]
    of_ranks: list[int]

    def after(self, of_ranks: Sequence[int]) -> "IslandSteps":
        """Return the count once the ranks have come to those steps."""
        new = [now - then for now, then in zip(of_ranks, self.of_ranks, strict=True)]
        size = len(new) // len(self.of_islands)
        counts = [own + max(new[at * size : (at + 1) * size]) for at, own in enumerate(self.of_islands)]
        return IslandSteps(counts, list(of_ranks))


@dataclass
class SavedReplicas:
    """What all ranks of an earlier attempt have saved. An island's furthest rank stands for it."""

    # Each rank's `SyncEngine.state_dict`.
    by_rank: Sequence[State]
    # From a tensor's name and an island's ranks to its copy there, if that can be averaged.
    copy_of: Callable[[str, Sequence[int]], SavedTensor | None]

    @cached_property
    def _islands(self) -> list[list[int]]:
        layout = ReplicaLayout.saved_in(self.by_rank[0], len(self.by_rank))
        islands = map(layout.island_of, range(0, layout.ranks, layout.island_size))
        return [layout.island_of(max(ranks, key=self._progress_of)) for ranks in islands]

    @property
    def states(self) -> list[State]:
        return [self.by_rank[ranks[0]] for ranks in self._islands]

    @property
    def work(self) -> list[float]:
        pairs = zip(self._islands, self.step_weights, strict=True)
        return [weight * max(self.by_rank[rank]["work"] for rank in ranks) for ranks, weight in pairs]

    @property
    def step_weights(self) -> list[float]:
        return [
            fmean(self.by_rank[rank].get("step_weight", 1.0) for rank in ranks) for ranks in self._islands
        ]

    @property
    def steps(self) -> list[int]:
        steps = [state["clock"]["steps"] for state in self.by_rank]
        counted = self.by_rank[0].get("island_steps")
        return IslandSteps(*counted).after(steps).of_islands if counted else steps

    @property
    def joined(self) -> set[int]:
        """The replicas that had missed steps which the others took together."""
        return {at for at, ranks in enumerate(self._islands) if not self._progress_of(ranks[0])[1]}

    def members(self, replica: int) -> list[State]:
        return [self.by_rank[rank] for rank in self._islands[replica]]

    def copies_of(self, name: str) -> list[SavedTensor]:
        """Return each replica's copy of a tensor, or none if they cannot be averaged."""
        found = [copy for ranks in self._islands if (copy := self.copy_of(name, ranks))]
        are_alike = len(found) == len(self._islands) and all(each.order == found[0].order for each in found)
        return found if are_alike else []

    def _progress_of(self, rank: int) -> tuple[int, bool]:
        return progress_of(self.by_rank[rank], rank)


def progress_of(state: State, rank: int) -> tuple[int, bool]:
    """Return a saved rank's global step, and whether it had missed none of the steps that it shared."""
    return state["clock"]["position"], rank not in state["behind"]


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
