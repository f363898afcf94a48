"""The sync engine: the one object through which training keeps its replicas together."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paceline.distributed.agreement import require_same
from paceline.distributed.group import Group
from paceline.distributed.topology import Topology
from paceline.errors import PacelineError
from paceline.state import State
from paceline.sync.advice import advice_on
from paceline.sync.borrowing import StagingLender
from paceline.sync.buffer_check import BufferCheck
from paceline.sync.clock import Clock, Period
from paceline.sync.compatibility import check_compatible
from paceline.sync.context import SyncContext, SyncCounters, SyncPhase
from paceline.sync.coordinator import CheckIn, Coordinator, Op
from paceline.sync.executor import transferring
from paceline.sync.finite import FiniteCheck, GradientCheck
from paceline.sync.levels import Links, levels_of
from paceline.sync.loaded_weights import LoadedWeights
from paceline.sync.metrics import LogFn, SyncMetrics
from paceline.sync.optimizer_state import OptimizerStateSync
from paceline.sync.replica import Replica, describe
from paceline.sync.replica_slice import ReplicaSlice
from paceline.sync.resharding import ReplicaLayout, SavedReplicas, load_mean
from paceline.sync.rules import SyncRule, check_shares, never_syncs
from paceline.sync.sharded_step import ShardedStep
from paceline.sync.strategies import Strategies, choose_strategies
from paceline.sync.strategies.base import Strategy
from paceline.sync.strategies.fsdp import FsdpGradients
from paceline.sync.strategies.gradient import GradientStrategy
from paceline.sync.transports.staged import LocalTransport
from paceline.sync.weights import WeightSync

log = logging.getLogger(__name__)

# Checkpoints of format 1 have these keys, whichever strategy is in use.
_UNUSED_STATE = {"shards": [], "buckets": [], "has_synced_gradients": False, "turns": 0}


class SyncEngine:
    """Opens the transport, and passes each event of training to the strategy that is in charge at that step.

    It is made before the model is known, so that the communicator's memory can be measured. Everything from
    `begin_epoch` on needs `attach` first.
    """

    _context: SyncContext

    def __init__(
        self,
        rule: SyncRule,
        topology: Topology,
        clock: Clock,
        coordinator: Coordinator,
        memory: SyncPhase,
        log_values: LogFn,
    ) -> None:
        check_shares(rule, topology.replicas.size)
        self._rule, self._topology, self._clock, self._coordinator = rule, topology, clock, coordinator
        self._group = group = topology.world
        self._memory = memory
        self._has_peers = group.size > 1 and not never_syncs(rule)
        self.period, self.counters = Period(rule, group), SyncCounters()
        self.metrics = SyncMetrics(group.worker.waits, log_values)
        self._links = links = Links(rule, topology)
        # The transport between the replicas.
        self.transport = links.between
        self._strategies = Strategies(None, None, 0)
        self.sharded_step: ShardedStep | None = None
        self.fsdp: FsdpGradients | None = None
        inside = "" if links.inside.is_local else f", and inside islands {links.inside.name}"
        log.info("sync=%s, transport: %s%s", rule.name, self.transport.name, inside)

    def attach(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[Any],
        lender: StagingLender,
        copies_buffers: bool = False,
        shard: str = "none",
    ) -> None:
        """Give every rank rank 0's parameters and buffers, and start the strategies from them.

        `schedulers` are the gradient scaler and the learning-rate schedulers. With `copies_buffers`, later
        syncs too give all ranks rank 0's buffers, as DistributedDataParallel does.
        """
        group, rule, topology, links = self._group, self._rule, self._topology, self._links
        check_compatible(model, optimizers, rule, topology)
        findings = group.worker.findings
        self.replica = replica = Replica(model, optimizers, group.device, rule.local_buffers, findings)
        trainable = {f"{name}.requires_grad": p.requires_grad for name, p in replica.parameters.items()}
        caches = {name: describe(tensor) for name, tensor in replica.caches.items()}
        counts = {
            "the number of optimizers": len(optimizers),
            "the number of schedulers": len(schedulers) - 1,
        }
        descriptions = self._coordinator.all_gather(
            Op.ATTACH, replica.describe() | caches | trainable | counts
        )
        require_same(descriptions, "models", "Build the same model on every rank.")
        if links.inside.ranks != topology.island.size:
            links.form_one_island()
            check_shares(rule, 1)
        finite_check, whole = FiniteCheck(group.rank), ReplicaSlice(replica, LocalTransport(group.device))
        replicas, self.transport = topology.replicas, links.between
        flat = SyncContext(
            rule=rule,
            group=replicas,
            clock=self._clock,
            coordinator=self._coordinator,
            period=self.period,
            counters=self.counters,
            steady=self._coordinator.steady,
            replica=replica,
            replica_slice=whole,
            weight_sync=WeightSync(
                replicas, whole, self.transport, lender, finite_check, rule.check_finite, copies_buffers
            ),
            optimizer_state=OptimizerStateSync(replicas, self.transport, optimizers),
            transport=self.transport,
            compressor=links.compressor,
            sparse=links.sparse,
            executor=links.new_executor(is_inside=False),
            lender=lender,
            finite_check=finite_check,
            gradient_check=GradientCheck(finite_check, group.rank, group.device),
            buffer_check=BufferCheck(replica, findings, is_on=self._has_peers),
            metrics=self.metrics,
            memory=self._memory,
            shard=shard if group.size > 1 else "none",
        )
        self._context, inside, _ = levels = levels_of(flat, topology, links)
        weight_sync = self._context.weight_sync
        if flat.shard != "none":
            self.sharded_step = ShardedStep(inside or flat)
        dense_caches = {name: t for name, t in replica.caches.items() if t.layout is torch.strided}
        with transferring(group.worker):
            self._strategies = choose_strategies(levels, schedulers)
            self.loaded = LoadedWeights(self._context, self._strategies)
            if replica.is_sharded:
                self.fsdp = FsdpGradients(levels, self._strategies.handover)
            weight_sync.broadcast(
                0, [*(replica.parameters | replica.averaged | replica.copied | dense_caches).values()]
            )
            replica.remember_frozen()
            weight_sync.remember_buffers()
            for strategy in self._strategies.each():
                strategy.start()
            self._shared_fingerprint = self._fingerprint()

    @property
    def gradients(self) -> GradientStrategy | None:
        """The strategy that has to average this step's gradients, if any does."""
        return self._strategies.early_gradients if self.is_in_lockstep else self._strategies.late_gradients

    @property
    def is_in_lockstep(self) -> bool:
        """Whether all ranks share this step's gradients, and so hold one model."""
        return self._clock.global_step < self._strategies.handover

    @property
    def shard_holders(self) -> Group | None:
        """The ranks that hold this rank's model between them, under FSDP."""
        return self._topology.island if self.replica.is_sharded else None

    @property
    def layout(self) -> ReplicaLayout:
        return ReplicaLayout(self._group.size, self._topology.island.size, self.replica.is_sharded)

    def begin_epoch(self) -> None:
        self.replica.refresh()
        if self._has_peers:
            self._share_added()
        self.loaded.begin_epoch()
        for strategy in self._strategies.each():
            strategy.begin_epoch()
        self._context.buffer_check.before_step()
        self.counters.holds_consensus = False

    def begin_lone_steps(self, has_trained: bool, has_set_weights: Sequence[bool]) -> None:
        """Begin a series whose first step may be over, and say which ranks had loaded weights before it."""
        # A rule must not take the weights after that step for its starting point.
        if has_trained:
            self.counters.holds_consensus = False
            self.loaded.watch.after_update()
        self.begin_epoch()
        if has_trained and any(has_set_weights):
            self.loaded.restart_whole(has_set_weights)
            self.counters.holds_consensus = False

    def advise(self, steps: int | None) -> None:
        """Warn of settings that are known to do badly, in a run of so many steps if that is known."""
        advice = advice_on(self._rule, self._topology.replicas.size, self.replica.optimizers, steps)
        for text in dict.fromkeys(advice) if self._group.rank == 0 else ():
            log.warning("%s", text)

    def open_queue(self, batches: int, prefetched: int) -> Iterable[int] | None:
        """Return the queue from which ranks draw an epoch's batches, or None if they take them in turn."""
        return None if self._clock.in_lone_steps else self._active.open_queue(batches, prefetched)

    def expect_steps(self, steps: int | None) -> None:
        """Note how many batches this epoch gives this rank, if that is known."""
        if strategy := self._strategies.steady_gradients:
            strategy.epoch_steps = steps

    def end_step(self, finished: bool, trained: bool, examples: int) -> None:
        counters = self.counters
        counters.work += finished
        if finished:
            weight = 1 if self._rule.balance == "none" or self._clock.in_lone_steps else examples
            counters.step_weight += (weight - counters.step_weight) / counters.work
        for strategy in self._strategies.each():
            strategy.end_step()
        if self.fsdp:
            self.fsdp.end_step(self._clock.steps - finished)
        if finished:
            self._context.lender.end_step(trained)
            self._context.buffer_check.end_step()

    def advance(self) -> bool:
        """Move on after a finished step, and return whether all ranks are now due to `sync`."""
        return self._strategies.at(self._clock.global_step - 1).advance()

    def check_in(self, op: str, left_early: bool = False, is_thorough: bool = False) -> CheckIn:
        """Check in for a periodic sync, or as an idle rank. See `SyncContext.check_in`."""
        return self._context.check_in(op, left_early, is_thorough, self._strategies.steady_gradients)

    def sync(self, check_in: CheckIn) -> None:
        """Take part in the sync or the exchange of gradients for which the ranks have checked in."""
        strategies = self._strategies
        is_late = check_in.is_for_island and strategies.late_gradients
        if check_in.op == Op.GRADIENTS:
            gradients = strategies.late_gradients if is_late else strategies.early_gradients
            assert gradients is not None
            gradients.join(check_in)
        elif check_in.op in (Op.GRADIENT_NORM, Op.SHARDED_STEP) and self.sharded_step:
            self.sharded_step.join(check_in)
        elif check_in.op not in (Op.CLOSURE, Op.NEXT_BATCH, Op.BALANCE):
            # A periodic sync belongs to the step that it follows.
            strategies.at(check_in.global_step - (check_in.op == Op.PERIODIC_SYNC)).sync(check_in)
            self._context.buffer_check.before_step()

    def sync_now(self) -> None:
        is_between_epochs = self.loaded.watch.is_watching
        if not self._rule.asynchronous:
            self.loaded.keep(Op.ASKED_SYNC)
        elif self.loaded.watch.changed():
            return  # It takes all ranks to move the centre to loaded weights, so that waits until they meet.
        self._active.check_for_load()
        self._active.sync_now()
        self._context.buffer_check.before_step()
        if is_between_epochs:
            self.loaded.watch.start()

    def end_epoch(self) -> None:
        for strategy in self._strategies.each():
            strategy.end_epoch()
        self.replica.forget_added()

    def finish(self) -> None:
        """Leave every rank with the consensus model."""
        self.loaded.keep(Op.FINISH)
        self._active.finish(self._context.check_in(Op.FINISH))
        self.counters.holds_consensus = True

    def has_set_weights(self) -> bool:
        """Say whether the script has changed the weights since `attach` or the closing sync. It is local."""
        return self.counters.holds_consensus and self._fingerprint() != self._shared_fingerprint

    def note_uncounted_step(self) -> None:
        """Note an optimizer step between steps, so that a closing sync is not left out."""
        self.counters.work += not (self.counters.holds_consensus or self.counters.work)
        self.loaded.watch.after_update()

    def average_if_diverged(self, op: str) -> bool:
        """Average replicas that have all changed and parted outside any loop, and say whether they had.

        All ranks call it together. A change on some ranks only, such as loading the best model on rank 0, or
        a model that has left the device, is the script's own affair.
        """
        context, replica, size = self._context, self.replica, self._group.size
        own = self._fingerprint()
        if not self._has_peers:
            self._shared_fingerprint = own
            return False
        is_changed = own not in (None, self._shared_fingerprint)
        check_in = self._coordinator.check_in(op, (own, replica.digest, is_changed))
        fingerprints, digests, changes = zip(*check_in.values, strict=True)
        if have_parted := all(changes) and len(set(digests)) == 1 and context.differ(fingerprints):
            with self._transferring():
                context.weight_sync.average([1.0] * size, check_in.steps)
                context.weight_sync.average_buffers([1.0] * size, check_in.steps)
                context.require_finite()
            own = replica.fingerprint(is_portable=True)
        self._shared_fingerprint = own
        return have_parted

    def consensus(self) -> AbstractContextManager[None]:
        """Return a context in which the consensus model takes the place of this rank's."""
        return self._active.consensus(self._context.check_in(Op.EVALUATE))

    def require_finite_weights(self) -> None:
        self._active.require_finite_weights()

    def shut_down(self) -> None:
        """Wait for every transfer and check, at the end of a run that has not failed. All ranks call it."""
        strategies = self._strategies.each()
        self._strategies.wait()
        self.metrics.flush(wait=True)
        if any(
            self._coordinator.all_gather(Op.END_RUN, bool(strategies) and self._context.has_fault(wait=True))
        ):
            self._context.require_finite()
        for strategy in strategies:
            strategy.shut_down()

    def close(self) -> None:
        """End the executor and remove all hooks, however the run has ended."""
        self._links.close()
        if self.fsdp:
            self.fsdp.close()
        for strategy in self._strategies.each():
            strategy.close()

    def held(self) -> dict[str, int]:
        """Return the bytes that syncing holds on this rank's device, by purpose."""
        held = Counter(staging=self._links.staging_bytes())
        for strategy in self._strategies.each():
            held.update(strategy.held())
        return dict(held)

    def held_bytes(self) -> int:
        return sum(self.held().values())

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's state. All ranks call it together.

        NaN ends the run here, so that it never displaces a good checkpoint.
        """
        steady, compressor, island = self._coordinator.steady, self._links.compressor, self._topology.island
        timings = self.metrics.state_dict()
        with self._transferring():
            self.replica.refresh()
            self._context.require_finite()
            self.require_finite_weights()
            state = {
                "clock": self._clock.state_dict(),
                "replica": self.replica.state_dict(),
                "period": self.period.state_dict(),
                "behind": self._context.steady.joined,
                "steady": steady.state_dict(),
                "lender": self._context.lender.state_dict(),
                **self.counters.state_dict(),
                **self.loaded.watch.state_dict(),
                **timings,
                **_UNUSED_STATE,
                **(compressor.state_dict() if compressor else {}),
            }
            if steady is not self._context.steady:
                state["islands"], state["behind_inside"] = self.layout[1:], steady.joined
                state["behind"] = self._context.steady.joined | {
                    island.global_ranks[rank] for rank in steady.joined
                }
            for strategy in self._strategies.each():
                state |= strategy.state_dict()
        return state

    def restore(self, saved: SavedReplicas, rank: int) -> None:
        """Load that saved rank's state, after the model's, and reshard if need be. All ranks call it."""
        by_rank = saved.by_rank
        layout = ReplicaLayout.saved_in(by_rank[rank], len(by_rank))
        mates = [by_rank[each] for each in layout.island_of(rank)]
        others = {"ranks": by_rank, "rank": rank, "mates": mates, "is_same_layout": layout == self.layout}
        self.load_state_dict({**by_rank[rank], **others})
        if self.has_to_reshard(layout):
            self._reshard(saved)

    def has_to_reshard(self, saved: ReplicaLayout) -> bool:
        """Say whether the ranks must resume from the consensus, and not each from its own replica."""
        return self._rule.asynchronous or saved != self.layout

    def load_state_dict(self, state: State) -> None:
        """Load one rank's state, to which `restore` has added the others', since they hold its slices too."""
        steady, island = self._coordinator.steady, self._topology.island
        self._strategies.wait()
        self._clock.load_state_dict(state["clock"])
        self.replica.load_state_dict(state["replica"])
        self.counters.load_state_dict(state)
        self.metrics.load_state_dict(state)
        self.loaded.watch.load_state_dict(state)
        steady.forget()
        if state["is_same_layout"]:
            steady.joined = set(state.get("behind_inside", ()))
            self._context.steady.joined = set(state["behind"]) - {
                island.global_ranks[r] for r in steady.joined
            }
            # The first release saved neither of these, and its earliest checkpoints have no period.
            if "steady" in state:
                steady.load_state_dict(state["steady"])
                self._context.lender.load_state_dict(state["lender"])
        self.period.load_state_dict(state.get("period", self.period.state_dict()))
        if compressor := self._links.compressor:
            compressor.load_state_dict(state)
        with self._transferring():
            for strategy in self._strategies.each():
                strategy.load_state_dict(state)
        self._context.buffer_check.before_step()

    def _reshard(self, saved: SavedReplicas) -> None:
        """Go on from the consensus of the saved ranks."""
        # Until the sync that ends a warm-up has run, the gradient strategy is still in charge.
        strategy = self._strategies.at(self._clock.global_step - any(saved.work))
        with strategy.transferring():
            strategy.reshard(saved)
            self.loaded.reshard(saved, strategy)
        for name, buffer in self.replica.local.items():
            if copies := saved.copies_of(name):
                load_mean(buffer, [copies[self._group.rank % len(copies)]], [1.0])
        self._context.buffer_check.before_step()
        self.counters.work = 0
        self._coordinator.steady.joined.clear()
        self._context.steady.joined.clear()

    @property
    def _active(self) -> Strategy:
        return self._strategies.at(self._clock.global_step)

    def _fingerprint(self) -> bytes | None:
        """Return the weights' fingerprint, or None if the model has left the device."""
        with contextlib.suppress(PacelineError):
            self.replica.refresh()
            return self.replica.fingerprint(is_portable=True)
        return None

    def _share_added(self) -> None:
        """Start the tensors that were added between epochs from rank 0's values, as `attach` does."""
        replica = self.replica
        added = replica.added()
        if not (self.is_in_lockstep or any(tensor.requires_grad for tensor in added.values())):
            added = {}  # A frozen module may be a copy of this rank's own weights, whose mean is wanted.
        gathered = self._coordinator.all_gather(Op.BEGIN_EPOCH, (replica.digest, [*added]))
        if any(digest != replica.digest for digest, _ in gathered):
            self._context.require_same_models()
        if added and all(names == [*added] for _, names in gathered):
            with self._transferring():
                self._context.weight_sync.broadcast(0, [*added.values()])
        replica.forget_added()

    def _transferring(self) -> AbstractContextManager[None]:
        return self._strategies.transferring(self._group)
