"""Compares the ranks' step times now and then, and changes their shares, for `sync.balance=auto`."""

import logging
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from paceline.data.shares import Shares
from paceline.distributed.group import Group
from paceline.state import State
from paceline.sync.clock import Clock
from paceline.sync.coordinator import Coordinator, Op
from paceline.train.balance.compute_timer import ComputeTimer
from paceline.train.balance.solver import Proposal, StepTime, has_enough, overhead_between, propose

log = logging.getLogger(__name__)

# The steps between two comparisons while the shares are on the move, and once they have settled.
_SOON_STEPS, _SETTLED_STEPS = 4, 10
_MOST_REFINEMENTS = 2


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
