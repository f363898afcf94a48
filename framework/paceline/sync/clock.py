"""Counts steps, epochs and sync periods, so that all ranks agree on when things are due."""

import contextlib
import logging
import math
import statistics
import sys
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from paceline.distributed.group import Group
from paceline.distributed.timing import Stamp, seconds_between, stamp
from paceline.state import State
from paceline.sync.rules import SyncRule, fragments_of

log = logging.getLogger(__name__)

_MOST_PERIODS = 8
_CLOSED = 2**40
_PROBING_STEPS = 4
# The first steps and the first sync set up buffers, so they are left out.
_EARLY_PERIODS, _TIMED_PERIODS = 2, 3


class Clock:
    """Counts this rank's `steps`, and `global_step`: the steps of the rank that has done the most.

    The two are equal until some rank's stream ends early. That rank's `global_step` then skips ahead at the
    end of the epoch. While ranks draw batches from a queue, it counts the queue's rounds instead.
    """

    def __init__(self, max_steps: int | None) -> None:
        self.steps = self.global_step = self.epochs = 0
        # The steps that `run.step` has taken outside `run.batches`, since the last loop began or ended.
        self.lone_steps = 0
        self.in_step = self.in_epoch = self.in_lone_steps = self.was_asked_due = False
        self.queue: BatchQueue | None = None
        # How far this step moves `global_step`, as this rank sees it. Schedulers step as often.
        self.scheduler_steps = 1
        self._max_steps = max_steps or sys.maxsize
        self._epoch_start = self._scheduled_step = 0
        # The global steps that every rank is sure to see, as of the last step and of this one.
        self._seen = (0, 0)
        self._periods: set[int] = set()

    @property
    def is_at_max_steps(self) -> bool:
        return self.global_step >= self._max_steps

    def begin_epoch(self, has_batches: bool = True) -> None:
        """Begin a `run.batches`, or a series of lone steps, which is no epoch for the data's order."""
        self.epochs += has_batches
        self.in_lone_steps = not has_batches
        self.in_epoch, self._epoch_start = True, self.global_step

    def begin_step(self, closes_queue: bool) -> None:
        self.in_step = True
        sure = self.global_step
        if self.queue:
            present, sure_round = self.queue.begin_step(closes_queue)
            self.global_step = self._epoch_start + present
            sure = self._epoch_start + sure_round if sure_round >= 0 else self._seen[1]
        self._seen = (self._seen[1], sure)
        reached = min(self.global_step + 1, self._max_steps)
        self.scheduler_steps, self._scheduled_step = (
            reached - self._scheduled_step if self.queue else 1,
            reached,
        )

    def hold_schedulers(self) -> None:
        """Let no scheduler move in this step. A schedule may have no step left for one that is replayed."""
        self.scheduler_steps = 0

    def end_step(self, finished: bool) -> None:
        self.in_step, self.scheduler_steps = False, 1
        self.steps += finished
        self.global_step += finished

    def end_epoch(self, global_step: int) -> None:
        """Catch up with the rank that has come furthest."""
        self.in_epoch, self.global_step, self.queue = False, global_step, None
        self.lone_steps, self.in_lone_steps = 0, False

    def count_lone_step(self) -> None:
        self.lone_steps += 1

    def rewind_lone_steps(self) -> None:
        """Go back to before the latest lone steps, which a resumed script takes again."""
        self.steps -= self.lone_steps
        self.global_step -= self.lone_steps
        self.lone_steps = 0

    def due(self, n: int) -> bool:
        """Answer `run.due(n)`, alike on all ranks."""
        self.was_asked_due = True
        if len(self._periods) < _MOST_PERIODS:
            self._periods.add(n)
        if self.queue:
            return self._seen[1] // n > self._seen[0] // n
        if self.in_epoch:
            return self.global_step > 0 and self.global_step % n == 0
        return self.global_step // n > self._epoch_start // n

    def may_be_due(self) -> bool:
        """Say whether `due` may be true in the next step, going by the n that it has been asked about."""
        return self.global_step == self._epoch_start or any(self.global_step % n == 0 for n in self._periods)

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "position": self.global_step,
            "passes": self.epochs,
            "pass_start": self._epoch_start,
            "strides": self._scheduled_step,
            "seen": self._seen,
            "periods": sorted(self._periods),
            "lone_steps": self.lone_steps,
        }

    def load_state_dict(self, state: State) -> None:
        self.steps, self.global_step, self.epochs = state["steps"], state["position"], state["passes"]
        self._epoch_start, self._scheduled_step, self._seen = (
            state["pass_start"],
            state["strides"],
            state["seen"],
        )
        self.scheduler_steps, self._periods = 1, set(state["periods"])
        self.lone_steps = state.get("lone_steps", 0)
        if self.queue:
            # The queue holds only the batches that were left, and counts its rounds from here.
            self._epoch_start, self._seen = self.global_step, (self.global_step - 1, self.global_step - 1)


class BatchQueue:
    """Hands out an epoch's batches to the ranks of an asynchronous rule, through two counters in the store.

    A round is the number of steps begun on all ranks, divided by the number of ranks. `run.due` guards
    collective calls, so it must fire on every rank or on none. Near the end of an epoch some ranks get no
    more batches, so the round that it sees stops at the last one that all ranks reach.
    """

    def __init__(self, store: dist.Store, rank: int, ranks: int, batches: int, prefetched: int) -> None:
        self.closed = False
        self._store, self._rank, self._ranks, self._batches = store, rank, ranks, batches
        self._last_sure_round = max(batches // ranks - 1 - prefetched, 0) if batches >= ranks else -1

    def __iter__(self) -> Iterator[int]:
        """Yield this rank's batch numbers. Its first is set aside for it, so that all ranks see round 0."""
        index = self._rank
        while index < self._batches:
            yield index
            index = self._ranks + self._store.add("drawn", 1) - 1

    def begin_step(self, close: bool) -> tuple[int, int]:
        """Count a step, and return the present round and the latest that every rank is sure to see, or -1.

        Once any rank has passed `close`, each rank's next step is its last.
        """
        closings, started = divmod(self._store.add("started", 1 + close * _CLOSED) - 1, _CLOSED)
        present = started // self._ranks
        if closings > close:
            self._last_sure_round = min(self._last_sure_round, int(self._store.get("closed in")))
        elif close:
            self._store.set("closed in", str(present))
        self.closed = closings > 0
        return present, min(present, self._last_sure_round)


def smallest_period(rule: SyncRule, sync_s: float, step_s: float) -> int:
    """Return the fewest steps beside which a sync takes at most `max_share`, and all fragments fit."""
    steps = math.ceil(sync_s * (1 - rule.max_share) / (rule.max_share * step_s))
    return max(steps, 1, fragments_of(rule) * rule.overlap_steps)


class Period:
    """Holds the number of steps between syncs, and under `sync.every=auto` chooses it.

    Periods count from the end of the warm-up, and then from the sync at which the number was chosen.
    """

    _has_trained: bool

    def __init__(self, rule: SyncRule, group: Group) -> None:
        self._rule, self._group, self._origin = rule, group, rule.warmup_steps
        self.is_probing = not isinstance(rule.every, int)
        probing_steps = max(_PROBING_STEPS, smallest_period(rule, sync_s=0.0, step_s=1.0))
        self.steps = rule.every if isinstance(rule.every, int) else probing_steps
        self._forget()

    def phase(self, global_step: int) -> int:
        """Return how many steps of its period have passed, which is 0 when a sync is due."""
        return (global_step - self._origin) % self.steps

    @contextlib.contextmanager
    def timing(self, global_step: int, trained: bool) -> Iterator[None]:
        """Time whatever syncing follows a step, while the period is still being chosen."""
        self._has_trained |= trained
        started = stamp(self._group.device)
        yield
        if self.is_probing and global_step > self._origin:
            self._spans[global_step] = (started, stamp(self._group.device))

    def end(self, global_step: int) -> None:
        """End a period. All ranks call it together. Steps that did not train are not timed."""
        if not self.is_probing or global_step <= self._origin:
            return
        if any(self._group.all_gather(self._has_trained)):
            self._timed.append(range(global_step - self.steps, global_step))
        else:
            for at in range(global_step - self.steps, global_step):
                self._spans.pop(at, None)
        self._has_trained = False
        if len(self._timed) == _EARLY_PERIODS + _TIMED_PERIODS:
            self._choose(global_step)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "origin": self._origin, "is_probing": self.is_probing}

    def load_state_dict(self, state: State) -> None:
        self.steps, self._origin, self.is_probing = state["steps"], state["origin"], state["is_probing"]
        self._forget()

    def _forget(self) -> None:
        self._has_trained = False
        self._timed: list[range] = []
        self._spans: dict[int, tuple[Stamp, Stamp]] = {}

    def _choose(self, global_step: int) -> None:
        windows = self._timed[_EARLY_PERIODS:]
        spans = {at: span for at, span in self._spans.items() if any(at in window for window in windows)}
        costs = {at: seconds_between(*span) for at, span in spans.items()}
        steps = [seconds_between(spans[at - 1][1], span[0]) for at, span in spans.items() if at - 1 in spans]
        all_costs, all_steps = zip(
            *self._group.all_gather((costs, statistics.median(steps or [0.0]))), strict=True
        )
        # The last rank to come has not waited for another, and the slowest sets the pace.
        sync_s = statistics.median(
            sum(min((each[at] for each in all_costs if at in each), default=0.0) for at in window)
            for window in windows
        )
        if step_s := max(all_steps):
            self.steps = smallest_period(self._rule, sync_s, step_s)
        self._origin, self.is_probing = global_step, False
        self._forget()
        log.info(
            "sync.every=auto chose %d: a sync holds training up for %.3g s, and a step takes %.3g s.",
            self.steps,
            sync_s,
            step_s,
        )
