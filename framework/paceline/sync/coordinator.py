"""Check-ins: before ranks do anything together, they all-gather on the host which call each has come for.

So a mismatch ends in an error that names the ranks, and never in a collective that hangs. Only a steady
exchange of gradients has no check-in. So a rank that waits in a check-in polls for such exchanges.

With islands, a rank first checks in with its own. The check-in ends there if it is for the island's own step.
"""

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol

import torch

from paceline._torch import collectives_begun, registered_backends
from paceline.distributed.collective_watch import CollectiveWatch
from paceline.distributed.group import Group
from paceline.distributed.host_group import WhileWaiting
from paceline.errors import PacelineError
from paceline.sync.clock import Clock
from paceline.sync.steady import ExchangeCounts, ExchangeSignature, SteadyState, require_same_signature


class Op:
    """What a rank checks in for. Each text completes the sentence "rank 1 is ..."."""

    ATTACH = "in run.attach"
    RESUME = "at the place of its checkpoint"
    NEXT_EPOCH = "starting an epoch"
    BEGIN_EPOCH = "starting run.batches"
    IDLE = "at the end of its batches"
    PERIODIC_SYNC = "syncing"
    ASKED_SYNC = "in run.sync"
    GRADIENTS = "syncing gradients"
    CLOSURE = "sharing the loss of an optimizer's closure"
    GRADIENT_NORM = "clipping sharded gradients"
    SHARDED_STEP = "stepping a sharded optimizer"
    NEXT_BATCH = "taking a batch for a model under FSDP"
    FSDP_BACKWARD = "beginning a backward pass under FSDP"
    FSDP_GRADIENTS = "comparing the gradients that FSDP has reduced"
    MERGE = "merging a fragment"
    BALANCE = "comparing the ranks' speeds"
    ISLAND_MESH = "in run.island_mesh"
    EVALUATE = "in run.evaluate"
    ALL_REDUCE = "in run.all_reduce"
    GATHER = "in run.gather"
    MAIN_FIRST = "in run.main_first"
    SAVE = "pausing for a checkpoint"
    ASKED_SAVE = "in run.save"
    TRAINERS_SAVE = "saving the trainer's checkpoint"
    FINISH = "leaving the training loop"
    END_RUN = "ending the run"
    # No rank checks in for this.
    OWN_COLLECTIVE = "in a torch.distributed collective of the script's or the model's"


# What ranks do together in a step, apart from a sync.
IN_STEP = (Op.GRADIENTS, Op.CLOSURE, Op.GRADIENT_NORM, Op.SHARDED_STEP, Op.NEXT_BATCH, Op.MERGE, Op.BALANCE)
# A rank whose batches have run out takes part in these without the user's code.
_OPEN_TO_IDLE = (Op.PERIODIC_SYNC, Op.ASKED_SYNC, *IN_STEP)
# A rank that waits in these can be saved as it is.
_OPEN_TO_SAVING = (Op.SAVE, Op.IDLE, Op.PERIODIC_SYNC)
_BETWEEN_EPOCHS = (Op.NEXT_EPOCH, Op.BEGIN_EPOCH, Op.IDLE, Op.FINISH)
# The calls that a script may make on some ranks only, by mistake.
_CALLS = (
    Op.EVALUATE,
    Op.ALL_REDUCE,
    Op.GATHER,
    Op.MAIN_FIRST,
    Op.ASKED_SYNC,
    Op.ATTACH,
    Op.ISLAND_MESH,
    Op.OWN_COLLECTIVE,
)
SAME_PASSES = "Under FSDP, ranks that share their gradients must make the same passes."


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
    in_step: bool
    in_lone_steps: bool
    # How many collectives it has begun in the group's NCCL communicator, which the script shares.
    nccl_calls: int
    is_for_island: bool


class CheckIn(NamedTuple):
    """Every rank's status, and what they are to do together."""

    op: str
    statuses: list[RankStatus]
    # If each status stands for an island, those of all ranks.
    members: list[RankStatus] | None = None

    @property
    def of_world(self) -> "CheckIn":
        return CheckIn(self.op, self.members) if self.members else self

    @property
    def is_for_island(self) -> bool:
        return any(status.is_for_island for status in self.statuses)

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

    def __init__(self, world: Group, island: Group, clock: Clock, is_balanced: bool) -> None:
        self._world, self._clock, self._heartbeat = world, clock, world.worker.heartbeat
        # The ranks that check in first, and that can have steady steps.
        self._nearest = island if island.size > 1 else world
        self.steady = SteadyState(self._nearest)
        self.steady.start()
        # Whether a preempted run may be saved with its ranks at different steps. An island's would hear of
        # that at different steps themselves, and a balanced step is finished only once every rank has taken
        # its share.
        self._saves_at_unequal_steps = self._nearest is world and not is_balanced
        self.wants_stop = self.stop_is_agreed = False
        # Why this rank can work with no other again, though the script may have caught the cause.
        self._refusal: str | None = None
        # The epoch and the global step at which a rank last left `run.batches` early.
        self._break: tuple[int, int] | None = None
        self._watches = {group: CollectiveWatch(group) for group in dict.fromkeys((self._nearest, world))}
        has_nccl = world.size > 1 and world.worker.backend == "nccl"
        self._nccl = {
            group: registered_backends().get((group.nccl.group_name, "nccl"))
            for group in (world, self._nearest)
            if has_nccl
        }
        self._heartbeat.subscribe(self)

    def all_gather(self, op: str, value: Any = None) -> list[Any]:
        """Check in for `op`, and return every rank's value."""
        return self.check_in(op, value).values

    def check_in(
        self,
        op: str,
        value: Any = None,
        left_early: bool = False,
        joiner: Joiner | None = None,
        is_for_island: bool = False,
    ) -> CheckIn:
        """Wait for all ranks, or the island's, and raise unless they have come for one op or are idle.

        If one has come to save and all can be saved as they are, the result's op is `Op.SAVE`. The caller
        then saves, and checks in again. That can happen only for `Op.IDLE` and `Op.PERIODIC_SYNC`.
        """
        if op == Op.ATTACH:
            self._world.worker.warn_of_unjoined_group()
        gather = partial(self._gather, op, value, left_early, joiner, is_for_island)
        by_rank = gather()
        while any(status.op == Op.SAVE for status in by_rank.values()):
            if all(map(_can_be_saved, by_rank.values())):
                return CheckIn(Op.SAVE, [*by_rank.values()])
            by_rank = gather()
        op = _require_one_op(by_rank)
        nearest = (by_rank[rank] for rank in self._nearest.global_ranks)
        # Only check-ins that every run has may change how the next steps go, and so not saves or evaluations.
        if op == Op.PERIODIC_SYNC and (
            self.steady.joined or any(ExchangeCounts(*each.counts).is_irregular for each in nearest)
        ):
            self.steady.forget()
        for status in by_rank.values():
            if status.left_early:
                self._break = (self._clock.epochs, status.global_step)
            if status.wants_stop and op in _BETWEEN_EPOCHS:
                self.stop_is_agreed = True
        return CheckIn(op, [*by_rank.values()])

    def check_in_alone(self, op: str, value: Any) -> CheckIn:
        """Return the check-in of an island that has only this rank."""
        return CheckIn(op, [self._status(op, value)])

    def agree_to_save(self) -> bool:
        """Ask all ranks to save now. They decline if one waits for something that needs this one to go on."""
        return all(map(_can_be_saved, self._gather(Op.SAVE, None, False, None, False).values()))

    def check(self) -> None:
        """Raise if this rank cannot work with the others any more."""
        self._world.worker.check()
        if self._refusal:
            raise PacelineError(self._refusal)

    def refuse_from_now_on(self, reason: str) -> None:
        """Make every later check-in raise, since this rank has left a collective half done."""
        self._refusal = reason

    @contextlib.contextmanager
    def refusing(self, reason: str) -> Iterator[None]:
        """Make a check-in inside the block raise, since the other ranks are not in it."""
        before, self._refusal = self._refusal, reason
        try:
            yield
        finally:
            self._refusal = before

    def is_awaited(self) -> bool:
        """Say whether a preempted rank, which could be saved as it is, waits for this one to check in."""
        return self._heartbeat.flags.get("waiting") == self._world.gathers + 1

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

    def on_beat(self) -> None:
        """End the run if this rank is blocked in a collective that a rank in a check-in has not begun."""
        if "failure" in self._heartbeat.flags:
            self._watches[self._world].release()
        elif absent := next(filter(None, map(CollectiveWatch.find_absent, self._watches.values())), None):
            own = (self._world.rank, self._status(Op.OWN_COLLECTIVE))
            self._heartbeat.post_common_failure(_out_of_step((absent[0], RankStatus(*absent[1])), own))

    def _status(
        self, op: str, value: Any = None, left_early: bool = False, is_for_island: bool = False
    ) -> RankStatus:
        clock = self._clock
        return RankStatus(
            op,
            clock.global_step,
            clock.steps,
            left_early,
            self.wants_stop,
            value,
            tuple(self.steady.counts()),
            clock.in_step,
            clock.in_lone_steps,
            self._nccl_calls(self._nearest),
            is_for_island,
        )

    def _nccl_calls(self, group: Group) -> int:
        return collectives_begun(backend) if (backend := self._nccl.get(group)) else 0

    def _gather(
        self, op: str, value: Any, left_early: bool, joiner: Joiner | None, is_for_island: bool
    ) -> dict[int, RankStatus]:
        """Return the statuses by rank: the island's if one of those is for the island, and otherwise all."""
        self.check()
        own = self._status(op, value, left_early, is_for_island)
        by_rank = self._gather_in(self._nearest, own, partial(self._while_waiting, own, joiner))
        # The hosts of ranks on GPUs come here without having waited for their exchanges.
        all_counts = {rank: ExchangeCounts(*status.counts) for rank, status in by_rank.items()}
        exchanges, _, leader = max((c.exchanges, not c.has_idled, rank) for rank, c in all_counts.items())
        for rank, status in by_rank.items():
            if all_counts[rank].exchanges < exchanges and status.op != Op.IDLE:
                self._refuse(rank, status, leader)
        self._require_level(by_rank, [rank for rank, c in all_counts.items() if c.exchanges == exchanges])
        while joiner and self.steady.exchanges < exchanges:
            joiner.join_exchange()
        self.steady.compare([*all_counts.values()])
        if self._nearest is not self._world and not any(each.is_for_island for each in by_rank.values()):
            own = own._replace(nccl_calls=self._nccl_calls(self._world))
            announce = partial(self._watches[self._world].announce_wait, own._replace(value=None))
            self._require_level(by_rank := self._gather_in(self._world, own, announce), by_rank)
        return by_rank

    def _gather_in(self, group: Group, own: RankStatus, while_waiting: WhileWaiting) -> dict[int, RankStatus]:
        with group.worker.waits.waiting():
            gathered = group.all_gather(tuple(own), while_waiting)
        return dict(zip(group.global_ranks, map(RankStatus._make, gathered), strict=True))

    def _require_level(self, by_rank: dict[int, RankStatus], ranks: Iterable[int]) -> None:
        """Raise if one of these is idle, though another has queued a collective of the script's on a GPU.

        Paceline's next collective would be paired with that.
        """
        busiest = max(by_rank, key=lambda rank: by_rank[rank].nccl_calls)
        for rank in ranks:
            if (status := by_rank[rank]).op == Op.IDLE and status.nccl_calls < by_rank[busiest].nccl_calls:
                caller = by_rank[busiest]._replace(op=Op.OWN_COLLECTIVE)
                self._refusal = _out_of_step((rank, status), (busiest, caller))
                raise PacelineError(self._refusal)

    def _while_waiting(self, own: RankStatus, joiner: Joiner | None) -> None:
        """Serve the ranks that wait for this one in a steady exchange, and hurry the others if preempted."""
        world = self._world
        exchanges, leader = self.steady.furthest(self._clock.epochs if own.left_early else None)
        if exchanges > self.steady.exchanges and own.op != Op.IDLE:
            self._refuse(world.rank, own, leader)
        while joiner and self.steady.exchanges < exchanges:
            joiner.join_exchange()
        self._watches[self._nearest].announce_wait(own._replace(value=None))
        is_preempted = (
            "preempt" in self._heartbeat.flags and _can_be_saved(own) and self._saves_at_unequal_steps
        )
        # A collective that is still queued on the GPU needs the ranks that lag.
        if is_preempted and (world.device.type != "cuda" or torch.cuda.current_stream().query()):
            self._heartbeat.post("waiting", world.gathers)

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
    # Lone steps are saved at the same step on all ranks.
    return status.op in ((Op.SAVE,) if status.in_lone_steps else _OPEN_TO_SAVING) and not status.left_early


def _require_one_op(statuses: dict[int, RankStatus]) -> str:
    """Return what the ranks that are still training have come for, or raise if they differ."""
    statuses = dict(sorted(statuses.items()))
    op = next((status.op for status in statuses.values() if status.op != Op.IDLE), Op.IDLE)
    for rank, status in statuses.items():
        if status.op == op or (status.op == Op.IDLE and op in _OPEN_TO_IDLE):
            continue
        other = next(index for index, candidate in statuses.items() if candidate.op == op)
        raise PacelineError(_out_of_step((rank, status), (other, statuses[other])))
    return op


def _out_of_step(first: tuple[int, RankStatus], second: tuple[int, RankStatus]) -> str:
    """Describe two ranks that wait for each other in different calls. Only the first can be idle."""
    (rank, status), (other_rank, other) = first, second
    # A rank that has finished the step in which the other made its call did not lack a batch for it.
    has_ended = status.op == Op.IDLE and status.global_step < other.global_step + other.in_step
    state = f"is {_doing(status)}"
    if status.op == Op.IDLE and status.in_lone_steps:
        state = "has made its last step outside run.batches"
    elif status.op == Op.IDLE and status.left_early:
        state = "left its loop early"
    elif status.op == Op.IDLE and other.op in _CALLS:
        state = "has run out of batches" if has_ended else "has gone past that call, to the end of its loop"
    ours = f"rank {rank} {state} after {status.steps} steps"
    theirs = f"rank {other_rank} is {_doing(other)} after {other.steps}"
    if status.op == Op.IDLE and not has_ended:
        ours, theirs = f"{theirs} steps", ours.removesuffix(" steps")
    return f"The ranks are out of step: {ours}, but {theirs}. {_fix_for(status, other, has_ended)}"


def _doing(status: RankStatus) -> str:
    return (
        "beginning a step of its own loop"
        if status.op == Op.BEGIN_EPOCH and status.in_lone_steps
        else status.op
    )


def _fix_for(status: RankStatus, other: RankStatus, has_ended: bool) -> str:
    ops = {status.op, other.op}
    calls = [op for op in _CALLS if op in ops]
    as_many_steps = "Outside run.batches, every rank must call run.step equally often, or run.end_step."
    if Op.ASKED_SAVE in ops:
        return "Call run.save() on every rank."
    if Op.TRAINERS_SAVE in ops:
        return "Save the checkpoint on every rank."
    if ops == {Op.PERIODIC_SYNC, Op.GRADIENTS} or Op.SHARDED_STEP in ops:
        return "A rank may have skipped a step, which all must do or none."
    if ops & {Op.NEXT_BATCH, Op.FSDP_BACKWARD, Op.FSDP_GRADIENTS} and calls in ([], [Op.OWN_COLLECTIVE]):
        return f"{SAME_PASSES} To end training, call run.stop()."
    if has_ended and calls:
        if status.in_lone_steps:
            return as_many_steps
        if status.left_early:
            return "Call run.stop() to end training from one rank."
        if other.op == Op.OWN_COLLECTIVE:
            return "A collective in a step, as in SyncBatchNorm, needs streams that end at the same step."
        return "Make that call between epochs, or even out the streams."
    if len(calls) > 1:
        fixes = ["Make the same calls on every rank in the same order, and none inside run.main_first."]
    elif calls:
        call = "A collective" if calls == [Op.OWN_COLLECTIVE] else calls[0].removeprefix("in ")
        fixes = [f"{call} must be called on every rank; inside an epoch, guard it with run.due."]
    else:
        fixes = ["Run the same loops on every rank."]
    # A rank in one of these may have left the script's loop too soon, and the check-in cannot tell.
    if ops & {Op.FINISH, Op.END_RUN}:
        fixes.append("Call run.stop() to end training from one rank.")
    if (status.in_lone_steps or other.in_lone_steps) and not (calls and status.op == Op.IDLE):
        fixes.append(as_many_steps)
    return " ".join(fixes)
