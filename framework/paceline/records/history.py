"""Defines the records of history.json: memory, metrics and speed over the run, at a bounded size."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K")
V = TypeVar("V")

PHASES = ("setup", "forward", "backward", "optimizer", "sync", "evaluation")


class Reading(NamedTuple):
    """The most that was seen in one phase, from `step` until the timeline's next step."""

    step: int
    phase: str
    allocated_bytes: int | None
    reserved_bytes: int | None
    process_bytes: int | None


@dataclass(frozen=True)
class RankTimeline:
    """One rank's memory over the run."""

    rank: int
    readings: list[Reading]


@dataclass(frozen=True)
class History:
    """The contents of history.json."""

    timelines: list[RankTimeline] = field(default_factory=list)
    # For each logged number: pairs of a step and the mean over the ranks, and the mean of their last values.
    curves: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    latest: dict[str, float] = field(default_factory=dict)
    # Pairs of seconds of training and samples per second, over all ranks.
    throughput: list[tuple[float, float]] = field(default_factory=list)


class Downsampler(Generic[K, V]):
    """Keeps values by step and key in at most `most` spans of steps, which merge as the run grows."""

    def __init__(self, most: int, merge: Callable[[V, V], V]) -> None:
        self.width = 1
        self.values: dict[tuple[int, K], V] = {}
        self._most, self._merge = most, merge

    def add(self, step: int, key: K, value: V) -> None:
        while step >= self.width * self._most:
            self.width *= 2
            older, self.values = self.values, {}
            for (start, older_key), older_value in older.items():
                self.add(start, older_key, older_value)
        slot = (step - step % self.width, key)
        self.values[slot] = self._merge(self.values[slot], value) if slot in self.values else value
