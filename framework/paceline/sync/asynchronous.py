"""The controller of rules under which ranks meet only between passes and to evaluate."""

import logging
from collections.abc import Iterable
from functools import partial

import torch
import torch.distributed as dist

from paceline.sync import meetings
from paceline.sync.centre import Centre, plan_for_centre
from paceline.sync.controller import Controller, steps_of, weights_of, work_of
from paceline.sync.journal import drift
from paceline.sync.meetings import Ticket
from paceline.sync.queue import Queue
from paceline.sync.shards import Home, Shards

log = logging.getLogger(__name__)


class AsyncController(Controller):
    """Buffers are averaged only for the consensus model, since that takes all ranks."""

    _centre: Centre | None = None
    _steps_at_exchange = 0
    _has_warned = False

    def held(self) -> dict[str, int]:
        held = super().held()
        held["staging"] += self._centre.bytes_on(self.world.device) if self._centre else 0
        return held

    def open_queue(self, batches: int, prefetched: int) -> Iterable[int]:
        if self.world.size == 1:
            return super().open_queue(batches, prefetched)
        store = dist.PrefixStore(f"pass{self.clock.passes}", self.world.store)
        self.clock.queue = Queue(store, self.world.rank, self.world.size, batches, prefetched)
        return iter(self.clock.queue)

    def begin_pass(self) -> None:
        self.is_settled = all(self.meetings.meet(meetings.NEXT_PASS, self.is_settled))
        super().begin_pass()
        tickets = self._meet(meetings.NEXT_PASS)
        with self.together():
            self.mixer.average_newcomers(weights_of(tickets))
            self.shards.admit()
            self._attached_centre.note_anchor(afresh=False)
            self.world.gather(None)

    def sync_now(self) -> None:
        self._exchange(may_drop_gradients=not self.clock.in_iteration)

    def _exchange(self, may_drop_gradients: bool) -> None:
        """This rank's own exchange with the centre. No other rank takes part."""
        centre, world = self._attached_centre, self.world
        world.check()
        with self._metered(), self.together():
            self.replica.refresh()
            if (self.shards.follow() or self.replica.thawed()) and not self._has_warned:
                self._has_warned = True
                log.warning(
                    "Parameters that were unfrozen during this pass are not synced until it ends, under "
                    "sync=%s. Unfreeze them between passes.",
                    self.rule.name,
                )
            self.mixer.require_finite([self.clock.steps] * world.size)
            before, sent_before = self.journal.sample(self.replica), centre.sent_bytes
            with self.journal.timing():
                centre.exchange(may_drop_gradients)
            goal = before.lerp(self.journal.sample(self.replica), 1 / self.rule.pull(world.size))
            self.journal.write(self.clock.steps, centre.sent_bytes - sent_before, drift(before, goal))
        self._steps_at_exchange, self.is_settled = self.clock.steps, False
        self.syncs += 1

    def sync_if_due(self) -> None:
        if self.clock.steps % self.period.steps == 0:
            self.sync_now()

    def close(self) -> None:
        tickets = self._meet(meetings.CLOSING)
        # In the order of the ranks, so that the same exchanges always give the same result.
        for rank in range(self.world.size):
            if rank == self.world.rank and self.clock.steps > self._steps_at_exchange:
                self._exchange(may_drop_gradients=False)
            self.world.gather(None)
        with self.together():
            self.mixer.average_newcomers(weights_of(tickets))
            self.adopt_centre()
            if any(work_of(tickets)) or self.owes_buffers:
                self.mixer.average_buffers(weights_of(tickets), steps_of(tickets))
            self.anchor()
            self.require_finite()
        self.work, self.is_settled, self.owes_buffers = 0, True, False

    def finish(self) -> None:
        super().finish()
        self.meetings.meet(meetings.FINISHING)
        if self._centre:
            self._centre.close()

    def go_on_from_centre(self) -> None:
        """After a restore, which has filled the shards behind the centre's back."""
        self.world.gather(None)  # No rank visits a shard that is not ready.
        if self.centre_is_consensus():
            self.adopt_centre()
        self._attached_centre.note_anchor(afresh=True)
        self._steps_at_exchange = self.clock.steps

    @property
    def _attached_centre(self) -> Centre:
        if self._centre is None:
            self._centre = Centre(self.world, self.rule, self.shards, self.lender)
        return self._centre

    def _make_shards(self) -> Shards:
        world = self.world
        home = Home(torch.device("cpu"), in_file=self.rule.offload and world.device.type == "cpu")
        return Shards(self.rule, self.replica, partial(plan_for_centre, world.size), world.rank, home)

    def anchor(self) -> None:
        super().anchor()
        self._attached_centre.note_anchor(afresh=True)
        self.world.gather(None)  # No rank visits a shard that is not ready.

    def adopt_centre(self) -> None:
        self._attached_centre.adopt()
        self.world.gather(None)  # No rank changes the centre while another reads it.

    def centre_is_consensus(self) -> bool:
        return not all(self.world.gather(self.is_settled))

    def _holds_consensus(self, is_centre: bool) -> bool:
        return not is_centre and super()._holds_consensus(is_centre)

    def _warn_if_centre_is_old(self, tickets: list[Ticket]) -> None:
        """Other ranks may have moved it."""
