"""Defines `Strategy`, and `RuleStrategy` for those that apply a rule to sharded state."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from paceline.fsdp import reshard_modules
from paceline.state import State
from paceline.sync.context import SyncContext, rank_weights_of, work_of
from paceline.sync.coordinator import CheckIn, Op
from paceline.sync.executor import transferring
from paceline.sync.outer_state import OuterState
from paceline.sync.resharding import SavedReplicas, load_mean
from paceline.sync.watches import EditWatch, RollbackWatch, WeightWatch
from paceline.sync.weights import backed_up
from paceline.tensors import tensors_in

_LOADED_AMID_STEPS = (
    "The script has replaced the weights at step {}, and sync={} takes that for training, so its next sync "
    "may overshoot them or go back. Load weights between epochs, after the loop, or just before a `break`."
)


class Strategy:
    """Decides when replicas are synced and what a sync does, and owns the state that this takes.

    `SyncEngine` calls these methods on all ranks in the same order. By default a sync is due at the end of
    each period, and the consensus model is the mean of the replicas.
    """

    def __init__(self, context: SyncContext) -> None:
        self._context, self._rule, self._group = context, context.rule, context.group
        self._clock, self._counters = context.clock, context.counters
        self._replica, self._weight_sync = context.replica, context.weight_sync
        self._replica_slice, self._world = context.replica_slice, context.world

    def start(self) -> None:
        """Start from the present weights, on which the ranks agree."""

    def take_over(self, steps: list[int]) -> None:
        """Start from weights that a warm-up or the script has left, after those steps of the ranks."""
        self.start()

    def remembers_weights(self) -> bool:
        """Say whether a sync measures from earlier weights, and so takes loaded ones for training."""
        return False

    def restart(self, names: Collection[str]) -> None:
        """Start afresh for these tensors, which the script has set and on which the ranks agree."""

    def accept_load(self) -> bool:
        """Say whether the script has loaded a model in this step. The caller keeps it, so nothing warns.

        This waits for a GPU.
        """
        return False

    def check_for_load(self) -> None:
        """Warn if the script has loaded a model that the next sync would take for training."""

    def begin_epoch(self) -> None:
        """Prepare for a `run.batches` loop."""

    def open_queue(self, batches: int, prefetched: int) -> Iterable[int] | None:
        """Return the numbers of this rank's batches, if ranks draw them from a queue and not in turn."""
        return None

    def end_step(self) -> None:
        """Note the end of a step, even of one that `break` has cut short."""

    def advance(self) -> bool:
        """Move on after a finished step, and return whether all ranks are now due to `sync`.

        Work that waits for no other rank is done here, such as a merge or an asynchronous sync.
        """
        return self._context.period.phase(self._clock.global_step) == 0

    def owes_merge(self) -> bool:
        """Say whether `advance` is about to merge a transfer's result into the weights."""
        return False

    def merge(self) -> None:
        """Merge the result of the transfer that is on its way, if there is one."""

    def sync(self, check_in: CheckIn) -> None:
        """Sync the replicas, whose ranks have checked in for that."""

    def sync_now(self) -> None:
        """Serve `run.sync`."""
        self.sync(self._world.check_in(Op.ASKED_SYNC))

    def end_epoch(self) -> None:
        """Finish a `run.batches` loop, once every rank's batches have run out."""

    def finish(self, check_in: CheckIn) -> None:
        """Leave every rank with the consensus model."""
        if self._needs_closing_sync(check_in):
            self.sync(check_in)
        with self.transferring():
            if self._counters.owes_buffers:
                self._average_buffers(check_in)
            self._adopt_consensus()
            self._world.require_finite()

    @contextlib.contextmanager
    def consensus(self, check_in: CheckIn) -> Iterator[None]:
        """Put the consensus model in place of this rank's, for an evaluation."""
        with self.transferring():
            is_in_place = self._context.holds_everywhere(self._holds_consensus())
        local = [each for each in tensors_in(self._replica.local) if each.numel()]
        with backed_up(self._replaced_by_consensus(is_in_place) + local, self._group.device):
            with self.transferring():
                self._load_consensus(check_in, is_in_place)
                self._world.require_finite()  # The best model may be saved next.
            try:
                yield
            finally:
                reshard_modules(self._replica.fsdp_modules)

    def require_finite_weights(self) -> None:
        """Raise if this rank's weights hold NaN or infinity, before they are written to a file."""
        self._weight_sync.require_finite(self._clock.steps)

    def wait(self) -> None:
        """Wait until no transfer runs beside training."""

    def shut_down(self) -> None:
        """Stop serving the other ranks, at the end of a run that has not failed. All ranks call it."""

    def close(self) -> None:
        """Remove any hooks from the model, however the run has ended."""

    def held(self) -> dict[str, int]:
        """Return the bytes that the strategy holds on this rank's device, by purpose."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: State) -> None:
        """Take this strategy's keys from the sync's whole state."""

    def reshard(self, saved: SavedReplicas) -> None:
        """Go on from the model that a closing sync of the saved ranks would have left."""

    @contextlib.contextmanager
    def transferring(self) -> Iterator[None]:
        """Enter the context for any use of the transport, once that is free."""
        self.wait()
        with transferring(self._group.worker):
            yield

    @contextlib.contextmanager
    def _blocking(self) -> Iterator[None]:
        """Enter the context for a transfer that training waits for, which counts as `sync_seconds`."""
        with self._context.memory.syncing(), self.transferring(), self._context.metrics.timing():
            yield

    def _end_period(self, check_in: CheckIn) -> None:
        self._counters.work = 0
        if check_in.op == Op.PERIODIC_SYNC:
            self._context.period.end(check_in.global_step)

    def _average_buffers(self, check_in: CheckIn) -> None:
        self._load_mean_buffers(check_in)
        self._counters.owes_buffers = False

    def _load_mean_buffers(self, check_in: CheckIn) -> None:
        """Average the buffers over all ranks, since even those of one island differ."""
        self._world.weight_sync.average_buffers(rank_weights_of(check_in.of_world), check_in.of_world.steps)

    def _needs_closing_sync(self, check_in: CheckIn) -> bool:
        # With no optimizer attached, nothing shows whether a step that was cut short changed weights.
        may_have_trained = not self._replica.optimizers and self._context.coordinator.has_seen_break()
        return any(work_of(check_in)) or may_have_trained

    def _adopt_consensus(self) -> None:
        """Set the weights to the consensus for good, if a sync leaves anything else."""

    def _holds_consensus(self) -> bool:
        """Say whether every rank's trained weights are the consensus already, as under sync=gradient."""
        return self._group.size == 1 or self._have_equal_weights()

    def _have_equal_weights(self, is_portable: bool = False) -> bool:
        return not self._context.differ(self._group.all_gather(self._replica_slice.fingerprint(is_portable)))

    def _replaced_by_consensus(self, is_in_place: bool) -> list[Tensor]:
        buffers = self._replica.averaged | self._replica.copied
        return list((buffers if is_in_place else self._replica.trained | buffers).values())

    def _load_consensus(self, check_in: CheckIn, is_in_place: bool) -> None:
        if self._world.group.size > 1:
            if is_in_place:
                self._weight_sync.check_weights(check_in.steps)
            else:
                self._weight_sync.average(rank_weights_of(check_in), check_in.steps)
            self._load_mean_buffers(check_in)

    def _load_saved_mean(self, saved: SavedReplicas, weighs_work: bool) -> list[float]:
        """Set the model to the mean of the saved replicas, and return their weights in it."""
        joined, is_weighted = saved.joined, weighs_work and any(saved.work)
        rank_weights = [float(own) if is_weighted else 1.0 for own in saved.work]
        rank_weights = [0.0 if rank in joined else weight for rank, weight in enumerate(rank_weights)]
        rank_weights = rank_weights if any(rank_weights) else [1.0] * len(rank_weights)
        for name, tensor in (self._replica.trained | self._replica.averaged).items():
            if copies := saved.copies_of(name):
                load_mean(tensor, copies, rank_weights)
        return rank_weights


class NoSyncStrategy(Strategy):
    """Leaves each rank its own model. Rank 0's stands for the consensus."""

    def advance(self) -> bool:
        return False

    def sync_now(self) -> None:
        """Do nothing, and wait for no other rank."""

    def finish(self, check_in: CheckIn) -> None:
        """Leave each rank's model as it is."""

    def require_finite_weights(self) -> None:
        """Check nothing, as a plain loop would."""

    def _load_consensus(self, check_in: CheckIn, is_in_place: bool) -> None:
        self._world.weight_sync.broadcast(0, self._replaced_by_consensus(is_in_place))


class RuleStrategy(Strategy, ABC):
    """Owns the sharded state of a rule. If that has a centre, the centre is the consensus model.

    But where the script has swapped in other weights, an evaluation scores the ranks' mean of those.
    """

    def __init__(self, context: SyncContext, outer_state: OuterState) -> None:
        super().__init__(context)
        self._outer_state = outer_state
        self._watch = _watch_for(context)
        self._scores_swapped = False

    def start(self) -> None:
        if self._outer_state.is_needed:
            self._outer_state.reset_centre()

    def remembers_weights(self) -> bool:
        # A sparse sync finds what the script has set by itself, even inside an epoch.
        return self._outer_state.is_needed and not self._context.sparse

    def restart(self, names: Collection[str]) -> None:
        self._outer_state.restart({*names})
        self._watch.note()

    def accept_load(self) -> bool:
        if has_loaded := self._watch.has_loaded():
            self._watch.note()
        return has_loaded

    def check_for_load(self) -> None:
        self._watch.check_for_load()

    def begin_epoch(self) -> None:
        self._watch.begin_epoch()
        if self._counters.holds_consensus and self._outer_state.is_needed:
            # Weights that the script has loaded since attach become the centre, if every rank has them.
            self._world.check_in(Op.BEGIN_EPOCH)
            with self.transferring():
                if self._context.holds_everywhere(self._have_equal_weights(is_portable=True)):
                    self.start()
        self._watch.note()

    def end_step(self) -> None:
        self._watch.end_step()

    def end_epoch(self) -> None:
        if self._replica_slice.parts > 1:
            self._watch.note()  # A rank whose batches ran out has just got its island's weights.

    @contextlib.contextmanager
    def consensus(self, check_in: CheckIn) -> Iterator[None]:
        if "centre" in self._rule.state:
            has_swapped = self._watch.has_swapped(self._clock.in_step)
            self._scores_swapped = any(self._world.group.all_gather(has_swapped))
        try:
            with self._watch.evaluating(), super().consensus(check_in):
                yield
        finally:
            self._scores_swapped = False

    def close(self) -> None:
        self._watch.close()

    def held(self) -> dict[str, int]:
        state, device = self._outer_state, self._group.device
        return {
            "rule state": state.bytes_on(device),
            "compression base": state.base_bytes_on(device),
            "compression error": state.error_bytes_on(device),
        }

    def state_dict(self) -> dict[str, Any]:
        return self._outer_state.state_dict() | self._watch.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._outer_state.load_state_dict(state)
        self._watch.load_state_dict(state)

    def _centre_is_consensus(self) -> bool:
        return "centre" in self._rule.state and not (self._counters.holds_consensus or self._scores_swapped)

    @abstractmethod
    def _holds_centre(self) -> bool:
        """Say whether every rank's weights equal the centre."""

    @abstractmethod
    def _adopt_centre(self) -> None:
        """Set every rank's weights to the centre."""

    def _adopt_consensus(self) -> None:
        if self._centre_is_consensus():
            self._adopt_centre()
        self._watch.note()

    def _holds_consensus(self) -> bool:
        return self._holds_centre() if self._centre_is_consensus() else super()._holds_consensus()

    def _load_consensus(self, check_in: CheckIn, is_in_place: bool) -> None:
        if not self._centre_is_consensus():
            super()._load_consensus(check_in, is_in_place)
            return
        if is_in_place:
            self._weight_sync.check_weights(check_in.steps)
        else:
            self._average_stateless(check_in)
            self._adopt_centre()
        self._load_mean_buffers(check_in)

    def _average_stateless(self, check_in: CheckIn) -> None:
        """Average the parameters that were unfrozen since the last sync, and so have no centre yet."""
        transport = self._context.transport
        views, _ = self._replica_slice.lay_out(self._outer_state.refresh())
        transport.reduce_update_gather(transport.plan(views), rank_weights_of(check_in))


def _watch_for(context: SyncContext) -> WeightWatch:
    replica = context.replica
    if context.sparse:
        return EditWatch(replica, context.counters.edited, context.group.worker.findings)
    if "centre" in context.rule.state:
        return RollbackWatch(replica, partial(_warn_of_load, context))
    return WeightWatch()


def _warn_of_load(context: SyncContext) -> None:
    clock, rule = context.clock, context.rule
    if clock.in_epoch and clock.global_step >= rule.warmup_steps:
        text = _LOADED_AMID_STEPS.format(clock.steps, rule.name)
        context.group.worker.findings.warn("loaded_in_step", text, on_all_ranks=True)
