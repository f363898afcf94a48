"""What summary.json holds. An unknown figure is None, never 0."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Summary:
    status: str
    world_size: int
    steps: int | None
    samples: int | None = None
    syncs: int | None = None
    batch_size: int | None = None
    micro_batch_size: int | None = None
    trials: int = 0
    samples_per_second: float | None = None
    best_score: float | None = None
    best_step: int | None = None
    error: str | None = None
