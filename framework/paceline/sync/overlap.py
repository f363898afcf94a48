"""The controller under `sync.overlap_steps`, which syncs one fragment at a time while training goes on."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.distributed.world import World
from paceline.sync import meetings
from paceline.sync.borrowing import Lender
from paceline.sync.controller import Controller, Metered, steps_of, weights_of
from paceline.sync.flight import Flight
from paceline.sync.journal import Record
from paceline.sync.layout import Chunk
from paceline.sync.meetings import Ticket
from paceline.sync.mixer import Shares
from paceline.sync.rule import SyncRule
from paceline.sync.stored import read_runs, runs_of

log = logging.getLogger(__name__)


class _Away(NamedTuple):
    fragment: int
    due: int


class OverlappedController(Controller):
    """Fragments leave at even distances within a period, and each is merged `overlap_steps` later.

    Both happen at fixed positions, however long a transfer takes. Whatever else needs the transport or the
    rule's state waits for the fragment to land, but does not merge it. `run.sync` and the closing sync
    merge it early, and then sync the whole model.
    """

    _away: _Away | None
    _drift: Tensor | float | None

    def __init__(
        self, rule: SyncRule, max_steps: int | None, world: World, metered: Metered, record: Record
    ) -> None:
        super().__init__(rule, max_steps, world, metered, record)
        self.flight = Flight(self.transport.device, world.rank, self._background, rule.merge_share())
        self.start_afresh([0] * world.size)
        self._has_landed, self._sent_before = True, 0
        if rule.offload and self.transport.device.type == "cuda" and world.rank == 0:
            log.warning(
                "sync.offload=true makes the host wait for each transfer, which undoes sync.overlap_steps."
            )

    def attach(
        self, model: nn.Module, optimizers: Sequence[Optimizer], followers: Sequence[Any], lender: Lender
    ) -> None:
        super().attach(model, optimizers, followers, lender)
        self._make_room()

    def held(self) -> dict[str, int]:
        return super().held() | {"in flight": self.flight.bytes_on(self.world.device)}

    def sync_if_due(self) -> None:
        position = self.clock.position
        self._merge_if_due()
        if position <= self.rule.warmup_steps:
            super().sync_if_due()
        elif self._fragment_at(position) is not None:
            self._sync(self._meet(meetings.PERIODIC_SYNC))

    def end_pass(self, broke: bool, when_all_are_idle: Callable[[], None]) -> None:
        super().end_pass(broke, when_all_are_idle)
        self._merge_if_due()

    def finish(self) -> None:
        self._land()
        super().finish()

    def own_state(self) -> dict[str, Any]:
        contents = None
        if self._away:
            chunks, flats = self._contents(self._away.fragment)
            contents = {"runs": runs_of(chunks, self.replica), "state": {"flight": flats}}
        own = {"away": self._away and tuple(self._away), "contents": contents, "marks": self._marks}
        drift = None if self._drift is None else float(self._drift)
        return {"overlap": own | {"is_apart": self.is_apart, "sent": self._sent, "drift": drift}}

    def restore_own(self, state: Mapping[str, Any]) -> None:
        own = state["overlap"]
        self._marks, self.is_apart = own["marks"], own["is_apart"]
        self._sent, self._drift, self._away = own["sent"], own["drift"], own["away"] and _Away(*own["away"])
        self._make_room()
        if self._away:
            self.read_flight(self._away.fragment, own["contents"])

    def start_afresh(self, steps: list[int]) -> None:
        # For each fragment, the ranks' steps when it last left.
        self._marks = [steps] * self.fragments
        self._away = None
        self.is_apart = False
        # The figures of this period's line in the journal.
        self._sent = 0
        self._drift = None

    def _fragment_at(self, position: int) -> int | None:
        """Fragment f leaves (f + 1) * steps // count steps into a period, so the last at its end."""
        steps, count = self.period.steps, self.fragments
        phase = self.period.phase(position) or steps
        fragment = -(-phase * count // steps) - 1
        return fragment if (fragment + 1) * steps // count == phase else None

    def work_on(self, fragment: int, steps: list[int]) -> list[float]:
        return [float(now - then) for now, then in zip(steps, self._marks[fragment], strict=True)]

    def _needs_closing_sync(self, tickets: list[Ticket]) -> bool:
        return self.is_apart or super()._needs_closing_sync(tickets)

    def _shares(self, tickets: list[Ticket]) -> Shares:
        """The closing sync takes no second step of the rule for a fragment that has only just left."""
        is_closing = meetings.purpose_of(tickets) == meetings.CLOSING and self.is_apart
        work = [self.work_on(fragment, steps_of(tickets)) for fragment in range(self.fragments)]
        return [own if any(own) else None if is_closing else weights_of(tickets) for own in work]

    def _sync(self, tickets: list[Ticket]) -> None:
        position = max(ticket.position for ticket in tickets)
        self._merge()
        if meetings.purpose_of(tickets) == meetings.PERIODIC_SYNC and position > self.rule.warmup_steps:
            self._launch(tickets, position)
        else:
            self.journal.carried_bytes += self._sent
            super()._sync(tickets)
            self.start_afresh(steps_of(tickets))

    def _launch(self, tickets: list[Ticket], position: int) -> None:
        rule, steps, fragment = self.rule, steps_of(tickets), self._fragment_at(position)
        assert fragment is not None
        work, is_last = self.work_on(fragment, steps), fragment == self.fragments - 1
        work = work if any(work) else weights_of(tickets)
        with self._holding_up():
            self._sent_before = self.transport.sent_bytes
            self.mixer.admit_newcomers(weights_of(tickets), steps)
            self._make_room()
            if is_last:
                self._drift = self._measure_drift(weights_of(tickets))
                self._sync_the_rest(weights_of(tickets), steps)
            self.flight.launch(
                fragment,
                self.shards.portions(fragment),
                partial(self.mixer.mix_portion, weights=work),
                partial(self.mixer.check_snapshot, steps) if rule.check_finite else None,
            )
            self._has_landed = False
        self._marks = [steps if each == fragment else marks for each, marks in enumerate(self._marks)]
        self._away, self.is_apart = _Away(fragment, position + rule.overlap_steps), True
        if is_last:
            self.work = 0
            self.period.end(position)

    def _merge_if_due(self) -> None:
        if self._away and self.clock.position >= self._away.due:
            self._merge()

    def _merge(self) -> None:
        if self._away is None:
            return
        fragment = self._away.fragment
        with self._holding_up():
            self.replica.refresh()
            self.shards.follow()
            self.flight.merge(fragment, self.shards.portions(fragment), self.rule.pull(self.world.size))
        self._away = None
        if fragment == self.fragments - 1:
            self.journal.write(self.clock.steps, self._sent, self._drift)
            self._sent, self._drift = 0, None
            self.syncs += 1

    def _land(self) -> None:
        if not self._has_landed:
            with super().together(), self.journal.timing():
                self.flight.land()
            self._sent += self.transport.sent_bytes - self._sent_before
            self._has_landed = True

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        self._land()
        with super().together():
            yield

    def _make_room(self) -> None:
        self.flight.make_room([self.shards.portions(each) for each in range(self.fragments)])

    def _contents(self, fragment: int) -> tuple[list[Chunk], list[Tensor]]:
        return self.flight.contents(fragment, self.shards.portions(fragment))

    def read_flight(self, fragment: int, saved: Mapping[str, Any]) -> None:
        chunks, flats = self._contents(fragment)
        read_runs({"flight": flats}, runs_of(chunks, self.replica), [lambda: saved])
