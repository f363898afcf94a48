"""What a signal does to a run at once. Where there is work to lose, `Pausing` finds the place to save it."""

import contextlib
import os

from paceline.distributed.signals import Signals
from paceline.distributed.world import World
from paceline.errors import Preempted
from paceline.train.loop import Loop


class Preemption:
    def __init__(self, world: World) -> None:
        self.loop: Loop | None = None
        # From when the run has begun to write its results.
        self.is_ending = False
        self.signals = Signals(self._on_signal)
        self._world, self._has_told = world, False

    def _on_signal(self, name: str, is_last_call: bool) -> None:
        loop = self.loop
        if self.is_ending:
            return
        self._world.check()  # torchrun is ending the job, because a rank has failed.
        if loop is None or loop.pauses.is_replaying or not loop.pauses.bookmark.passes:
            raise Preempted(name)
        if is_last_call and (not loop.is_open or (loop.pauses.is_lingering and not loop.is_in_pass)):
            raise Preempted(name)
        if name == "SIGINT" and self._world.rank == 0 and not self._has_told:
            self._has_told = True
            with contextlib.suppress(OSError):
                doing = (
                    b"Saving a checkpoint" if loop.is_open else b"Training is over, and the script goes on"
                )
                os.write(2, b"\n%b. Press Ctrl-C again to end at once.\n" % doing)
