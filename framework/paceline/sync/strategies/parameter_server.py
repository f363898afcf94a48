"""The strategy of the asynchronous rules: each rank exchanges with a parameter server on its own clock."""

import logging
from collections.abc import Iterable
from functools import partial

import torch

from paceline.sync.clock import BatchQueue
from paceline.sync.context import SyncContext, work_of
from paceline.sync.coordinator import CheckIn, Op
from paceline.sync.metrics import drift
from paceline.sync.outer_state import OuterState, Placement
from paceline.sync.server import ParameterServer, plan_for_centre
from paceline.sync.strategies.base import RuleStrategy, SavedReplicas

log = logging.getLogger(__name__)


class ParameterServerStrategy(RuleStrategy):
    """Lets no rank wait for another inside an epoch. Ranks draw their batches from one queue.

    Buffers are averaged only for the consensus model, since that takes all ranks.
    """

    def __init__(self, context: SyncContext) -> None:
        rule, group = context.rule, context.group
        placement = Placement(torch.device("cpu"), in_file=rule.offload and group.device.type == "cpu")
        plan = partial(plan_for_centre, group.size)
        super().__init__(context, OuterState(rule, context.replica, plan, group.rank, placement))
        self._server = ParameterServer(group, rule, self._outer_state, context.lender)
        self._steps_at_exchange = 0
        self._has_warned = False

    def start(self) -> None:
        super().start()
        self._server.note_reset(afresh=True)
        self._group.barrier()  # No rank asks for a shard that is not ready.

    def begin_epoch(self) -> None:
        counters = self._counters
        counters.holds_consensus = all(
            self._context.coordinator.all_gather(Op.BEGIN_EPOCH, counters.holds_consensus)
        )
        super().begin_epoch()
        check_in = self._context.check_in(Op.BEGIN_EPOCH)
        with self.transferring():
            self._average_stateless(check_in)
            self._outer_state.add_state()
            self._server.note_reset(afresh=False)
            self._group.barrier()

    def open_queue(self, batches: int, prefetched: int) -> Iterable[int] | None:
        group = self._group
        if group.size == 1:
            return None
        store = group.store(f"queue{self._clock.epochs}")
        self._clock.queue = BatchQueue(store, group.rank, group.size, batches, prefetched)
        return iter(self._clock.queue)

    def after_step(self) -> bool:
        if self._clock.steps % self._context.period.steps == 0:
            self.sync_now()
        return False

    def sync_now(self) -> None:
        self._exchange(may_drop_gradients=not self._clock.in_step)

    def finish(self, check_in: CheckIn) -> None:
        # In the order of the ranks, so that the same exchanges always give the same result.
        for rank in range(self._group.size):
            if rank == self._group.rank and self._clock.steps > self._steps_at_exchange:
                self._exchange(may_drop_gradients=False)
            self._group.barrier()
        with self.transferring():
            self._average_stateless(check_in)
            self._adopt_centre()
            if any(work_of(check_in)) or self._counters.owes_buffers:
                self._average_buffers(check_in)
            self.start()
            self._context.require_finite()
        self._counters.work = 0

    def shut_down(self) -> None:
        self._context.coordinator.check_in(Op.END_RUN)
        self._server.close()

    def held(self) -> dict[str, int]:
        return super().held() | {"staging": self._server.bytes_on(self._group.device)}

    def reshard(self, saved: SavedReplicas) -> None:
        """Go on from the saved centre, with the mean of the saved buffers."""
        self._load_saved_mean(saved, self._rule.weighs_work())
        self._group.barrier()  # No rank asks for a shard that is not ready.
        self._adopt_consensus()
        self._server.note_reset(afresh=True)
        self._steps_at_exchange = self._clock.steps

    def _exchange(self, may_drop_gradients: bool) -> None:
        """Exchange this rank's weights with the server. No other rank's training takes part."""
        server, metrics, replica = self._server, self._context.metrics, self._replica
        self._group.worker.check()
        with self._context.memory.syncing(), self.transferring():
            replica.refresh()
            if (self._outer_state.follow() or replica.unfrozen()) and not self._has_warned:
                self._has_warned = True
                log.warning(
                    "Parameters that were unfrozen during this epoch are not synced until it ends, under "
                    "sync=%s. Unfreeze them between epochs.",
                    self._rule.name,
                )
            self.require_finite_weights()
            before, sent_before = metrics.sample(replica), server.sent_bytes
            with metrics.timing():
                server.exchange(may_drop_gradients)
            goal = before.lerp(metrics.sample(replica), 1 / self._rule.pull(self._group.size))
            metrics.write(self._clock.steps, server.sent_bytes - sent_before, drift(before, goal))
        self._steps_at_exchange, self._counters.holds_consensus = self._clock.steps, False
        self._counters.syncs += 1

    def _centre_is_consensus(self) -> bool:
        return not all(self._group.all_gather(self._counters.holds_consensus))

    def _holds_centre(self) -> bool:
        return False

    def _adopt_centre(self) -> None:
        self._server.adopt()
        self._group.barrier()  # No rank changes the centre while another reads it.
