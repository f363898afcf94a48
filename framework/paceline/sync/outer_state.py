"""The rule's state, such as DiLoCo's centre and momentum, sharded over the ranks."""

import itertools
import mmap
import os
import tempfile
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paceline._torch import copy_each
from paceline.errors import ConfigError, PacelineError
from paceline.settings import format_bytes
from paceline.state import State
from paceline.sync.checksums import checksums
from paceline.sync.layout import Chunk
from paceline.sync.replica import describe
from paceline.sync.replica_slice import ReplicaSlice, real_numel
from paceline.sync.resharding import ranges_of, read_ranges
from paceline.sync.rules import SyncRule
from paceline.sync.transports.base import TransferPlan, Update

# On the host, half-precision state is widened this many elements at a time, which stay in the cache.
_WIDENED_NUMEL = 2**15
# The key of the bases in a checkpoint. No name of a rule's state is likely to have a space.
_BASE = "compression base"


@dataclass(frozen=True)
class Placement:
    """Allocates state on a device or in a file. A CPU rank's device is its host, so it offloads to a file."""

    device: torch.device
    in_file: bool

    def zeros(self, chunks: Sequence[Chunk]) -> list[Tensor]:
        """Make a flat tensor for each chunk, padded to equal slices. They share one allocation."""
        nbytes = sum(self.sizes(chunks))
        if self.in_file and nbytes:
            return self.parts(_mapped_zeros(nbytes), chunks)
        return self.parts(torch.zeros(nbytes, dtype=torch.uint8, device=self.device), chunks)

    @staticmethod
    def sizes(chunks: Sequence[Chunk]) -> list[int]:
        return [-(-chunk.ranks * chunk.slice_numel * chunk.dtype.itemsize // 64) * 64 for chunk in chunks]

    @staticmethod
    def parts(block: Tensor, chunks: Sequence[Chunk]) -> list[Tensor]:
        sizes = Placement.sizes(chunks)
        parts = block[: sum(sizes)].split_with_sizes(sizes)
        pairs = zip(parts, chunks, strict=True)
        return [part.view(chunk.dtype)[: chunk.ranks * chunk.slice_numel] for part, chunk in pairs]

    def bytes_on(self, device: torch.device, tensors: Sequence[Tensor]) -> int:
        return 0 if self.in_file or device != self.device else sum(tensor.nbytes for tensor in tensors)


@dataclass
class ParameterSet:
    """Parameters that began to train together, and their state, with a tensor for each partition."""

    layout: dict[str, str]
    plan: TransferPlan
    state: dict[str, list[Tensor]]
    # What compressed changes are measured from. Every rank holds all of it.
    bases: list[Tensor]
    # What a sparse sync has left out of this rank's changes. It is laid out like the bases.
    errors: list[Tensor]


@dataclass(frozen=True)
class FragmentPart:
    """One parameter set's part of one fragment of the model, ready for the transport."""

    plan: TransferPlan
    update: Update
    # These have a tensor for each partition of the plan, if the rule has them at all.
    bases: list[Tensor]
    errors: list[Tensor]
    centre: list[Tensor]


class OuterState:
    """Holds this rank's slices of the rule's state, and applies the rule to them.

    State has the weights' dtype, so that a centre can equal the weights that were set from it. Parameters
    that are unfrozen later form a new set, so that the others keep their owners.
    """

    def __init__(
        self,
        rule: SyncRule,
        shard: ReplicaSlice,
        plan: Callable[[list[Tensor]], TransferPlan],
        rank: int,
        placement: Placement,
        has_bases: bool = False,
        has_errors: bool = False,
    ) -> None:
        self.has_bases, self._has_errors = has_bases, has_errors
        # Fragments must stay the same from sync to sync, so they too need parameter sets.
        self.is_needed = bool(rule.state or has_bases or rule.overlap_steps)
        self._parts: dict[int, list[FragmentPart]] = {}
        self.parameter_sets: list[ParameterSet] = []
        self.placement = placement
        self._rule, self._replica_slice, self._make_plan, self._rank = rule, shard, plan, rank
        self._replica, self._version = shard.replica, shard.replica.version

    def bytes_on(self, device: torch.device) -> int:
        lists = [tensors for params in self.parameter_sets for tensors in params.state.values()]
        return sum(self.placement.bytes_on(device, tensors) for tensors in lists)

    def base_bytes_on(self, device: torch.device) -> int:
        return sum(self.placement.bytes_on(device, params.bases) for params in self.parameter_sets)

    def error_bytes_on(self, device: torch.device) -> int:
        return sum(self.placement.bytes_on(device, params.errors) for params in self.parameter_sets)

    def parts(self, fragment: int, ranks: int | None = None) -> list[FragmentPart]:
        """Return a fragment's parts: the same list until the sets change. `ranks` overrides the rule's."""
        if ranks or fragment not in self._parts:
            parts = []
            for params in self.parameter_sets:
                first = sum(len(part.partitions) for part in params.plan.by_fragment[:fragment])
                plan = params.plan.by_fragment[fragment]
                update = partial(self.update, params, first_partition=first, ranks=ranks)
                span = slice(first, first + len(plan.partitions))
                centre = params.state.get("centre", [])
                parts.append(
                    FragmentPart(plan, update, params.bases[span], params.errors[span], centre[span])
                )
            if ranks:
                return parts
            self._parts[fragment] = parts
        return self._parts[fragment]

    def all_parts(self) -> list[FragmentPart]:
        fragments = len(self.parameter_sets[0].plan.by_fragment) if self.parameter_sets else 0
        return [part for fragment in range(fragments) for part in self.parts(fragment)]

    def names_in(self, fragment: int) -> list[str]:
        """Return the parameters that reach into a fragment, on any rank of the island."""
        names = []
        for params in self.parameter_sets:
            ends = [
                0,
                *itertools.accumulate(real_numel(self._replica.trained[name]) for name in params.layout),
            ]
            first, stop = (ends[-1] * edge // params.plan.fragments for edge in (fragment, fragment + 1))
            names += [
                name for at, name in enumerate(params.layout) if ends[at] < stop and ends[at + 1] > first
            ]
        return names

    def holds_centre(self) -> bool:
        """Say whether the weights that this rank owns are the centre, going by their checksums."""
        for params in self.parameter_sets:
            for own, centre in zip(self.owned(params.plan), params.state["centre"], strict=True):
                # An offloaded centre's norm would be rounded otherwise than the weights'.
                is_portable = centre.device != self._replica.device
                parts = centre.split_with_sizes([piece.numel() for piece in own.pieces])
                if checksums(own.pieces, is_portable) != checksums(parts, is_portable):
                    return False
        return True

    def refresh(self, may_restart: bool = False) -> list[str]:
        """Keep up with changes to the model, and name the trained tensors that have no state yet."""
        trained = self._replica.trained
        if self._version != self._replica.version:
            self._parts = {}
            for params in list(self.parameter_sets):
                now = {name: describe(trained[name]) if name in trained else "gone" for name in params.layout}
                if now == params.layout:
                    params.plan = self._plan(now)
                elif may_restart:
                    self.parameter_sets = [other for other in self.parameter_sets if other is not params]
                else:
                    name = next(name for name in now if now[name] != params.layout[name])
                    raise PacelineError(
                        f"{name} was {params.layout[name]} and is now {now[name]}, but sync="
                        f"{self._rule.name} keeps state for it. Make that change before the training loop."
                    )
            self._version = self._replica.version
        return list(self._stateless())

    def add_state(self) -> None:
        """Give state to the parameters that have none, once the ranks agree on their values."""
        if stateless := self._stateless():
            self._add_set(stateless)
            self._reset_centre(self.parameter_sets[-1])

    def start_over(self, layouts: list[dict[str, str]]) -> None:
        """Make these parameter sets, for a checkpoint to fill."""
        self.refresh(may_restart=True)
        if [list(params.layout.items()) for params in self.parameter_sets] != [
            list(each.items()) for each in layouts
        ]:
            self.parameter_sets, self._parts = [], {}
            for layout in layouts:
                self._add_set({name: self._replica.trained[name] for name in layout})

    def reset_centre(self) -> None:
        """Put the centre at the present weights, on which the ranks agree."""
        self.refresh(may_restart=True)
        for params in self.parameter_sets:
            self._reset_centre(params)
        self.add_state()

    def rebase(self) -> None:
        """Measure changes from the present weights, on which the ranks agree."""
        self.add_state()
        for params in self.parameter_sets:
            _rebase(params)

    def restart(self, names: Container[str]) -> None:
        """Give these parameters the state that they would start with, on whose values the ranks agree."""
        self.refresh()
        for params in self.parameter_sets:
            for key, flats in params.state.items():
                for span, piece in self.spans_of(names, self.owned(params.plan), flats):
                    if key == "centre":
                        span.copy_(piece)
                    else:
                        span.zero_()
        self.rebase_only(names)

    def rebase_only(self, names: Container[str]) -> None:
        """Measure these parameters' changes from their present values, and drop their errors."""
        for params in self.parameter_sets:
            for base, piece in self.spans_of(names, params.plan.partitions, params.bases):
                base.copy_(piece)
            for error, _ in self.spans_of(names, params.plan.partitions, params.errors):
                error.zero_()

    def spans_of(
        self, names: Container[str], chunks: Sequence[Chunk], flats: Sequence[Tensor]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the place in the chunks' flat tensors of each piece of these parameters, and the piece."""
        for chunk, ranges, flat in zip(chunks, ranges_of(chunks, self._replica_slice), flats, strict=False):
            start = 0
            for piece, (name, _, count) in zip(chunk.pieces, ranges, strict=True):
                if name in names:
                    yield flat[start : start + count].view(piece.shape), piece
                start += count

    def update(
        self,
        params: ParameterSet,
        chunk: Chunk,
        mean: Tensor,
        first_partition: int = 0,
        ranks: int | None = None,
    ) -> Tensor:
        """Return the rule's goal for this rank's slice of a chunk. Offloaded state stays on the host."""
        span = slice(chunk.start, chunk.start + len(mean))
        state = {
            name: tensors[first_partition + chunk.partition][span] for name, tensors in params.state.items()
        }
        mean, ranks = mean.to(self.placement.device) if state else mean, ranks or params.plan.ranks
        if mean.is_cuda or all(tensor.dtype == mean.dtype for tensor in state.values()):
            return apply(self._rule, mean, state, ranks)
        for start in range(0, len(mean), _WIDENED_NUMEL):
            part = slice(start, start + _WIDENED_NUMEL)
            mean[part] = apply(self._rule, mean[part], {name: t[part] for name, t in state.items()}, ranks)
        return mean

    def owned(self, plan: TransferPlan) -> list[Chunk]:
        return [partition.slices[self._rank] for partition in plan.partitions]

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's slices, and which elements of which parameters they hold."""
        self.refresh()
        shards = [
            {
                "layout": params.layout,
                "runs": ranges_of(self.owned(params.plan), self._replica_slice),
                "state": params.state | ({_BASE: _bases_of(params, self._rank)} if params.bases else {}),
            }
            | ({"errors": self._saved_errors(params)} if params.errors else {})
            for params in self.parameter_sets
        ]
        return {"shards": shards}

    def load_state_dict(self, state: State) -> None:
        """Fill this rank's slices from whichever of the saved ranks in `state["ranks"]` held them."""
        if not self.is_needed:
            return
        saved_ranks, trained = state["ranks"], self._replica.trained
        layouts = [shard["layout"] for shard in state["shards"]]
        for name, then in (item for layout in layouts for item in layout.items()):
            if (now := describe(trained[name]) if name in trained else "missing") != then:
                raise ConfigError(
                    f"The script conflicts with its checkpoint: {name} is {then} there, but {now} here. "
                    "Build the model as it was saved, or choose a new run_dir."
                )
        self.start_over(layouts)
        # A rank's own file comes first, and is usually the only one that has to be opened.
        ranks = sorted(range(len(saved_ranks)), key=lambda rank: rank != state["rank"])
        for which, params in enumerate(self.parameter_sets):
            sources = [partial(_saved_shard, saved_ranks, rank, which) for rank in ranks]
            read_ranges(params.state, ranges_of(self.owned(params.plan), self._replica_slice), sources)
            # On another number of ranks the bases start afresh.
            if params.bases and state["is_same_layout"]:
                owners = range(params.plan.ranks)
                slices = [partition.slices[rank] for rank in owners for partition in params.plan.partitions]
                bases = [base for rank in owners for base in _bases_of(params, rank)]
                read_ranges({_BASE: bases}, ranges_of(slices, self._replica_slice), sources)
            for error in params.errors:
                error.zero_()
            if state["is_same_layout"] and "errors" in (own := state["shards"][which]):
                errors = self._saved_errors(params)
                read_ranges(errors["state"], errors["runs"], [partial(own.get, "errors")])

    def _saved_errors(self, params: ParameterSet) -> dict[str, Any]:
        return {
            "runs": ranges_of(params.plan.partitions, self._replica_slice),
            "state": {"error": params.errors},
        }

    def _stateless(self) -> dict[str, Tensor]:
        known = {name for params in self.parameter_sets for name in params.layout}
        return {name: tensor for name, tensor in self._replica.trained.items() if name not in known}

    def _plan(self, names: Iterable[str]) -> TransferPlan:
        views, bounds = self._replica_slice.lay_out(names)
        return replace(self._make_plan(views), bounds=bounds)

    def _add_set(self, tensors: dict[str, Tensor]) -> None:
        plan = self._plan(tensors)
        state = {name: self.placement.zeros(self.owned(plan)) for name in self._rule.state}
        bases = self.placement.zeros(plan.partitions) if self.has_bases else []
        errors = self.placement.zeros(plan.partitions) if self._has_errors else []
        layout = {name: describe(tensor) for name, tensor in tensors.items()}
        self.parameter_sets.append(ParameterSet(layout, plan, state, bases, errors))
        self._parts = {}

    def _reset_centre(self, params: ParameterSet) -> None:
        for own, centre in zip(self.owned(params.plan), params.state.get("centre", ()), strict=False):
            own.pack_once(centre)
        _rebase(params)


def _rebase(params: ParameterSet) -> None:
    for partition, base in zip(params.plan.partitions, params.bases, strict=False):
        partition.pack_once(base)


def apply(rule: SyncRule, mean: Tensor, state: dict[str, Tensor], ranks: int) -> Tensor:
    """Call the rule, which may change its state in place or assign to it."""
    if not len(mean):
        return mean
    narrow = [name for name, tensor in state.items() if tensor.dtype != mean.dtype]
    given = state | {name: torch.empty_like(mean) for name in narrow}
    copy_each([given[name] for name in narrow], [state[name] for name in narrow])
    goal = rule.update(mean, given, ranks)
    if not isinstance(goal, Tensor) or goal.shape != mean.shape:
        found = f"shape {tuple(goal.shape)}" if isinstance(goal, Tensor) else repr(goal)
        raise PacelineError(
            f"{type(rule).__name__}.update returned {found}. Return new weights, in the shape of `mean`."
        )
    if unknown := given.keys() - state.keys():
        raise PacelineError(
            f"{type(rule).__name__}.update set state[{unknown.pop()!r}], which would be lost. "
            "Add that name to the class's `state`."
        )
    assigned = [name for name, tensor in state.items() if given[name] is not tensor]
    values = [given[name] for name in assigned]
    if assigned and not narrow:
        # The goal, or another value, may be the old tensor that is about to be overwritten.
        goal, *values = (tensor.clone() for tensor in (goal, *values))
    copy_each([state[name] for name in assigned], values)
    return goal


def _mapped_zeros(nbytes: int) -> Tensor:
    try:
        with tempfile.TemporaryFile() as file:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, nbytes)  # Else a full disk shows later, as SIGBUS.
            file.truncate(nbytes)
            return torch.frombuffer(mmap.mmap(file.fileno(), nbytes), dtype=torch.uint8)
    except OSError as error:
        raise PacelineError(
            f"The sync rule's offloaded state needs {format_bytes(nbytes)} in {tempfile.gettempdir()}: "
            f"{error}. Point TMPDIR at a larger disk."
        ) from None


def _bases_of(params: ParameterSet, rank: int) -> list[Tensor]:
    """Return the slices of the bases that a rank owns. All ranks hold the same, so each saves only those."""
    return [
        base[partition.owned(rank)]
        for partition, base in zip(params.plan.partitions, params.bases, strict=True)
    ]


def _saved_shard(saved_ranks: Sequence[State], rank: int, which: int) -> Any:
    return saved_ranks[rank]["shards"][which]
