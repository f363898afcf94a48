"""Writes a run's checkpoint on all ranks, and ends the run after it if a signal has come."""

import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from paceline.checkpoint.layout import Contents
from paceline.checkpoint.run_folder import RunFolder
from paceline.checkpoint.saved import Manifest
from paceline.checkpoint.store import CheckpointStore, NotSaved
from paceline.distributed.launch import tell_job_script_of
from paceline.heap import collections_paused
from paceline.records.folder import metrics_bytes_in
from paceline.state import State
from paceline.train.resume.state import RunState
from paceline.train.resume.trigger import CheckpointTrigger

log = logging.getLogger(__name__)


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
