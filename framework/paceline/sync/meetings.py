"""Before ranks do anything together, each says on the host what it has come for.

So a mismatch ends in an error that names the ranks, and never in a collective that hangs. The
exception is a steady exchange of gradients, which a rank in a meeting checks for while it waits.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from paceline.distributed.world import World
from paceline.errors import PacelineError
from paceline.sync.clock import Clock
from paceline.sync.steady import Report, Signature, Steady, require_same_signature

# Each purpose completes the sentence "rank 1 is ...".
ATTACHING = "in run.attach"
NEXT_EPOCH = "starting an epoch"
NEXT_PASS = "starting a pass"
IDLE = "at the end of its batches"
PERIODIC_SYNC = "syncing"
ASKED_SYNC = "in run.sync"
GRADIENTS = "syncing gradients"
EVALUATING = "in run.evaluate"
REDUCING = "in run.all_reduce"
GATHERING = "in run.gather"
TAKING_TURNS = "in run.main_first"
SAVING = "pausing for a checkpoint"
ASKED_SAVE = "in run.save"
CLOSING = "leaving the training loop"
FINISHING = "ending the run"

# A rank whose batches have run out takes part in these without the user's code.
_OPEN_TO_IDLE = (PERIODIC_SYNC, ASKED_SYNC, GRADIENTS)
# A rank that waits in these can be saved as it is.
_OPEN_TO_SAVING = (SAVING, IDLE, PERIODIC_SYNC)
_BETWEEN_PASSES = (NEXT_EPOCH, NEXT_PASS, IDLE, CLOSING)


class Ticket(NamedTuple):
    purpose: str
    position: int
    steps: int
    broke: bool
    wants_stop: bool
    value: Any
    report: tuple[Any, ...]


class Meetings:
    def __init__(self, world: World, clock: Clock) -> None:
        self._world, self._clock = world, clock
        self.waited_s = 0.0
        self.wants_stop = self.stop_is_agreed = False
        self.can_pause = False
        # It gets this rank's purpose, when the ranks have agreed to pause.
        self.save: Callable[[str], None] = lambda _: None
        # Why this rank can meet no other again, though the script may have caught the cause.
        self.stranded_by: str | None = None
        self._break: tuple[int, int] | None = None
        self.steady = Steady(world)
        # It takes part in a steady exchange, for a rank whose batches have run out.
        self.join_exchange: Callable[[], None] = lambda: None
        # The ranks that ran out of batches, and so have missed optimizer steps.
        self.behind: set[int] = set()
        self._waiting_with: Ticket | None = None
        world.while_waiting(self._look_for_exchanges)

    def meet(self, purpose: str, value: Any = None) -> list[Any]:
        """Every rank's value, once all have come."""
        return [ticket.value for ticket in self.tickets(purpose, value)]

    def tickets(self, purpose: str, value: Any, broke: bool = False) -> list[Ticket]:
        clock = self._clock
        while self._pauses(tickets := self._gather(purpose, value, broke)):
            pass
        _require_one_purpose(dict(enumerate(tickets)))
        is_irregular = self.behind or any(Report(*ticket.report).is_irregular for ticket in tickets)
        # Only meetings that every run has may change how the next steps go, and so not saves or evaluations.
        if is_irregular and purpose_of(tickets) == PERIODIC_SYNC:
            self.steady.forget()
        for ticket in tickets:
            if ticket.broke:
                self._break = (clock.passes, ticket.position)
            if ticket.wants_stop and purpose_of(tickets) in _BETWEEN_PASSES:
                self.stop_is_agreed = True
        return tickets

    def pause(self) -> None:
        """Save, unless another rank waits for something that needs this one to go on first."""
        self._pauses(self._gather(SAVING, None, broke=False))

    def check(self) -> None:
        """Raise if this rank cannot work with the others any more."""
        self._world.check()
        if self.stranded_by:
            raise PacelineError(self.stranded_by)

    def _gather(self, purpose: str, value: Any, broke: bool) -> list[Ticket]:
        self.check()
        clock, report = self._clock, tuple(self.steady.report())
        own = Ticket(purpose, clock.position, clock.steps, broke, self.wants_stop, value, report)
        arrived_s, self.can_pause = time.perf_counter(), purpose in _OPEN_TO_SAVING and not broke
        self._waiting_with = own
        try:
            with self._world.timing_wait():
                tickets = list(map(Ticket._make, self._world.gather(tuple(own))))
        finally:
            self._waiting_with = None
        self.waited_s, self.can_pause = self.waited_s + time.perf_counter() - arrived_s, False
        # The hosts of ranks on GPUs come here without having waited for their exchanges.
        reports = [Report(*ticket.report) for ticket in tickets]
        exchanges, _, leader = max((each.exchanges, not each.has_idled, r) for r, each in enumerate(reports))
        for rank, (ticket, each) in enumerate(zip(tickets, reports, strict=True)):
            if each.exchanges < exchanges and ticket.purpose != IDLE:
                self._refuse(rank, ticket, leader)
        while self.steady.exchanges < exchanges:
            self.join_exchange()
        self.behind |= self.steady.compare(reports)
        return tickets

    def _look_for_exchanges(self) -> None:
        """While this rank waits in a meeting, the others may wait for it in a steady exchange."""
        if (own := self._waiting_with) is None:
            return
        exchanges, leader = self.steady.furthest(self._clock.passes if own.broke else None)
        if exchanges > self.steady.exchanges and own.purpose != IDLE:
            self._refuse(self._world.rank, own, leader)
        self._waiting_with = None  # An exchange waits too.
        while self.steady.exchanges < exchanges:
            self.join_exchange()
        self._waiting_with = own

    def _refuse(self, rank: int, ticket: Ticket, leader: int) -> NoReturn:
        """Raise the error for a rank that came to a meeting while `leader` exchanged gradients."""
        _require_one_purpose({rank: ticket, leader: ticket._replace(purpose=GRADIENTS, broke=False)})
        if expected := self.steady.expected:
            require_same_signature({rank: Signature(*ticket.value[0]), leader: expected})
        raise PacelineError(
            f"The ranks are out of step: after {ticket.steps} steps, rank {rank} trains other "
            f"parameters than rank {leader}. Freeze and unfreeze them at the same step on every rank."
        )

    def _pauses(self, tickets: list[Ticket]) -> bool:
        """Whether any rank came to pause. The others must then meet again for their own purpose."""
        if all(ticket.purpose != SAVING for ticket in tickets):
            return False
        if all(ticket.purpose in _OPEN_TO_SAVING and not ticket.broke for ticket in tickets):
            self.save(tickets[self._world.rank].purpose)
        return True

    def announce_break(self) -> None:
        self._world.post("break", (self._clock.passes, self._clock.position))

    def has_seen_break(self) -> bool:
        return self._break is not None and self._break[0] == self._clock.passes and not self.stop_is_agreed

    def another_rank_broke(self) -> bool:
        """True only once this rank is past the break, so ranks that all break at one step all reach it."""
        for notice in (self._break, self._world.notices.get("break")):
            if notice and notice[0] == self._clock.passes and self._clock.position > notice[1]:
                return True
        return False


def purpose_of(tickets: list[Ticket]) -> str:
    """What the ranks that are still training have come for."""
    return next((ticket.purpose for ticket in tickets if ticket.purpose != IDLE), IDLE)


def _require_one_purpose(tickets: dict[int, Ticket]) -> None:
    tickets = dict(sorted(tickets.items()))
    purpose = purpose_of(list(tickets.values()))
    for rank, ticket in tickets.items():
        if ticket.purpose == purpose or (ticket.purpose == IDLE and purpose in _OPEN_TO_IDLE):
            continue
        other = next(index for index, candidate in tickets.items() if candidate.purpose == purpose)
        if ASKED_SAVE in (purpose, ticket.purpose):
            state, fix = f"is {ticket.purpose}", "Call run.save() on every rank."
        elif ticket.broke or ticket.purpose == CLOSING or purpose == CLOSING:
            state = "left its loop early" if ticket.broke else f"is {ticket.purpose}"
            fix = "Call run.stop() to end training from one rank."
        elif {purpose, ticket.purpose} == {PERIODIC_SYNC, GRADIENTS}:
            state, fix = f"is {ticket.purpose}", "A rank may have skipped a step, which all must do or none."
        elif ticket.purpose == IDLE:
            state, fix = "has run out of batches", "Make that call between passes, or even out the streams."
        else:
            state = f"is {ticket.purpose}"
            fix = "Make the same calls on every rank; inside a pass, guard them with run.due."
        raise PacelineError(
            f"The ranks are out of step: rank {rank} {state} after {ticket.steps} steps, "
            f"but rank {other} is {purpose} after {tickets[other].steps}. {fix}"
        )
