"""The periodic strategy: ranks train alone, and every `sync.every` steps they stop to apply the rule."""

import logging
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from paceline.sync.context import ReplicaStatus, SyncContext, rank_weights_of, work_of
from paceline.sync.coordinator import CheckIn, Op
from paceline.sync.layout import Chunk
from paceline.sync.metrics import drift
from paceline.sync.outer_state import FragmentPart, OuterState, Placement, apply
from paceline.sync.resharding import SavedReplicas
from paceline.sync.rules import SyncRule, fragments_of
from paceline.sync.strategies.base import RuleStrategy
from paceline.sync.transports.base import TransferPlan

log = logging.getLogger(__name__)

# For each fragment, the ranks' weights in its mean. With None the rule leaves that fragment out.
FragmentWeights = Sequence[Sequence[float] | None]

# The temporaries, in slices, that a user's `update` is allowed for. The built-in rules have none.
_OWN_RULES_SLICES = 4


class PeriodicStrategy(RuleStrategy):
    """Syncs the whole model while training waits: local SGD, EASGD, Downpour, DiLoCo and users' own rules.

    The transport reduce-scatters the weights, calls the rule on each slice's mean at the rank that owns the
    slice, and all-gathers the results.
    """

    def __init__(self, context: SyncContext) -> None:
        rule, self._transport = context.rule, context.transport
        self._fragments = fragments_of(rule)
        home = torch.device("cpu") if rule.offload else self._transport.device
        outer_state = OuterState(
            rule,
            context.replica_slice,
            partial(self._transport.plan, fragments=self._fragments, has_state=True),
            context.group.rank,
            Placement(home, in_file=rule.offload and context.group.device.type == "cpu"),
            has_bases=bool(context.compressor or context.sparse),
            has_errors=context.sparse is not None,
        )
        super().__init__(context, outer_state)
        self._only_averages = type(rule).update is SyncRule.update
        # The count of syncs and the global step at the latest evaluation.
        self._evaluated_at = (-1, -1)

    def start(self) -> None:
        super().start()
        if edited := self._watch.take_edited():
            self._outer_state.rebase_only(edited)

    def take_over(self, steps: list[int]) -> None:
        self.start()
        self._watch.note()

    def sync(self, check_in: CheckIn) -> None:
        self._send_edited(check_in)
        self._sync_whole_model(check_in)

    def reshard(self, saved: SavedReplicas) -> None:
        """Load the mean of the saved replicas, and apply the rule to it if they had trained since a sync."""
        owed = self._load_saved(saved)
        if self._outer_state.has_bases:
            self._outer_state.rebase()
        if owed:
            size = self._group.size
            self._apply_rule([1.0] * size, owed, [self._clock.steps] * size, ranks=len(saved.states))
        self._replica_slice.all_gather()
        self._adopt_consensus()

    def _sync_whole_model(self, check_in: CheckIn) -> None:
        metrics, rank_weights, steps = self._context.metrics, rank_weights_of(check_in), check_in.steps
        # A script may read a step's gradients later in that step, and once the loop has ended.
        may_drop_gradients = check_in.op != Op.FINISH and not self._clock.in_step
        with self._context.memory.syncing(), self.transferring():
            distance, sent_before = self._measure_drift(rank_weights), self._transport.sent_bytes
            with metrics.timing():
                self._apply_rule(rank_weights, self._fragment_weights(check_in), steps, may_drop_gradients)
                self._sync_buffers_and_moments(check_in)
            metrics.write(self._clock.steps, self._transport.sent_bytes - sent_before, distance)
        self._watch.note()
        self._counters.holds_consensus = False
        self._counters.syncs += 1
        self._end_period(check_in)

    def _send_edited(self, check_in: CheckIn) -> None:
        """Under a sparse rule, send whole the tensors that the script has set.

        `run.sync` and a closing sync send all of them whole.
        """
        if not self._context.sparse:
            return
        statuses = map(ReplicaStatus._make, check_in.of_world.values)
        edited = {name for status in statuses for name in status.edited}
        stateless, is_periodic = self._outer_state.refresh(), check_in.op == Op.PERIODIC_SYNC
        with_state = (name for name in self._replica.trained if name not in stateless)
        if names := [name for name in with_state if name in edited or not is_periodic]:
            with self._blocking():
                sent_before = self._transport.sent_bytes
                self._average_named(names, rank_weights_of(check_in), check_in.steps)
                self._outer_state.rebase_only({*names})
                self._context.metrics.carried_bytes += self._transport.sent_bytes - sent_before
        self._watch.note_sent_whole(names, is_periodic)

    def _apply_rule(
        self,
        rank_weights: Sequence[float],
        by_fragment: FragmentWeights,
        steps: Sequence[int],
        may_drop_gradients: bool = False,
        ranks: int | None = None,
    ) -> None:
        """Move the model as the rule says. When resharding, `ranks` is the world size that the rule sees."""
        rule, outer_state, check = self._rule, self._outer_state, self._weight_sync.checks_in_transfer
        pull = rule.pull(ranks or self._group.size)
        if self._only_averages and pull == 1.0 and not outer_state.is_needed:
            self._weight_sync.average(self._counted(rank_weights), steps, may_drop_gradients)
            return
        whole = self._weight_sync.trained_plan
        self._weight_sync.enqueue_check(whole.views, steps)
        staging = self._weight_sync.borrowing(whole.staged_bytes, self._overhead(whole), may_drop_gradients)
        with self._weight_sync.naming_faults(steps), staging:
            if not outer_state.is_needed:
                update = None if self._only_averages else partial(self._update_without_state, ranks)
                self._transport.reduce_update_gather(whole, self._counted(rank_weights), update, pull, check)
            else:
                self._sync_fragments(rank_weights, by_fragment, pull, ranks)
        self._replica_slice.all_gather()  # Inside an island, whose ranks have each synced a slice.
        if outer_state.is_needed:
            self._give_state_to_unfrozen(rank_weights, steps)

    def _sync_fragments(
        self, rank_weights: Sequence[float], by_fragment: FragmentWeights, pull: float, ranks: int | None
    ) -> None:
        check = self._weight_sync.checks_in_transfer
        self._outer_state.refresh()
        for fragment, own in enumerate(by_fragment):
            for part in self._outer_state.parts(fragment, ranks):
                if own is not None:
                    self._sync_part(part, own, pull, check)
                elif "centre" not in self._rule.state:
                    self._transport.reduce_update_gather(part.plan, rank_weights, check_finite=check)

    def _sync_part(
        self, part: FragmentPart, rank_weights: Sequence[float], pull: float = 1.0, check_finite: bool = False
    ) -> None:
        rank_weights = self._counted(rank_weights)
        if sparse := self._context.sparse:
            sparse.sync(part, rank_weights, check_finite)
        elif compressor := self._context.compressor:
            update = None if self._only_averages else part.update
            compressor.reduce_update_gather(part.plan, rank_weights, update, pull, check_finite, part.bases)
        else:
            self._transport.reduce_update_gather(part.plan, rank_weights, part.update, pull, check_finite)

    def _update_without_state(self, ranks: int | None, chunk: Chunk, mean: Tensor) -> Tensor:
        return apply(self._rule, mean, {}, ranks or self._group.size)

    def _counted(self, rank_weights: Sequence[float]) -> Sequence[float]:
        return rank_weights if self._rule.weighs_work() else [1.0] * len(rank_weights)

    def _fragment_weights(self, check_in: CheckIn) -> FragmentWeights:
        return [rank_weights_of(check_in)]

    def _give_state_to_unfrozen(self, rank_weights: Sequence[float], steps: Sequence[int]) -> None:
        """Average the parameters that were unfrozen since the last sync, and start their state from that."""
        if stateless := self._outer_state.refresh():
            self._average_named(stateless, rank_weights, steps)
            self._outer_state.add_state()

    def _average_named(self, names: list[str], rank_weights: Sequence[float], steps: Sequence[int]) -> None:
        plan = self._transport.plan(self._replica_slice.lay_out(names)[0])
        self._weight_sync.enqueue_check(plan.views, steps)
        with self._weight_sync.naming_faults(steps):
            self._transport.reduce_update_gather(
                plan, rank_weights, check_finite=self._weight_sync.checks_in_transfer
            )
        self._replica_slice.all_gather(names)

    def _sync_buffers_and_moments(self, check_in: CheckIn) -> None:
        self._average_buffers(check_in)
        if self._rule.optimizer_state == "average":
            self._world.optimizer_state.average(rank_weights_of(check_in.of_world))

    def _measure_drift(self, rank_weights: list[float]) -> Tensor | None:
        """Return how far a sample of the weights is from its mean. The sample is no part of `sync_bytes`."""
        if self._context.sparse:
            return None  # The sample could be larger than the sync.
        transport = self._transport
        sample, sent_bytes = self._context.metrics.sample(self._replica_slice), transport.sent_bytes
        transport.reduce_update_gather(transport.plan([mean := sample.clone()]), rank_weights)
        transport.sent_bytes = sent_bytes
        return drift(sample, mean)

    def _overhead(self, plan: TransferPlan) -> float:
        """Return what the rule and the codec allocate for a chunk, as a multiple of the staging."""
        rule, compressor = self._rule, self._context.compressor
        if sparse := self._context.sparse:
            return sparse.overhead()
        slices: float = 0 if type(rule).update.__module__ == SyncRule.__module__ else _OWN_RULES_SLICES
        if any(partition.dtype != partition.summed_as for partition in plan.partitions):
            # State is widened. A chunk that is staged twice fills only two thirds of the staging.
            slices += len(rule.state) * (1 if compressor else 2 / 3)
        overhead = (slices + rule.offload) / self._group.size
        if compressor:
            # Two coded chunks stay. Scales, or an offloaded base, take turns with the temporaries above.
            overhead = max(overhead, 1 if rule.offload else 0.1) + 2 * compressor.wire_share()
        return overhead

    def _holds_centre(self) -> bool:
        is_own_centre = not self._outer_state.refresh() and self._outer_state.holds_centre()
        own = self._replica_slice.fingerprint(is_portable=False) if is_own_centre else None
        return len(found := set(self._group.all_gather(own))) == 1 and None not in found

    def _adopt_centre(self) -> None:
        with self._weight_sync.borrowing(
            self._weight_sync.trained_plan.staged_bytes, 0.0, may_drop_gradients=False
        ):
            for part in self._outer_state.all_parts():
                look_up = partial(_slice_of_centre, part.centre)
                self._transport.reduce_update_gather(part.plan, self._transport.only(0), look_up)
        self._replica_slice.all_gather()

    def _load_consensus(self, check_in: CheckIn, is_in_place: bool) -> None:
        if self._centre_is_consensus():
            then, self._evaluated_at = self._evaluated_at, (self._counters.syncs, check_in.global_step)
            is_old = then[0] == self._counters.syncs and then != self._evaluated_at and any(work_of(check_in))
            if is_old and self._world.group.rank == 0:
                log.warning(
                    "An evaluation scores the centre of sync=%s, which has not moved since the last "
                    "evaluation, so early stopping sees no progress. Leave at least sync.every=%d steps "
                    "between evaluations.",
                    self._rule.name,
                    self._context.period.steps,
                )
        super()._load_consensus(check_in, is_in_place)

    def _load_saved(self, saved: SavedReplicas) -> FragmentWeights | None:
        """Load the mean of the saved replicas, and return the weights of the sync that it is owed, if any."""
        self._load_saved_mean(saved, self._rule.weighs_work())
        return [[1.0] * self._group.size] if any(saved.work) else None


def _slice_of_centre(centre: list[Tensor], chunk: Chunk, mean: Tensor) -> Tensor:
    return centre[chunk.partition][chunk.start : chunk.start + len(mean)]
