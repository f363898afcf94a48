"""Check-ins: before ranks do anything together, they all-gather on the host which call each has come for.

So a mismatch ends in an error that names the ranks, and never in a collective that hangs. Only a steady
exchange of gradients has no check-in. So a rank that waits in a check-in polls for such exchanges.
"""

from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol

import torch

from paceline.distributed.group import Group
from paceline.distributed.timing import WaitTimer
from paceline.errors import PacelineError
from paceline.sync.clock import Clock
from paceline.sync.steady import ExchangeCounts, ExchangeSignature, SteadyState, require_same_signature


class Op:
    """What a rank checks in for. Each text completes the sentence "rank 1 is ..."."""

    ATTACH = "in run.attach"
    NEXT_EPOCH = "starting an epoch"
    BEGIN_EPOCH = "starting run.batches"
    IDLE = "at the end of its batches"
    PERIODIC_SYNC = "syncing"
    ASKED_SYNC = "in run.sync"
    GRADIENTS = "syncing gradients"
    CLOSURE = "sharing the loss of an optimizer's closure"
    EVALUATE = "in run.evaluate"
    ALL_REDUCE = "in run.all_reduce"
    GATHER = "in run.gather"
    MAIN_FIRST = "in run.main_first"
    SAVE = "pausing for a checkpoint"
    ASKED_SAVE = "in run.save"
    FINISH = "leaving the training loop"
    END_RUN = "ending the run"


# A rank whose batches have run out takes part in these without the user's code.
_OPEN_TO_IDLE = (Op.PERIODIC_SYNC, Op.ASKED_SYNC, Op.GRADIENTS, Op.CLOSURE)
# A rank that waits in these can be saved as it is.
_OPEN_TO_SAVING = (Op.SAVE, Op.IDLE, Op.PERIODIC_SYNC)
_BETWEEN_EPOCHS = (Op.NEXT_EPOCH, Op.BEGIN_EPOCH, Op.IDLE, Op.FINISH)


class RankStatus(NamedTuple):
    """What one rank says when it checks in."""

    op: str
    global_step: int
    steps: int
    # Whether it has left `run.batches` before its batches ran out.
    left_early: bool
    wants_stop: bool
    value: Any
    # Its `ExchangeCounts`, as a plain tuple, which pickles faster.
    counts: tuple[Any, ...]


class CheckIn(NamedTuple):
    """Every rank's status, and what they are to do together."""

    op: str
    statuses: list[RankStatus]

    @property
    def values(self) -> list[Any]:
        return [status.value for status in self.statuses]

    @property
    def steps(self) -> list[int]:
        return [status.steps for status in self.statuses]

    @property
    def global_step(self) -> int:
        return max(status.global_step for status in self.statuses)


class Joiner(Protocol):
    """Takes part in the others' steady exchanges, for a rank whose batches have run out."""

    def join_exchange(self) -> None: ...


class Coordinator:
    """Makes the check-ins, and keeps what the ranks have learnt of each other at them."""

    def __init__(self, group: Group, clock: Clock) -> None:
        self._group, self._clock, self._heartbeat = group, clock, group.worker.heartbeat
        self.steady = SteadyState(self._heartbeat)
        self.wait_timer = WaitTimer(group.device)
        self.wants_stop = self.stop_is_agreed = False
        # Why this rank can work with no other again, though the script may have caught the cause.
        self.stranded_by: str | None = None
        # The epoch and the global step at which a rank last left `run.batches` early.
        self._break: tuple[int, int] | None = None

    def all_gather(self, op: str, value: Any = None) -> list[Any]:
        """Check in for `op`, and return every rank's value."""
        return self.check_in(op, value).values

    def check_in(
        self, op: str, value: Any = None, left_early: bool = False, joiner: Joiner | None = None
    ) -> CheckIn:
        """Wait for all ranks, and raise unless they have come for the same op or are idle.

        If one has come to save and all can be saved as they are, the result's op is `Op.SAVE`. The caller
        then saves, and checks in again. That can happen only for `Op.IDLE` and `Op.PERIODIC_SYNC`.
        """
        statuses = self._gather(op, value, left_early, joiner)
        while any(status.op == Op.SAVE for status in statuses):
            if all(map(_can_be_saved, statuses)):
                return CheckIn(Op.SAVE, statuses)
            statuses = self._gather(op, value, left_early, joiner)
        op = _require_one_op(dict(enumerate(statuses)))
        # Only check-ins that every run has may change how the next steps go, and so not saves or evaluations.
        if op == Op.PERIODIC_SYNC and (
            self.steady.joined or any(ExchangeCounts(*each.counts).is_irregular for each in statuses)
        ):
            self.steady.forget()
        for status in statuses:
            if status.left_early:
                self._break = (self._clock.epochs, status.global_step)
            if status.wants_stop and op in _BETWEEN_EPOCHS:
                self.stop_is_agreed = True
        return CheckIn(op, statuses)

    def agree_to_save(self) -> bool:
        """Ask all ranks to save now. They decline if one waits for something that needs this one to go on."""
        return all(map(_can_be_saved, self._gather(Op.SAVE, None, False, None)))

    def check(self) -> None:
        """Raise if this rank cannot work with the others any more."""
        self._group.worker.check()
        if self.stranded_by:
            raise PacelineError(self.stranded_by)

    def is_awaited(self) -> bool:
        """Say whether a preempted rank, which could be saved as it is, waits for this one to check in."""
        return self._heartbeat.flags.get("waiting") == self._heartbeat.gathers + 1

    def announce_break(self) -> None:
        self._heartbeat.post("break", (self._clock.epochs, self._clock.global_step))

    def has_seen_break(self) -> bool:
        return self._break is not None and self._break[0] == self._clock.epochs and not self.stop_is_agreed

    def is_past_a_break(self) -> bool:
        """Say whether another rank left this epoch at an earlier step than this one is to begin."""
        for left in (self._break, self._heartbeat.flags.get("break")):
            if left and left[0] == self._clock.epochs and self._clock.global_step > left[1]:
                return True
        return False

    def _gather(self, op: str, value: Any, left_early: bool, joiner: Joiner | None) -> list[RankStatus]:
        self.check()
        clock, counts = self._clock, tuple(self.steady.counts())
        own = RankStatus(op, clock.global_step, clock.steps, left_early, self.wants_stop, value, counts)
        with self.wait_timer.waiting():
            gathered = self._group.all_gather(tuple(own), partial(self._while_waiting, own, joiner))
        statuses = list(map(RankStatus._make, gathered))
        # The hosts of ranks on GPUs come here without having waited for their exchanges.
        all_counts = [ExchangeCounts(*status.counts) for status in statuses]
        exchanges, _, leader = max((c.exchanges, not c.has_idled, rank) for rank, c in enumerate(all_counts))
        for rank, (status, each) in enumerate(zip(statuses, all_counts, strict=True)):
            if each.exchanges < exchanges and status.op != Op.IDLE:
                self._refuse(rank, status, leader)
        while joiner and self.steady.exchanges < exchanges:
            joiner.join_exchange()
        self.steady.compare(all_counts)
        return statuses

    def _while_waiting(self, own: RankStatus, joiner: Joiner | None) -> None:
        """Serve the ranks that wait for this one in a steady exchange, and hurry the others if preempted."""
        exchanges, leader = self.steady.furthest(self._clock.epochs if own.left_early else None)
        if exchanges > self.steady.exchanges and own.op != Op.IDLE:
            self._refuse(self._group.rank, own, leader)
        while joiner and self.steady.exchanges < exchanges:
            joiner.join_exchange()
        # A collective that is still queued on the GPU needs the ranks that lag.
        is_preempted = "preempt" in self._heartbeat.flags and _can_be_saved(own)
        if is_preempted and (self._group.device.type != "cuda" or torch.cuda.current_stream().query()):
            self._heartbeat.post("waiting", self._heartbeat.gathers)

    def _refuse(self, rank: int, status: RankStatus, leader: int) -> NoReturn:
        """Raise the error for a rank that checked in while `leader` exchanged gradients."""
        _require_one_op({rank: status, leader: status._replace(op=Op.GRADIENTS, left_early=False)})
        if expected := self.steady.expected:
            require_same_signature({rank: ExchangeSignature(*status.value[0]), leader: expected})
        raise PacelineError(
            f"The ranks are out of step: after {status.steps} steps, rank {rank} trains other "
            f"parameters than rank {leader}. Freeze and unfreeze them at the same step on every rank."
        )


def _can_be_saved(status: RankStatus) -> bool:
    return status.op in _OPEN_TO_SAVING and not status.left_early


def _require_one_op(statuses: dict[int, RankStatus]) -> str:
    """Return what the ranks that are still training have come for, or raise if they differ."""
    statuses = dict(sorted(statuses.items()))
    op = next((status.op for status in statuses.values() if status.op != Op.IDLE), Op.IDLE)
    for rank, status in statuses.items():
        if status.op == op or (status.op == Op.IDLE and op in _OPEN_TO_IDLE):
            continue
        other = next(index for index, candidate in statuses.items() if candidate.op == op)
        if Op.ASKED_SAVE in (op, status.op):
            state, fix = f"is {status.op}", "Call run.save() on every rank."
        elif status.left_early or Op.FINISH in (op, status.op):
            state = "left its loop early" if status.left_early else f"is {status.op}"
            fix = "Call run.stop() to end training from one rank."
        elif {op, status.op} == {Op.PERIODIC_SYNC, Op.GRADIENTS}:
            state, fix = f"is {status.op}", "A rank may have skipped a step, which all must do or none."
        elif status.op == Op.IDLE:
            state, fix = "has run out of batches", "Make that call between epochs, or even out the streams."
        else:
            state = f"is {status.op}"
            fix = "Make the same calls on every rank; inside an epoch, guard them with run.due."
        raise PacelineError(
            f"The ranks are out of step: rank {rank} {state} after {status.steps} steps, "
            f"but rank {other} is {op} after {statuses[other].steps}. {fix}"
        )
    return op
