"""Reads the replicas in a checkpoint, for a run that resumes on other ranks or with other islands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from paceline.state import SavedTensor, State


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
