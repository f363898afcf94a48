"""Defines the records of live/rankN.json, from which a run is reported before it ends, or if it is killed."""

from dataclasses import dataclass, field

from paceline.records.history import Downsampler, Reading
from paceline.records.memory import Finding, MemoryRecord
from paceline.records.summary import Seconds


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


def curve_downsampler() -> Downsampler[None, tuple[int, float, int]]:
    """Return an empty downsampler whose spans each hold a sum of steps, a sum of values, and a count."""
    return Downsampler(128, lambda one, other: (one[0] + other[0], one[1] + other[1], one[2] + other[2]))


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
    pace: Pace = field(default_factory=Pace)
    steps: int = 0
    syncs: int = 0
    sync_every: int | None = None
    batch_size: int | None = None
    micro_batch_size: int | None = None
    trials: int = 0
    best_score: float | None = None
    best_step: int | None = None
