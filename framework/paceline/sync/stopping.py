"""Ending training early, at one position on all ranks, whichever rank asks."""

import threading

from paceline.distributed.world import World
from paceline.sync.clock import Clock
from paceline.sync.meetings import Meetings


class Stopping:
    """On hearing of a request, each rank says how far it may already have gone, and all train that far.

    The watch's thread answers for a rank that is busy. So no rank stops short of a sync, an evaluation or
    a user's own collective in which another is already waiting.
    """

    def __init__(
        self, world: World, clock: Clock, meetings: Meetings, max_steps: int | None, asynchronous: bool
    ) -> None:
        self._world, self._clock, self._meetings = world, clock, meetings
        self._max_steps, self._asynchronous = max_steps, asynchronous
        self._has_heard = False
        self._answering = threading.Lock()
        self._last_position: int | None = None
        world.on_each_beat(lambda: self._answer(ahead=1) if "stop" in world.notices else None)

    def request(self) -> None:
        self._meetings.wants_stop = True
        if not self._has_heard:
            self._answer(ahead=self._clock.in_iteration)
            self._world.post("stop", True)

    def closes_queue(self) -> bool:
        """Whether the iteration that is about to start is this rank's last."""
        if self._clock.queue and self._max_steps and self._clock.steps + 1 >= self._max_steps:
            self._meetings.wants_stop = True
        return self._meetings.wants_stop

    def is_reached(self) -> bool:
        clock, meetings = self._clock, self._meetings
        if meetings.stop_is_agreed:
            return True
        if clock.queue:
            return clock.queue.closed
        if self._max_steps is not None and clock.position >= self._max_steps:
            meetings.wants_stop = True
            return True
        if self._has_heard and self._last_position is None:
            self._last_position = max(self._world.answers("stop"))
        return self._last_position is not None and clock.position >= self._last_position

    def _answer(self, ahead: int) -> None:
        with self._answering:
            if not self._has_heard:
                self._has_heard = True  # From here on, this rank starts no iteration without the answers.
                may_be_awaited = not self._asynchronous or self._clock.was_asked_due
                self._world.answer("stop", self._clock.position + ahead if may_be_awaited else 0)
