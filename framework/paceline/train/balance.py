"""Gives unequal ranks unequal batches, for `sync.balance`: it times their steps and solves for the sizes."""

import heapq
import logging
import math
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from paceline.data.sampler import Shares
from paceline.distributed.group import Group
from paceline.distributed.timing import Span, Stamp, WaitTimer, has_passed, seconds_between, stamp
from paceline.errors import ConfigError
from paceline.memory.monitor import MemoryMonitor
from paceline.records.summary import Compute
from paceline.settings import AUTO
from paceline.state import State
from paceline.sync.clock import Clock
from paceline.sync.coordinator import Coordinator, Op
from paceline.sync.rules import SyncRule, is_balanced
from paceline.train.step.stepper import Stepper

log = logging.getLogger(__name__)

# For the report alone, these first steps are timed, and then one in so many.
_FIRST_STEPS, _SPACING = 32, 16
_KEPT_STEPS = 50

# The steps between two comparisons while the shares are on the move, and once they have settled.
_SOON_STEPS, _SETTLED_STEPS = 4, 10
_MOST_REFINEMENTS = 2

# A new cut must shorten the step by this much even at the least favourable times: in the latest steps, in
# the first steps after another change, or in a long window.
_QUICK_GAIN, _REFINING_GAIN, _LASTING_GAIN = 0.08, 0.025, 0.03
_LEAST_STEPS, _QUICK_STEPS, _LASTING_STEPS = 3, 10, 50
# The most that a step's fixed cost is taken to be, in whole steps of all ranks.
_MOST_OVERHEAD = 2.0


def check_balance(rule: SyncRule, ranks: int) -> None:
    if not isinstance(rule.balance, str) and len(rule.balance) != ranks:
        shares = ",".join(f"{each:g}" for each in rule.balance)
        raise ConfigError(
            f"sync.balance=[{shares}] has {len(rule.balance)} shares, but the run has {ranks} "
            f"rank{'s' * (ranks > 1)}. Give one share for each rank, or set sync.balance=auto."
        )


def check_balance_under_fsdp(rule: SyncRule, island_size: int) -> None:
    if rule.balance == AUTO and island_size > 1:
        raise ConfigError(
            "sync.balance=auto cannot work with FSDP, whose ranks wait for each other in every layer, so "
            "that all seem equally slow. Give a share for each rank, as in sync.balance=[2,1]."
        )


def first_shares(rule: SyncRule, ranks: int, batch_size: int, limits: Sequence[int] | None) -> Shares | None:
    """Return the given shares, or under `auto` the most nearly equal ones that are within `limits`."""
    if not is_balanced(rule, ranks):
        return None
    if not isinstance(rule.balance, str):
        return Shares(rule.balance)
    return Shares(level([StepTime(1, 1.0, 0.0)] * ranks, ranks * batch_size, 1, limits or [math.inf] * ranks))


def limit_of(stepper: Stepper, memory: MemoryMonitor, found: int | None, largest: int) -> float:
    """Return the most examples that a rank can take in a step, which has had up to `largest`."""
    if stepper.settings.micro_batch_size and stepper.has_run_a_step:
        return math.inf
    return found or memory.room_for(largest)


class Timing(NamedTuple):
    """A step's examples, and the seconds that loading and computing them took."""

    examples: int
    seconds: float


class ComputeTimer:
    """Keeps the `timings` of the latest steps. On a GPU, each comes once the device has passed that step."""

    def __init__(self, waits: WaitTimer, times_all: bool) -> None:
        self._waits, self._times_all = waits, times_all
        self._timings: deque[Timing] = deque(maxlen=_KEPT_STEPS)
        self._pending: deque[tuple[int, Span, list[Span]]] = deque()
        self._start: Stamp = None
        self._steps = 0

    def begin(self) -> None:
        self._steps += 1
        if self._times_all or self._steps <= _FIRST_STEPS or self._steps % _SPACING == 0:
            self._start, self._waits.pauses = stamp(self._waits.device), []

    def cancel(self) -> None:
        self._waits.pauses = None

    def end(self, examples: int) -> None:
        if (pauses := self._waits.pauses) is not None:
            self._pending.append((examples, (self._start, stamp(self._waits.device)), pauses))
            self.cancel()
            self._read()

    def forget(self) -> None:
        self._timings.clear()
        self._pending.clear()

    def seconds_of(self, examples: int) -> list[float]:
        """Return the times of the latest steps that had so many examples."""
        self._read()
        return [each.seconds for each in self._timings if each.examples == examples]

    def summary(self) -> Compute | None:
        """Return the quartiles of the steps' times, for a step of their mean size."""
        if len(self._timings) < 2:
            return None
        examples = statistics.fmean(each.examples for each in self._timings)
        times = [each.seconds * examples / each.examples for each in self._timings]
        low, median, high = statistics.quantiles(times, method="inclusive")
        return Compute(examples, len(times), low, median, high)

    def _read(self) -> None:
        while self._pending and has_passed(self._pending[0][1][1]):
            examples, step, pauses = self._pending.popleft()
            seconds = seconds_between(*step) - sum(seconds_between(*each) for each in pauses)
            if examples and seconds > 0:
                self._timings.append(Timing(examples, seconds))


class StepTime(NamedTuple):
    """A rank whose step of `size` examples takes `seconds`. Its fixed cost is that of `overhead` examples."""

    size: int
    seconds: float
    overhead: float

    def seconds_for(self, size: int) -> float:
        return self.seconds * (self.overhead + size) / (self.overhead + self.size)


def level(paces: Sequence[StepTime], examples: int, least: int, limits: Sequence[float]) -> list[int]:
    """Return the sizes that end a step soonest. Limits are passed only if the examples leave no choice."""

    def cost(rank: int, size: int) -> tuple[float, float, int]:
        return max(size / limits[rank], 1), paces[rank].seconds_for(size), rank

    sizes = [least] * len(paces)
    queue = [cost(rank, least + 1) for rank in range(len(paces))]
    heapq.heapify(queue)
    for _ in range(examples - sum(sizes)):
        sizes[rank := queue[0][2]] += 1
        heapq.heapreplace(queue, cost(rank, sizes[rank] + 1))
    return sizes


def gain_of(paces: Sequence[StepTime], sizes: Sequence[int]) -> float:
    """Return the share of a step's time that these sizes would save."""
    after = max(pace.seconds_for(size) for pace, size in zip(paces, sizes, strict=True))
    return 1 - after / max(pace.seconds for pace in paces)


def overhead_between(before: StepTime, after: StepTime, examples: int) -> float:
    """Return a rank's fixed cost from its times at two sizes, or the old one if those are too close."""
    (size, seconds, overhead), (new_size, new_seconds, _) = before, after
    if abs(new_size - size) < 0.2 * max(size, new_size):
        return overhead
    slope, most = (new_seconds - seconds) / (new_size - size), _MOST_OVERHEAD * examples
    return min(max(seconds / slope - size, 0.0), most) if slope > 0 else most


class Proposal(NamedTuple):
    """Better sizes by the ranks' median times, and whether their gain stands clear of the noise."""

    paces: list[StepTime]
    sizes: list[int]
    is_sure: bool


def propose(
    times: Sequence[Sequence[float]],
    sizes: Sequence[int],
    overheads: Sequence[float],
    least: int,
    limits: Sequence[float],
    is_refining: bool,
) -> Proposal | None:
    """Return a new cut if the ranks' `times` at these `sizes` suggest one. Equal sizes win a near tie."""
    known, examples, doubtful = min(map(len, times)), sum(sizes), None
    windows = [(_QUICK_STEPS, 0.1, _REFINING_GAIN if is_refining else _QUICK_GAIN)] * has_enough(times)
    windows += [(_LASTING_STEPS, 0.25, _LASTING_GAIN)] * (known >= _LASTING_STEPS)
    for steps, outliers, least_gain in windows:
        latest = [sorted(own[-steps:]) for own in times]
        paces = list(map(StepTime, sizes, map(statistics.median, latest), overheads))
        better, equal = level(paces, examples, least, limits), [examples // len(sizes)] * len(sizes)
        if gain_of(paces, equal) > gain_of(paces, better) - _REFINING_GAIN and equal[0] <= min(limits):
            better = equal
        # A rank that is to get less counts at its quickest, and one that is to get more at its slowest.
        worst = [
            pace._replace(seconds=own[edge if size < pace.size else -1 - edge])
            for pace, own, size in zip(paces, latest, better, strict=True)
            for edge in [int(outliers * len(own))]
        ]
        if gain_of(worst, better) > least_gain:
            return Proposal(paces, better, is_sure=True)
        if steps == _QUICK_STEPS and gain_of(paces, better) > _QUICK_GAIN:
            doubtful = Proposal(paces, better, is_sure=False)
    return doubtful


def has_enough(times: Sequence[Sequence[float]]) -> bool:
    return min(map(len, times)) >= _LEAST_STEPS


class Balancer:
    """Levels the ranks' times. Each rank works out the same shares from what all have measured."""

    def __init__(
        self,
        world: Group,
        clock: Clock,
        coordinator: Coordinator,
        shares: Shares,
        timer: ComputeTimer,
        limit: Callable[[int], float],
    ) -> None:
        """`limit(size)` gives the most examples that fit this rank, which has had that many in a step."""
        self._world, self._clock, self._coordinator = world, clock, coordinator
        self._shares, self._timer, self._limit = shares, timer, limit
        self._overheads = [0.0] * world.size
        self._limits: Sequence[float] = [math.inf] * world.size
        # The ranks' paces before the latest change, until they have been timed after it.
        self._before: list[StepTime] | None = None
        self._due_step, self._refinements, self._largest = 2 * _SOON_STEPS, 0, 0

    def begin_epoch(self) -> None:
        """Agree on the next comparison. A `break` or a resume may have left the ranks at different steps."""
        self._due_step = max(self._world.all_gather(max(self._due_step, self._clock.global_step + 1)))

    def after_step(self, has_trained: bool) -> None:
        self._shares.end_step(has_trained)
        if self._clock.global_step < self._due_step:
            return
        sizes, step = self._shares.sizes(), self._clock.global_step
        own = self._timer.seconds_of(sizes[self._world.rank]), self._shares.first_free_step()
        check_in = self._coordinator.check_in(Op.BALANCE, own)
        is_settled = False
        if all(status.op == Op.BALANCE for status in check_in.statuses):
            times, free = zip(*check_in.values, strict=True)
            is_settled = has_enough(times) and None not in free and self._compare(times, sizes, max(free))
        self._due_step = step + (_SETTLED_STEPS - step % _SETTLED_STEPS if is_settled else _SOON_STEPS)

    def state_dict(self) -> dict[str, Any]:
        return {"shares": self._shares.latest, "overheads": self._overheads}

    def load_state_dict(self, state: State) -> None:
        """Go on with the saved shares, unless the number of ranks has changed."""
        self._due_step, self._before = 0, None
        self._timer.forget()
        if len(state["shares"]) == self._world.size:
            self._shares.latest, self._overheads = list(state["shares"]), list(state["overheads"])

    def _compare(self, times: Sequence[list[float]], sizes: list[int], first_step: int) -> bool:
        """Change the shares from that step of the epoch on, if that is worth it. Say whether they stand."""
        is_refining = self._before is not None and self._refinements < _MOST_REFINEMENTS
        if self._before:
            now = map(StepTime, sizes, map(statistics.median, times), self._overheads)
            self._overheads = [
                overhead_between(*pair, sum(sizes)) for pair in zip(self._before, now, strict=True)
            ]
        self._before, self._largest = None, max(self._largest, sizes[self._world.rank])
        proposal = self._propose(times, sizes, is_refining)
        if proposal and proposal.is_sure:
            self._limits = self._world.all_gather(self._limit(self._largest))
            proposal = self._propose(times, sizes, is_refining)
        if proposal and proposal.is_sure:
            log.info("After step %d, the ranks' batches become %s.", self._clock.global_step, proposal.sizes)
            self._shares.change(first_step, proposal.sizes)
            self._timer.forget()
            self._before, self._refinements = proposal.paces, is_refining * (self._refinements + 1)
        return proposal is None

    def _propose(self, times: Sequence[list[float]], sizes: list[int], is_refining: bool) -> Proposal | None:
        return propose(times, sizes, self._overheads, self._shares.least, self._limits, is_refining)
