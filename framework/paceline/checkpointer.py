"""Taking a run's checkpoints, and resuming from one."""

import logging
import sys
import time
from collections.abc import Callable
from dataclasses import replace

from paceline.checkpoint.objects import access_to
from paceline.checkpoint.opening import Folder
from paceline.checkpoint.shelf import Manifest, Shelf
from paceline.checkpoint.tree import Packer
from paceline.config import Config
from paceline.errors import ConfigError, PacelineError
from paceline.records.folder import metrics_bytes_in
from paceline.run_state import Resumption, RunState
from paceline.sync.pausing import Pausing
from paceline.train.pauses import Position

log = logging.getLogger(__name__)


class Checkpointer:
    """`manifest` has what stays the same in all of the run's checkpoints. `preempt(signal)` raises."""

    def __init__(
        self,
        config: Config,
        folder: Folder,
        run: RunState,
        pausing: Pausing,
        manifest: Manifest,
        preempt: Callable[[str], None],
    ) -> None:
        self.stop_was_called = False
        self._config, self._folder, self._run, self._world = config, folder, run, run.world
        self._pausing, self._manifest, self._preempt = pausing, manifest, preempt
        self._shelf = Shelf(run.world, folder.path, config.checkpoint.keep)
        self._named: set[str] = set()
        run.loop.pauses.write = self._write
        self._check_objects()

    def resume(self) -> None:
        """The generators wait for the saved place, so that the script's set-up draws what it drew before."""
        if (checkpoint := self._folder.checkpoint) is None:
            return
        run, world, manifest = self._run, self._world, checkpoint.manifest
        resumption = Resumption(run, checkpoint, self._config.sync.asynchronous)
        resumption.restore()

        def arrive() -> None:
            resumption.restore()
            resumption.restore_generators(self._config.seed)
            run.metrics.is_muted = False
            self._pausing.start_from(manifest.step)
            run.best.stop_if_out_of_patience()
            # A run that has come to its end with that call, and is started again, is meant to go on.
            if resumption.stop_was_called and not self._folder.had_stopped:
                self.stop()

        run.loop.pauses.bookmark.arrive = arrive
        resumption.aim()
        ranks = f", saved at world size {manifest.world_size}" * (manifest.world_size != world.size)
        line = f"Resuming from {checkpoint.path}{ranks}."
        log.info("%s", line)
        if world.rank == 0:
            print(line, file=sys.stderr, flush=True)
            if (pace := run.stepper.settings.timetable.pace) != 1:
                log.warning(
                    "Schedules keep the first run's run.steps_per_epoch, so run.step moves them %.3g steps "
                    "at a time. Do the same for a scheduler that you step yourself.",
                    pace,
                )
            attached = {name for name, value in run.objects.items() if access_to(value)}
            for name in sorted(attached ^ resumption.object_names):
                state = "attached, but not in the checkpoint" if name in attached else "not attached any more"
                log.warning("%s is %s, so it is not restored.", name, state)

    def stop(self) -> None:
        if not self._run.loop.pauses.is_replaying:
            self.stop_was_called = True
            self._run.controller.stopping.request()

    def request(self, ends_epoch: bool) -> None:
        if self._folder.refusal:
            raise ConfigError(self._folder.refusal)
        self._run.loop.pauses.request(ends_epoch)

    def close(self) -> None:
        self._shelf.close()

    def _write(self, position: Position | None) -> None:
        world, started_s, packer = self._world, time.perf_counter(), Packer()
        state = None
        if position is not None and not self._folder.refusal:
            state = packer.pack(self._run.collect(position, self.stop_was_called))
        # Once all have come, every rank's metrics are in the file.
        steps, signals = zip(
            *world.gather((self._run.controller.clock.position, self._pausing.signal)), strict=True
        )
        if state is not None:
            self._warn_of_left_out(packer)
            lengths = metrics_bytes_in(self._folder.path) if world.rank == 0 else {}
            manifest = replace(self._manifest, step=max(steps), metrics_bytes=lengths, files={})
            if path := self._shelf.add(packer, state, manifest, has_best=self._run.best.score is not None):
                log.info("Saved %s in %.3f s.", path.name, time.perf_counter() - started_s)
        if (name := next(filter(None, signals), None)) and not self._run.loop.pauses.is_lingering:
            self._preempt(name)
        self._pausing.start_from(max(steps))

    def _check_objects(self) -> None:
        for name, value in self._run.objects.items():
            if value is not None and access_to(value) is None:
                problem = (
                    f"{name}, a {type(value).__name__}, cannot be restored from a checkpoint. Give it "
                    "state_dict and load_state_dict, or keep plain values in a dict, and attach that."
                )
                if self._config.checkpoint.is_on:
                    raise PacelineError(problem)
                if self._world.rank == 0:
                    log.warning("%s", problem)

    def _warn_of_left_out(self, packer: Packer) -> None:
        for path, value in packer.left_out.items():
            if path not in self._named and not callable(value):
                self._named.add(path)
                log.warning(
                    "Checkpoints leave out %s, a %s, since nothing is pickled. Keep state in tensors, "
                    "numbers, strings and containers of those.",
                    path.removeprefix("objects/"),
                    type(value).__name__,
                )
