"""Decides when a checkpoint is due: by steps, by time, on request, or when preempted."""

import math
import time

from paceline.checkpoint.store import CheckpointConfig
from paceline.distributed.agreement import StepVote
from paceline.distributed.heartbeat import Heartbeat
from paceline.distributed.signals import Signals
from paceline.sync.clock import Clock
from paceline.sync.coordinator import Coordinator

# An evaluation that ends this soon after a signal is left to finish, so that a resumed run repeats nothing.
_EVALUATION_GRACE_S = 3.0


class CheckpointTrigger:
    """Says when to save. Where ranks cannot each work that out, as for time or a signal, they vote on a step.

    A preempted rank that lags need not reach that step, though, once another waits for it at a check-in: no
    collective lies between them.
    """

    def __init__(
        self,
        config: CheckpointConfig,
        heartbeat: Heartbeat,
        clock: Clock,
        coordinator: Coordinator,
        signals: Signals,
    ) -> None:
        self._config, self._clock, self._coordinator, self._signals = config, clock, coordinator, signals
        self._vote = StepVote(heartbeat, "save")
        self._preempted_s: float | None = None
        self.start_from(0)
        heartbeat.subscribe(self)

    def start_from(self, global_step: int) -> None:
        """Count from the latest checkpoint. All ranks call it together."""
        every, every_s = self._config.every, self._config.every_s
        self._vote.begin_round()
        self.is_requested = self._is_wanted = False
        self._next_step = (global_step // every + 1) * every if every else math.inf
        self._next_s = time.monotonic() + every_s if every_s else math.inf

    @property
    def signal(self) -> str | None:
        return self._signals.name

    def request(self) -> None:
        """Ask for a checkpoint at the end of this step."""
        self.is_requested = True
        self._call_vote(ahead=1)

    def want(self) -> None:
        """Ask for a checkpoint at the next place where the ranks check in anyway."""
        self._is_wanted = True

    def is_due(self) -> bool:
        """Say whether to ask the ranks to save now, between two steps."""
        global_step = self._clock.global_step
        if global_step >= self._next_step:
            return True
        if not self._vote.has_voted:
            if not self.signal and time.monotonic() < self._next_s:
                return False
            self._call_vote(ahead=0)
        if global_step >= self._vote.result(is_urgent=bool(self.signal)):
            return True
        # Among steady ranks, another may have begun the next exchange already. They cannot lag far.
        may_lag = self._coordinator.steady.expected is None and not self._clock.in_lone_steps
        return may_lag and self._coordinator.is_awaited()

    def is_wanted(self) -> bool:
        """Say whether to save at a place where the ranks check in anyway."""
        is_time = self._clock.global_step >= self._next_step or time.monotonic() >= self._next_s
        return is_time or self._is_wanted or self._vote.has_voted or bool(self.signal)

    def cuts_evaluation_short(self) -> bool:
        if self._preempted_s is None and self.signal:
            self._preempted_s = time.monotonic()
        return self._preempted_s is not None and time.monotonic() - self._preempted_s > _EVALUATION_GRACE_S

    def on_beat(self) -> None:
        if self.signal or self._vote.is_called:
            self._vote.vote(lambda: self._clock.global_step + 1)

    def _call_vote(self, ahead: int) -> None:
        self._vote.vote(lambda: self._clock.global_step + ahead)
        self._vote.call()
        self._signals.announce()
