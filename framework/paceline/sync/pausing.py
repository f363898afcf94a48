"""Agreeing on where the ranks pause for a checkpoint: by steps, by time, on request, or when preempted."""

import math
import threading
import time
from collections.abc import Callable

import torch

from paceline.checkpoint.config import CheckpointConfig
from paceline.distributed.world import World
from paceline.sync.clock import Clock
from paceline.sync.meetings import Meetings

# An evaluation that ends this soon after a signal is left to finish, so that a resumed run repeats nothing.
_EVALUATION_GRACE_S = 3.0


class Pausing:
    """On hearing of a request, each rank says how far it may already have gone, and all train that far.

    So no rank pauses short of a user's own collective in which another is waiting. A preempted rank that
    lags need not catch up, though, once another waits for it in a meeting: no collective lies between them.
    """

    def __init__(
        self,
        config: CheckpointConfig,
        world: World,
        clock: Clock,
        meetings: Meetings,
        own_signal: Callable[[], str | None],
    ) -> None:
        self.is_requested = False
        self._config, self._world, self._clock, self._meetings = config, world, clock, meetings
        self._own_signal = own_signal
        self._preempted_s: float | None = None
        self._answering = threading.Lock()
        self._round = 0
        self.start_from(0)
        world.on_each_beat(self._listen)
        world.while_waiting(self._offer_to_pause)

    def start_from(self, position: int) -> None:
        """All ranks call it with the position of the latest checkpoint."""
        every, every_s = self._config.every, self._config.every_s
        with self._answering:
            self._round += 1
            self._has_answered = self.is_requested = self._is_wanted = False
            self._last_position: int | None = None
            self._next_position = (position // every + 1) * every if every else math.inf
            self._next_s = time.monotonic() + every_s if every_s else math.inf

    @property
    def signal(self) -> str | None:
        """The name of the signal that has reached this rank or another."""
        return self._own_signal() or self._world.notices.get("preempt")

    def request(self) -> None:
        """For the end of this iteration."""
        self.is_requested = True
        self._ask(ahead=1)

    def want(self) -> None:
        """For the next place where the ranks meet anyway."""
        self._is_wanted = True

    def is_due(self) -> bool:
        """Whether to pause now, between two iterations."""
        position = self._clock.position
        if position >= self._next_position:
            return True
        if not self._has_answered:
            if not self.signal and time.monotonic() < self._next_s:
                return False
            self._ask(ahead=0)
        if self._last_position is None:
            self._last_position = max(self._world.answers("save", self._round, is_urgent=bool(self.signal)))
        if position >= self._last_position:
            return True
        # Among steady ranks, another may have begun the next exchange already. They cannot lag far.
        return self._world.is_awaited() and self._meetings.steady.expected is None

    def is_wanted(self) -> bool:
        """Whether to pause where the ranks have met anyway."""
        is_time = self._clock.position >= self._next_position or time.monotonic() >= self._next_s
        return is_time or self._is_wanted or self._has_answered or bool(self.signal)

    def cuts_evaluation_short(self) -> bool:
        if self._preempted_s is None and self.signal:
            self._preempted_s = time.monotonic()
        return self._preempted_s is not None and time.monotonic() - self._preempted_s > _EVALUATION_GRACE_S

    def _ask(self, ahead: int) -> None:
        self._answer(ahead)
        self._world.post("save", self._round)
        self._listen()

    def _listen(self) -> None:
        """The watch's thread calls it too, for a rank that is busy."""
        notices = self._world.notices
        if "preempt" not in notices and (name := self._own_signal()):
            self._world.post("preempt", name)
        if self.signal or notices.get("save") == self._round:
            self._answer(ahead=1)

    def _answer(self, ahead: int) -> None:
        with self._answering:
            if not self._has_answered:
                self._has_answered = True  # From here on, this rank starts no iteration without the answers.
                self._world.answer("save", self._clock.position + ahead, self._round)

    def _offer_to_pause(self) -> None:
        # A collective that is still queued on the GPU needs the ranks that lag.
        is_idle = self._world.device.type != "cuda" or torch.cuda.current_stream().query()
        if self.signal and self._meetings.can_pause and is_idle:
            self._world.await_others()
