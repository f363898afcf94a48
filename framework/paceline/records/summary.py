"""Defines the records of summary.json. An unknown figure is None, never 0."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Seconds:
    """Where a rank's time went, from the start of its first epoch."""

    compute: float
    sync: float
    waiting: float
    evaluation: float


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
    best_score: float | None = None
    best_step: int | None = None
    error: str | None = None
