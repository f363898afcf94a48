"""Defines the records of summary.json, history.json and live/rankN.json.

A run is reported from the live snapshots before it ends, or if it is killed. An unknown figure is None.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from paceline.records.memory import Finding, MemoryRecord

K = TypeVar("K")
V = TypeVar("V")

PHASES = ("setup", "forward", "backward", "optimizer", "sync", "evaluation")
MAX_METRICS = 5000


@dataclass(frozen=True)
class Seconds:
    """Where a rank's time went, from the start of its first epoch."""

    compute: float
    sync: float
    waiting: float
    evaluation: float


@dataclass(frozen=True)
class Compute:
    """What a rank's latest steps took, without its waits and syncs."""

    # A step's mean number of examples, the steps that were timed, and the quartiles of their seconds.
    examples: float
    steps: int
    low: float
    median: float
    high: float


@dataclass(frozen=True)
class RankSpeed:
    """A rank's share of the latest steps' examples, and how fast it got through them, without its waits."""

    rank: int
    share: float
    samples_per_second: float


@dataclass(frozen=True)
class Summary:
    """The contents of summary.json."""

    # finished, stopped, preempted or failed. A report of a run with no summary.json says running or killed.
    status: str
    world_size: int | None = None
    steps: int | None = None
    samples: int | None = None
    syncs: int | None = None
    # As given, or as sync.every=auto chose it.
    sync_every: int | None = None
    batch_size: int | None = None
    micro_batch_size: int | None = None
    trials: int = 0
    samples_per_second: float | None = None
    # Without the early steps and evaluations: the run's, one device's, and the ratio of the two.
    steady_samples_per_second: float | None = None
    baseline_samples_per_second: float | None = None
    speedup: float | None = None
    # The mean over the ranks.
    seconds: Seconds | None = None
    ranks: list[RankSpeed] = field(default_factory=list)
    best_score: float | None = None
    best_step: int | None = None
    error: str | None = None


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
class OmittedMetrics:
    """The logged names that have no curve: how many, and the first few."""

    count: int = 0
    names: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class History:
    """The contents of history.json."""

    timelines: list[RankTimeline] = field(default_factory=list)
    # For each logged number: pairs of a step and the mean over the ranks, and the mean of their last values.
    curves: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    latest: dict[str, float] = field(default_factory=dict)
    # Pairs of seconds of training and samples per second, over all ranks.
    throughput: list[tuple[float, float]] = field(default_factory=list)
    omitted_metrics: OmittedMetrics = OmittedMetrics()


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


@dataclass(frozen=True)
class Baseline:
    """The memory and speed of the same script on one device."""

    memory: MemoryRecord
    samples_per_second: float | None = None


@dataclass(frozen=True)
class Pace:
    """A rank's counts of samples and seconds. `pass_seconds` is the time inside epochs."""

    samples: int = 0
    pass_seconds: float = 0.0
    steady_samples: int = 0
    steady_seconds: float = 0.0
    seconds: Seconds | None = None
    # Pairs of seconds inside epochs and samples so far.
    progress: list[tuple[float, int]] = field(default_factory=list)


@dataclass(frozen=True)
class Curve:
    """One logged metric on one rank, downsampled."""

    # Rows of a span's first step, and of the sums of the steps and the values in it, and their count.
    sums: list[tuple[int, int, float, int]]
    latest: float


def curve_downsampler(spans: int = 128) -> Downsampler[None, tuple[int, float, int]]:
    """Return an empty downsampler whose spans each hold a sum of steps, a sum of values, and a count."""
    return Downsampler(spans, lambda one, other: (one[0] + other[0], one[1] + other[1], one[2] + other[2]))


@dataclass(frozen=True)
class Snapshot:
    """All that one rank knows of its run."""

    device: str
    world_size: int
    memory: MemoryRecord
    parameter_bytes: int | None = None
    baseline: Baseline | None = None
    findings: list[Finding] = field(default_factory=list)
    timeline: list[Reading] = field(default_factory=list)
    curves: dict[str, Curve] = field(default_factory=dict)
    omitted_metrics: OmittedMetrics = OmittedMetrics()
    pace: Pace = field(default_factory=Pace)
    compute: Compute | None = None
    # Whether the run has equal shares, and its rule would allow sync.balance=auto.
    could_balance: bool = False
    steps: int = 0
    syncs: int = 0
    sync_every: int | None = None
    batch_size: int | None = None
    micro_batch_size: int | None = None
    trials: int = 0
    best_score: float | None = None
    best_step: int | None = None
