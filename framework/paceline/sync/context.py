"""The parts and counters that all sync strategies of a run share."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from paceline.distributed.agreement import require_same
from paceline.distributed.group import Group
from paceline.state import State
from paceline.sync.borrowing import StagingLender
from paceline.sync.buffer_check import BufferCheck, Suspect
from paceline.sync.clock import Clock, Period
from paceline.sync.compression.compressor import Compressor
from paceline.sync.compression.sparse import SparseCompressor
from paceline.sync.coordinator import IN_STEP, CheckIn, Coordinator, Joiner, Op
from paceline.sync.executor import CommExecutor
from paceline.sync.finite import FiniteCheck, GradientCheck
from paceline.sync.metrics import SyncMetrics
from paceline.sync.optimizer_state import OptimizerStateSync
from paceline.sync.replica import Changes, Replica
from paceline.sync.replica_slice import ReplicaSlice
from paceline.sync.rules import SyncRule
from paceline.sync.steady import SteadyState
from paceline.sync.transports.base import Transport
from paceline.sync.weights import WeightSync

_SYNCS = (Op.PERIODIC_SYNC, Op.ASKED_SYNC)


class SyncPhase(Protocol):
    """Attributes the memory that is used in a context to syncing."""

    def syncing(self) -> AbstractContextManager[None]: ...


@dataclass
class SyncCounters:
    """How far this rank's replica is from the others."""

    syncs: int = 0
    # The steps since the last sync, which are this rank's weight in the next.
    work: int = 0
    # What each of them counts for: under sync.balance its mean number of examples, and otherwise 1.
    step_weight: float = 1.0
    # Whether every rank holds the consensus model, as before and after a training loop.
    holds_consensus: bool = True
    # Whether a frozen parameter has been found to change since the buffers were last averaged.
    owes_buffers: bool = False
    # Under a sparse rule, the trained tensors that the script has set since the last sync.
    edited: set[str] = field(default_factory=set)

    def state_dict(self) -> dict[str, Any]:
        return {
            "syncs": self.syncs,
            "work": self.work,
            "step_weight": self.step_weight,
            "is_settled": self.holds_consensus,
            "owes_buffers": self.owes_buffers,
        }

    def load_state_dict(self, state: State) -> None:
        self.syncs, self.work, self.holds_consensus = state["syncs"], state["work"], state["is_settled"]
        # The first release did not save these.
        self.owes_buffers, self.step_weight = state.get("owes_buffers", False), state.get("step_weight", 1.0)


class ReplicaStatus(NamedTuple):
    """What a rank says of its model when it checks in for a sync."""

    work: int
    step_weight: float
    digest: bytes
    changes: Changes
    has_fault: bool
    suspects: list[Suspect]
    edited: tuple[str, ...]


@dataclass(kw_only=True)
class SyncContext:
    """Gives a strategy the replica, the group in which it is synced, and the means to do that.

    With islands there are three: for all ranks, for those inside an island, and for those between islands.
    """

    rule: SyncRule
    group: Group
    clock: Clock
    coordinator: Coordinator
    period: Period
    counters: SyncCounters
    steady: SteadyState
    replica: Replica
    # What this rank brings of the trained weights.
    replica_slice: ReplicaSlice
    weight_sync: WeightSync
    optimizer_state: OptimizerStateSync
    transport: Transport
    compressor: Compressor | None
    sparse: SparseCompressor | None
    executor: CommExecutor
    lender: StagingLender
    finite_check: FiniteCheck
    gradient_check: GradientCheck
    buffer_check: BufferCheck
    metrics: SyncMetrics
    memory: SyncPhase
    # The value of memory.shard that has taken effect.
    shard: str
    # The context of all ranks, if this is not it, and whether this is an island's own.
    parent: "SyncContext | None" = None
    is_inside: bool = False
    # Ranks whose numbers differ by a multiple of this hold the same elements.
    ranks_per_replica: int = 1

    @property
    def world(self) -> "SyncContext":
        return self.parent or self

    def check_in_for_step(self, op: str, value: Any) -> CheckIn:
        """Check in with this group alone, for something that its ranks do together inside a step."""
        return self.coordinator.check_in(op, value, is_for_island=self.is_inside)

    def differ(self, fingerprints: Sequence[object]) -> bool:
        """Say whether ranks that hold the same elements have different fingerprints."""
        return any(
            own != fingerprints[rank % self.ranks_per_replica] for rank, own in enumerate(fingerprints)
        )

    def holds_everywhere(self, is_true: bool) -> bool:
        """Say whether what this group has found of its slices is true of the whole model."""
        return all(self.parent.group.all_gather(is_true)) if self.parent else is_true

    def check_in(
        self, op: str, left_early: bool = False, is_thorough: bool = False, joiner: Joiner | None = None
    ) -> CheckIn:
        """Check in, and bring the ranks to agree on which tensors they sync.

        Frozen parameters are compared in full, except at routine syncs and idle check-ins. With
        `is_thorough` they are there too.
        """
        replica, clock = self.replica, self.clock
        is_first_sync = op in _SYNCS and clock.in_epoch and clock.global_step <= self.period.steps
        is_thorough |= is_first_sync or op not in (*_SYNCS, Op.IDLE)
        changes = replica.local_changes(is_thorough, may_wait=not clock.in_epoch)
        suspects = self.buffer_check.suspects(may_wait=not clock.in_epoch)
        work = self.counters.work, self.counters.step_weight
        own = ReplicaStatus(
            *work, replica.digest, changes, self.has_fault(), suspects, (*self.counters.edited,)
        )
        check_in = self.coordinator.check_in(op, tuple(own), left_early, joiner)
        if check_in.op in (*IN_STEP, Op.SAVE):
            return check_in
        self.finite_check.check_ins += 1
        statuses = list(map(ReplicaStatus._make, check_in.values))
        if any(status.has_fault for status in statuses):
            self.require_finite()
        self.buffer_check.compare(each for status in statuses for each in status.suspects)
        if any(status.digest != replica.digest for status in statuses):
            self.require_same_models()
        replica.apply_changes(status.changes for status in statuses)
        self.counters.owes_buffers |= any(status.changes[1] for status in statuses)
        return check_in

    def require_same_models(self) -> None:
        fix = "Whatever changes the model after run.attach must run on every rank."
        require_same(self.group.all_gather(self.replica.describe()), "models", fix)

    def has_fault(self, wait: bool = False) -> bool:
        """Say whether a check that was queued on this rank's GPU has found NaN or infinity."""
        self.gradient_check.flush()
        return self.finite_check.has_fault(wait)

    def require_finite(self) -> None:
        """Wait for the checks that are queued on the GPU, and raise the first fault. All ranks call it."""
        self.gradient_check.flush()
        self.finite_check.require(self.group)


def work_of(check_in: CheckIn) -> list[float]:
    """Return each rank's steps since the last sync, or under sync.balance its examples."""
    return [each.work * each.step_weight for each in map(ReplicaStatus._make, check_in.values)]


def step_weights_of(check_in: CheckIn) -> list[float]:
    return [ReplicaStatus._make(value).step_weight for value in check_in.values]


def rank_weights_of(check_in: CheckIn) -> list[float]:
    """Return each rank's weight in a mean: its work, or the same for all if none has done any."""
    work = work_of(check_in)
    return work if any(work) else [1.0] * len(work)
