"""A rule's state, of which each rank holds only the slices that it owns."""

import mmap
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from paceline._torch import copy_each
from paceline.errors import PacelineError
from paceline.settings import format_bytes
from paceline.sync.checksums import checksums
from paceline.sync.layout import Chunk
from paceline.sync.replica import Replica, describe
from paceline.sync.rule import SyncRule
from paceline.sync.transports.base import Plan, Update

# On the host, half-precision state is widened this many elements at a time, which stay in the cache.
_WIDENED_NUMEL = 2**15


@dataclass(frozen=True)
class Home:
    """Where state is kept. A CPU rank's host memory is its device, so it offloads to a file."""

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
        sizes = Home.sizes(chunks)
        parts = block[: sum(sizes)].split_with_sizes(sizes)
        pairs = zip(parts, chunks, strict=True)
        return [part.view(chunk.dtype)[: chunk.ranks * chunk.slice_numel] for part, chunk in pairs]

    def bytes_on(self, device: torch.device, tensors: Sequence[Tensor]) -> int:
        return 0 if self.in_file or device != self.device else sum(tensor.nbytes for tensor in tensors)


@dataclass
class Cohort:
    """Parameters that began to train together. Each list in `state` has a tensor for each group."""

    layout: dict[str, str]
    plan: Plan
    state: dict[str, list[Tensor]]
    # What compressed changes are measured from. Every rank holds all of it.
    bases: list[Tensor]


@dataclass(frozen=True)
class Portion:
    """One cohort's part in one fragment."""

    plan: Plan
    update: Update
    # These have a tensor for each group of the plan, if the rule has them at all.
    bases: list[Tensor]
    centre: list[Tensor]


class Shards:
    """State has the weights' dtype, so that a centre can equal the weights that were set from it."""

    def __init__(
        self,
        rule: SyncRule,
        replica: Replica,
        plan: Callable[[list[Tensor]], Plan],
        rank: int,
        home: Home,
        has_bases: bool = False,
    ) -> None:
        self.has_bases = has_bases
        # Fragments must stay the same from sync to sync, so they too need cohorts.
        self.is_needed = bool(rule.state or has_bases or rule.overlap_steps)
        self._portions: dict[int, list[Portion]] = {}
        self.cohorts: list[Cohort] = []
        self.home = home
        self._rule, self._replica, self._plan, self._rank = rule, replica, plan, rank
        self._version = replica.version

    def bytes_on(self, device: torch.device) -> int:
        lists = [tensors for cohort in self.cohorts for tensors in cohort.state.values()]
        return sum(self.home.bytes_on(device, tensors) for tensors in lists)

    def base_bytes_on(self, device: torch.device) -> int:
        return sum(self.home.bytes_on(device, cohort.bases) for cohort in self.cohorts)

    def portions(self, fragment: int, ranks: int | None = None) -> list[Portion]:
        """It is the same list until the cohorts change. With `ranks`, the rule is told of that many."""
        if ranks or fragment not in self._portions:
            portions = []
            for cohort in self.cohorts:
                first = sum(len(part.groups) for part in cohort.plan.parts[:fragment])
                plan = cohort.plan.parts[fragment]
                update = partial(self.update, cohort, first_group=first, ranks=ranks)
                span = slice(first, first + len(plan.groups))
                centre = cohort.state.get("centre", [])
                portions.append(Portion(plan, update, cohort.bases[span], centre[span]))
            if ranks:
                return portions
            self._portions[fragment] = portions
        return self._portions[fragment]

    def all_portions(self) -> list[Portion]:
        fragments = len(self.cohorts[0].plan.parts) if self.cohorts else 0
        return [portion for fragment in range(fragments) for portion in self.portions(fragment)]

    def holds_centre(self) -> bool:
        """Say whether the weights that this rank owns are the centre, going by their checksums."""
        for cohort in self.cohorts:
            for own, centre in zip(self.owned(cohort.plan), cohort.state["centre"], strict=True):
                # An offloaded centre's norm would be rounded otherwise than the weights'.
                is_portable = centre.device != self._replica.device
                parts = centre.split_with_sizes([piece.numel() for piece in own.pieces])
                if checksums(own.pieces, is_portable) != checksums(parts, is_portable):
                    return False
        return True

    def follow(self, may_restart: bool = False) -> list[Tensor]:
        """Keep up with changes to the model. Returns the trained tensors that have no state yet."""
        trained = self._replica.trained
        if self._version != self._replica.version:
            self._portions = {}
            for cohort in list(self.cohorts):
                now = {name: describe(trained[name]) if name in trained else "gone" for name in cohort.layout}
                if now == cohort.layout:
                    cohort.plan = self._plan([trained[name] for name in now])
                elif may_restart:
                    self.cohorts = [other for other in self.cohorts if other is not cohort]
                else:
                    name = next(name for name in now if now[name] != cohort.layout[name])
                    raise PacelineError(
                        f"{name} was {cohort.layout[name]} and is now {now[name]}, but sync="
                        f"{self._rule.name} keeps state for it. Make that change before the training loop."
                    )
            self._version = self._replica.version
        return list(self._newcomers().values())

    def admit(self) -> None:
        """Give the newcomers state, once the ranks agree on their values."""
        if newcomers := self._newcomers():
            self._add_cohort(newcomers)
            self._anchor(self.cohorts[-1])

    def start_over(self, layouts: list[dict[str, str]]) -> None:
        """Have these cohorts, for a checkpoint to fill."""
        self.follow(may_restart=True)
        if [list(cohort.layout.items()) for cohort in self.cohorts] != [
            list(each.items()) for each in layouts
        ]:
            self.cohorts, self._portions = [], {}
            for layout in layouts:
                self._add_cohort({name: self._replica.trained[name] for name in layout})

    def anchor(self) -> None:
        """Put the centre at the present weights, on which the ranks agree."""
        self.follow(may_restart=True)
        for cohort in self.cohorts:
            self._anchor(cohort)
        self.admit()

    def rebase(self) -> None:
        """Measure changes from the present weights, on which the ranks agree."""
        self.admit()
        for cohort in self.cohorts:
            _rebase(cohort)

    def update(
        self, cohort: Cohort, chunk: Chunk, mean: Tensor, first_group: int = 0, ranks: int | None = None
    ) -> Tensor:
        """Return the rule's answer for this rank's slice of a chunk. Offloaded state stays on the host."""
        span = slice(chunk.start, chunk.start + len(mean))
        state = {name: tensors[first_group + chunk.group][span] for name, tensors in cohort.state.items()}
        mean, ranks = mean.to(self.home.device) if state else mean, ranks or cohort.plan.ranks
        if mean.is_cuda or all(tensor.dtype == mean.dtype for tensor in state.values()):
            return apply(self._rule, mean, state, ranks)
        for start in range(0, len(mean), _WIDENED_NUMEL):
            part = slice(start, start + _WIDENED_NUMEL)
            mean[part] = apply(self._rule, mean[part], {name: t[part] for name, t in state.items()}, ranks)
        return mean

    def owned(self, plan: Plan) -> list[Chunk]:
        return [group.slices[self._rank] for group in plan.groups]

    def _newcomers(self) -> dict[str, Tensor]:
        known = {name for cohort in self.cohorts for name in cohort.layout}
        return {name: tensor for name, tensor in self._replica.trained.items() if name not in known}

    def _add_cohort(self, tensors: dict[str, Tensor]) -> None:
        plan = self._plan(list(tensors.values()))
        state = {name: self.home.zeros(self.owned(plan)) for name in self._rule.state}
        bases = self.home.zeros(plan.groups) if self.has_bases else []
        self.cohorts.append(Cohort({name: describe(t) for name, t in tensors.items()}, plan, state, bases))
        self._portions = {}

    def _anchor(self, cohort: Cohort) -> None:
        for own, centre in zip(self.owned(cohort.plan), cohort.state.get("centre", ()), strict=False):
            own.pack_once(centre)
        _rebase(cohort)


def _rebase(cohort: Cohort) -> None:
    for group, base in zip(cohort.plan.groups, cohort.bases, strict=False):
        group.pack_once(base)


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
