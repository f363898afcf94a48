"""Sync state in a checkpoint, in a form that depends on neither the transport nor the number of ranks."""

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from paceline.checkpoint.tree import Stored
from paceline.errors import ConfigError
from paceline.sync.layout import Chunk
from paceline.sync.replica import Replica, describe
from paceline.sync.shards import Cohort, Shards
from paceline.tensors import in_memory_order

_MEAN_NUMEL = 2**17
# No name of a rule's state is likely to have a space.
_BASE = "compression base"

# A parameter's name, and the first and the number of its elements, counted in memory order.
Run = tuple[str, int, int]
Runs = list[list[Any]]


def shards_state(shards: Shards, replica: Replica, rank: int) -> list[dict[str, Any]]:
    """For each cohort: this rank's slices of each state, and the runs of elements that each slice holds."""
    shards.follow()
    return [
        {
            "layout": cohort.layout,
            "runs": runs_of(shards.owned(cohort.plan), replica),
            "state": cohort.state | ({_BASE: _bases_of(cohort, rank)} if cohort.bases else {}),
        }
        for cohort in shards.cohorts
    ]


def restore_shards(
    shards: Shards, replica: Replica, saved_by: Callable[[int], Any], ranks: Sequence[int]
) -> None:
    """`saved_by(rank)` is that rank's `shards_state`. They are searched in the order of `ranks`."""
    layouts = [cohort["layout"] for cohort in saved_by(ranks[0])]
    for name, then in (item for layout in layouts for item in layout.items()):
        if (now := describe(replica.trained[name]) if name in replica.trained else "missing") != then:
            raise ConfigError(
                f"The script conflicts with its checkpoint: {name} is {then} there, but {now} here. "
                "Build the model as it was saved, or choose a new run_dir."
            )
    shards.start_over(layouts)

    def saved_cohort(which: int, rank: int) -> Any:
        return saved_by(rank)[which]

    for which, cohort in enumerate(shards.cohorts):
        sources = [partial(saved_cohort, which, rank) for rank in ranks]
        read_runs(cohort.state, runs_of(shards.owned(cohort.plan), replica), sources)
        # On other ranks the bases start afresh.
        if cohort.bases and len(ranks) == cohort.plan.ranks:
            slices = [group.slices[rank] for rank in ranks for group in cohort.plan.groups]
            bases = [base for rank in ranks for base in _bases_of(cohort, rank)]
            read_runs({_BASE: bases}, runs_of(slices, replica), sources)


def read_runs(
    targets: Mapping[str, list[Tensor]], runs: list[Runs], sources: Sequence[Callable[[], Any]]
) -> None:
    """Fill flat tensors that hold those runs. Each source gives saved `runs` and `state`, if it is needed."""

    @cache
    def index_of(source: int) -> dict[str, list[tuple[int, int, int, int]]]:
        index: dict[str, list[tuple[int, int, int, int]]] = {}
        for number, saved_runs in enumerate(sources[source]()["runs"]):
            for (name, first, count), offset in _with_offsets(saved_runs):
                index.setdefault(name, []).append((first, count, number, offset))
        return index

    def fill(parts: Mapping[str, Tensor], run: Run) -> None:
        name, first, missing = run
        end = first + missing
        for source, saved in enumerate(sources):
            for their_first, count, number, offset in index_of(source).get(name, ()):
                if (start := max(first, their_first)) < (stop := min(end, their_first + count)):
                    for key, part in parts.items():
                        stored = saved()["state"][key][number]
                        stored.file.read_into(
                            part[start - first : stop - first], stored.name, offset + start - their_first
                        )
                    missing -= stop - start
            if not missing:
                return
        raise ConfigError(f"The checkpoint lacks part of the sync rule's state for {name}.")

    for number, own_runs in enumerate(runs if targets else ()):
        for run, offset in _with_offsets(own_runs):
            fill({key: own[number][offset:] for key, own in targets.items()}, run)


def blend(
    target: Tensor, replicas: Sequence[Stored], weights: Sequence[float], span: range | None = None
) -> None:
    """Set `target`, or that span of it, to the weighted mean. Where the replicas agree, it is exact."""
    (base, _), *others = sorted(zip(replicas, weights, strict=True), key=lambda pair: -pair[1])
    in_order = target.detach().permute(base.order)
    flat = in_order.contiguous().view(-1)
    span = span or range(len(flat))
    wide = torch.promote_types(base.dtype, torch.float32)
    for first in span[::_MEAN_NUMEL]:
        count = min(_MEAN_NUMEL, span.stop - first)
        start = base.read_part(first, count).to(wide)
        mean = start.clone()
        for replica, weight in others:
            if weight:
                part = replica.read_part(first, count).to(wide)
                mean += torch.where(part == start, 0, part - start) * (weight / sum(weights))
        flat[first : first + count] = mean.to(base.dtype)
    if not in_order.is_contiguous():
        in_order.copy_(flat.view(in_order.shape))


def _bases_of(cohort: Cohort, rank: int) -> list[Tensor]:
    """All ranks hold the same, so each saves only the slices that it owns."""
    return [base[group.owned(rank)] for group, base in zip(cohort.plan.groups, cohort.bases, strict=True)]


def runs_of(slices: Sequence[Chunk], replica: Replica) -> list[Runs]:
    views = sorted(((in_memory_order(t), name) for name, t in replica.trained.items()), key=_address)
    addresses = list(map(_address, views))

    def run_of(piece: Tensor) -> list[Any]:
        view, name = views[bisect.bisect(addresses, piece.data_ptr()) - 1]
        offset, first = (piece.data_ptr() - view.data_ptr()) // view.element_size(), 0
        for size, stride in zip(view.shape, view.stride(), strict=True):
            index, offset = divmod(offset, stride) if size > 1 else (0, offset)
            first = first * size + index
        return [name, first, piece.numel()]

    return [[run_of(piece) for piece in own.pieces] for own in slices]


def _address(named: tuple[Tensor, str]) -> int:
    return named[0].data_ptr()


def _with_offsets(runs: Sequence[Sequence[Any]]) -> Iterator[tuple[Run, int]]:
    offset = 0
    for name, first, count in runs:
        yield (name, first, count), offset
        offset += count
