"""The steps between syncs: given, or chosen once from the time that the first syncs take."""

import contextlib
import logging
import math
import statistics
from collections.abc import Iterator
from typing import Any

from paceline.distributed.group import Group
from paceline.distributed.timing import Stamp, seconds_between, stamp
from paceline.state import State
from paceline.sync.rules import SyncRule, fragments_of

log = logging.getLogger(__name__)

_PROBING_STEPS = 4
# The first steps and the first sync set up buffers, so they are left out.
_EARLY_PERIODS, _TIMED_PERIODS = 2, 3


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
