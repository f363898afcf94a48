"""Decides when a checkpoint is due, writes it on all ranks, and then ends the run if a signal has come."""

import logging
import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from paceline.checkpoint.layout import Contents
from paceline.checkpoint.run_folder import RunFolder
from paceline.checkpoint.store import CheckpointConfig, CheckpointStore, Manifest, NotSaved
from paceline.distributed.agreement import StepVote
from paceline.distributed.heartbeat import Heartbeat
from paceline.distributed.launch import tell_job_script_of
from paceline.distributed.signals import Signals
from paceline.heap import collections_paused
from paceline.records.folder import metrics_bytes_in
from paceline.state import State
from paceline.sync.clock import Clock
from paceline.sync.coordinator import Coordinator
from paceline.train.resume.state import RunState

log = logging.getLogger(__name__)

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


class PreemptionHandler(Protocol):
    """Ends a preempted run by raising, once it is saved. All ranks call it together."""

    def preempt(self, signal_name: str) -> None: ...


class Saver:
    """Gives the run's state to the store. A failure is a warning, unless it loses a preempted run's steps.

    `manifest` has what stays the same in all of the run's checkpoints.
    """

    def __init__(
        self,
        folder: RunFolder,
        keep: int,
        manifest: Manifest,
        run: RunState,
        trigger: CheckpointTrigger,
        preemption: PreemptionHandler,
    ) -> None:
        self._folder, self._manifest, self._run, self._world = folder, manifest, run, run.world
        self._trigger, self._preemption = trigger, preemption
        self.store = CheckpointStore(run.world, folder.path, keep, folder.checkpoint)
        self._resumed_step = folder.checkpoint.manifest.step if folder.checkpoint else 0
        # The step of the newest checkpoint that this attempt has written.
        self.saved_step: int | None = None
        # Whether a preempted run has been saved, and goes on only to the end of its epoch.
        self.exits_at_epoch_end = False

    @collections_paused()
    def write(self, position: State | None, stop_was_called: bool, replaces: Path | None) -> Path | None:
        """Write a checkpoint, unless there is no `position`, and then end the run if it is preempted."""
        started_s, contents, path, problem = time.perf_counter(), None, None, self._folder.refusal
        if position is not None and not problem:
            contents = self._run.collect(position, stop_was_called)
        # Once all have come, every rank's metrics are in the file.
        own = (self._run.clock.global_step, self._trigger.signal)
        steps, signals = zip(*self._world.all_gather(own), strict=True)
        try:
            path = self._add(contents, max(steps), replaces) if contents else None
        except NotSaved as error:
            problem = str(error)
        if path:
            log.info("Saved %s in %.3f s.", path.name, time.perf_counter() - started_s)
        self.exits_at_epoch_end &= any(signals)
        name = next(filter(None, signals), None)
        if name and problem and self.saved_step != max(steps):
            raise NotSaved(f"{name} has preempted the run, and its latest steps are lost. {problem}")
        if contents and problem and self._world.rank == 0:
            log.warning("%s", problem)
        if name and not self.exits_at_epoch_end:
            self._preemption.preempt(name)
        self._trigger.start_from(max(steps))
        return path

    def _add(self, contents: Contents, step: int, replaces: Path | None) -> Path:
        lengths = metrics_bytes_in(self._folder.path) if self._world.rank == 0 else {}
        manifest = replace(self._manifest, step=step, metrics_bytes=lengths)
        path = self.store.add(contents, manifest, self._run.early_stopping.score is not None, replaces)
        self.saved_step = step
        if step > self._resumed_step and self._world.rank == 0:
            tell_job_script_of("saved")
        return path
