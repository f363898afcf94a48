"""Defines the records of memory.json and budget.json. An unknown figure is None, never 0."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

from paceline.records.folder import MEMORY_FILE, write_json
from paceline.records.schema import read_record

# The rows of the memory report, in order. Each is also the CSS class that colours it in page.css.
ITEMS = (
    "parameters",
    "gradients",
    "optimizer",
    "activations",
    "sync",
    "cache",
    "context",
    "communicator",
    "other",
)


class Start(NamedTuple):
    """What is on the device as a forward pass begins. `other_bytes` is all but the gradients."""

    other_bytes: int
    gradient_bytes: int
    batch_bytes: int

    def covers(self, later: "Start", slack_bytes: int) -> bool:
        """Whether a pass that starts as `later` does needs at most `slack_bytes` more than this one."""
        grown = max(0, later.other_bytes - self.other_bytes) + max(
            0, later.gradient_bytes - self.gradient_bytes
        )
        return grown <= slack_bytes and later.batch_bytes <= self.batch_bytes


class Tradeoff(NamedTuple):
    """A peak, and what it costs as shares of a plain forward and backward pass. The time is modelled."""

    peak_bytes: int
    extra_flops: float
    extra_time: float


@dataclass(frozen=True)
class Choice:
    """The plan of one forward pass in the script, among the others that were found."""

    site: str
    examples: int
    chosen: Tradeoff
    # From plain training down to the lowest peak.
    curve: list[Tradeoff]


@dataclass(frozen=True)
class SavedPlan:
    """A recomputation plan, with what is needed to recognise its pass in a later run."""

    choice: Choice
    start: Start
    # The replayable ops of the pass with their outputs' bytes, and how many come before backward begins.
    ops: list[tuple[str, int]]
    forward_ops: int
    # Pairs of an op's number and an output's position.
    dropped: list[tuple[int, int]]
    # The ops that must not be replayed, since a write that bypassed torch was seen next to them.
    distrusted: list[int]


@dataclass(frozen=True)
class SavedPlans:
    """The contents of budget.json."""

    budget_bytes: int
    plans: list[SavedPlan] = field(default_factory=list)


@dataclass(frozen=True)
class ModuleMemory:
    """What a module keeps for the backward pass, without what its children keep."""

    name: str
    type: str
    activation_bytes: int


@dataclass(frozen=True)
class MemoryRecord:
    """The most that one process held on its device. `items` sum to `process_bytes` when that is known."""

    rank: int
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    process_bytes: int | None = None
    overhead_allocated_bytes: int | None = None
    overhead_process_bytes: int | None = None
    items: dict[str, int | None] = field(default_factory=lambda: dict.fromkeys(ITEMS))
    # What the `sync` item was last made of, such as staging, rule state and fragments in flight.
    sync_parts: dict[str, int] = field(default_factory=dict)
    # The gradients and optimizer state that memory.shard and memory.offload_optimizer keep off the device.
    sharding_saves_bytes: int | None = None
    # How `process_bytes` was measured: nvml, nvml_inferred, device_delta or resident.
    process_source: str | None = None
    # The settings as they took effect, each for the whole process.
    limit_bytes: int | None = None
    preallocated_bytes: int | None = None
    cache_threshold_bytes: int | None = None
    # The budget is for tensors alone. Each of the script's forward passes under it has a plan.
    budget_bytes: int | None = None
    recomputation: list[Choice] = field(default_factory=list)
    # When tensors peaked. The phase is None if that step was not sampled.
    peak_phase: str | None = None
    peak_step: int | None = None
    # Those that hold the most, largest first.
    modules: list[ModuleMemory] = field(default_factory=list)

    def unused_preallocated_bytes(self) -> int | None:
        """Return the part of the `cache` item that memory.preallocate explains."""
        preallocated, cache = self.preallocated_bytes, self.items.get("cache")
        if preallocated is None or cache is None:
            return None
        return max(0, cache - max(0, (self.process_bytes or preallocated) - preallocated))

    def above(self, baseline: "MemoryRecord | None") -> Self:
        """Return this record with its overheads above the baseline filled in."""
        base = baseline or MemoryRecord(self.rank)
        return replace(
            self,
            overhead_allocated_bytes=_difference(self.peak_allocated_bytes, base.peak_allocated_bytes),
            overhead_process_bytes=_difference(self.process_bytes, base.process_bytes),
        )


@dataclass(frozen=True)
class Finding:
    """Something that the user should know. `rank` is None where it concerns the whole run."""

    kind: str
    rank: int | None
    message: str


@dataclass(frozen=True)
class MemoryReport:
    """The contents of memory.json."""

    device: str
    parameter_bytes: int | None
    baseline: MemoryRecord | None
    ranks: list[MemoryRecord]
    warnings: list[Finding]

    @classmethod
    def of(
        cls,
        device: str,
        parameter_bytes: int | None,
        baseline: MemoryRecord | None,
        ranks: list[MemoryRecord],
        warnings: list[Finding],
    ) -> Self:
        """Gather the ranks' records, and work out each one's overhead above the baseline."""
        records = [record.above(baseline) for record in sorted(ranks, key=lambda record: record.rank)]
        return cls(device, parameter_bytes, baseline, records, list(warnings))

    def write(self, run_dir: Path) -> None:
        write_json(run_dir / MEMORY_FILE, asdict(self))

    @classmethod
    def read(cls, run_dir: Path) -> Self:
        return read_record(cls, run_dir / MEMORY_FILE)


def _difference(value: int | None, base: int | None) -> int | None:
    return None if value is None or base is None else value - base
