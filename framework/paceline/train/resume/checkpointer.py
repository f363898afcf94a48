"""Takes checkpoints at the places in a script's loops where that is possible, and resumes there."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from paceline.checkpoint.run_folder import RunFolder
from paceline.checkpoint.store import CheckpointConfig
from paceline.data.iterators import EpochIterator
from paceline.data.randomness import random_digest
from paceline.data.resuming import RemainingBatches, SourceStates
from paceline.errors import ConfigError, PacelineError
from paceline.state import State
from paceline.sync.coordinator import Op
from paceline.train.resume.cursor import (
    EPOCH,
    EVALUATION,
    LONE_STEP,
    SAVE,
    STEP,
    ResumeCursor,
    RngSnapshots,
    is_in_epoch,
)
from paceline.train.resume.loop_head import LoopHead
from paceline.train.resume.loop_wrappers import LoopWrappers
from paceline.train.resume.replay import Replay
from paceline.train.resume.saver import CheckpointTrigger, Saver
from paceline.train.resume.state import Resume, RunState
from paceline.train.stopping import Stopper


class FolderKeeper(Protocol):
    """Starts writing to a resumed run's folder, once nothing can refuse the resume. All ranks call it."""

    def take_over_folder(self) -> None: ...


@dataclass
class _StopPoint:
    """Where training stopped. What follows, such as the closing sync, is no part of a longer run."""

    place: dict[str, Any]
    batches: EpochIterator | None
    is_saved: bool = False


class Checkpointer:
    """Saves and resumes a run, as the engine's `CheckpointHook`.

    The trigger says when to save, the cursor where the script is, and `RunState` what is saved.
    """

    def __init__(
        self,
        config: CheckpointConfig,
        folder: RunFolder,
        saver: Saver,
        run: RunState,
        trigger: CheckpointTrigger,
        stopper: Stopper,
        keeper: FolderKeeper,
    ) -> None:
        self._folder, self.saver, self._run, self._sources = folder, saver, run, run.sources
        self._trigger, self._stopper, self._keeper = trigger, stopper, keeper
        self._world, self._clock, self._coordinator = run.world, run.clock, run.coordinator
        self._head = LoopHead(run.model, run.objects, run.world, stopper.has_max_steps)
        self._has_replayed_lone_steps = False
        self._after_lone_step: object = None
        self._saves_at_end = config.is_on or folder.checkpoint is not None
        self.cursor = ResumeCursor(self)
        self._rng, self._source_states = RngSnapshots(run.world.device, run.clock), SourceStates()
        self._resume: Resume | None = None
        self.replay = Replay(run, self.cursor, self._source_states, folder.replays_batches)
        self._batches: EpochIterator | None = None
        self._wrappers: LoopWrappers | None = None
        self._stop_point: _StopPoint | None = None
        self._stop_was_called = self._was_left = False
        # Where the latest checkpoint was taken: in the script, and on the clock.
        self._last_place: State | None = None
        self._last_step: int | None = None
        # Whether to save again when run.epochs starts its next epoch, and the checkpoint to replace then.
        self._saves_again = False
        self._provisional: Path | None = None
        run.check_objects(is_required=config.is_on)

    # ---- Resuming

    def resume(self, resume: Resume) -> None:
        """Restore the run for the script's code before its loops, and set out for the saved place."""
        self._resume = resume
        if resume.head:
            self.on_resumed()
        else:
            self.replay.begin(resume)
            self._rng.load_state_dict(resume.position)
            self.cursor.set_target(self.replay.target())
        resume.announce()

    def on_resumed(self) -> None:
        """Restore the run again, now with the random generators, since the script has come to the place."""
        assert self._resume is not None
        self.replay.end()
        self._resume.restore()
        self._keeper.take_over_folder()
        if self._resume.head:
            self._head.load_state_dict(self._resume.head)
            self._head.restore_at_head(self._resume.restore_generators)
            self._last_step = self._clock.global_step
        else:
            self._resume.restore_generators()
        self._run.metrics.unmute()
        self._trigger.start_from(self._resume.checkpoint.manifest.step)
        self._run.early_stopping.stop_if_out_of_patience()
        # Repeat run.stop() only if the earlier attempt was interrupted. One that ended is meant to go on.
        if self._resume.stop_was_called and not self._folder.had_stopped:
            self.stop()

    @property
    def is_replaying(self) -> bool:
        return self.cursor.is_replaying

    @property
    def remaining_batches(self) -> RemainingBatches | None:
        return self._resume.remaining_batches if self._resume and self.is_replaying else None

    # ---- run.epochs

    def enter_epochs_loop(self) -> tuple[int, int | None]:
        self._has_replayed_lone_steps = False
        self._run.script.end_segment()
        return self.cursor.enter_epochs_loop()

    def next_epoch(self, number: int, epoch: int, is_past_end: bool) -> None:
        was_replaying = self.is_replaying
        self.cursor.next_epoch(number, epoch, is_past_end)
        self._rng.at_boundary(number, epoch, self.is_replaying)
        if was_replaying and not self.is_replaying:
            self._last_place = self._place(EPOCH)
        if self._saves_again:
            self._saves_again = False
            self._coordinator.check_in(Op.ASKED_SAVE)
            self._save(EPOCH, replaces=self._provisional)
        if is_past_end:
            return
        self.replay.begin_segment((number, epoch))
        # A source that keeps state is better saved in its next epoch, which then needs none replayed.
        is_put_off = bool(self._source_states.last_epochs()) or self._sources.is_undecided
        is_wanted = not self.is_replaying and self._trigger.is_wanted() and not is_put_off
        is_wanted = any(self._coordinator.all_gather(Op.NEXT_EPOCH, is_wanted))
        if self._coordinator.stop_is_agreed:
            self._stop_here(EPOCH, is_wanted)
        elif is_wanted:
            self._save(EPOCH)

    def leave_epochs_loop(self, number: int, left_early: bool, is_outermost: bool) -> None:
        self._saves_again = False
        if is_outermost and not self.is_replaying:
            own = not (left_early or self._place(EPOCH) == self._last_place), self._trigger.signal
            is_new, signals = zip(*self._coordinator.all_gather(Op.FINISH, own), strict=True)
            if all(is_new) and (self._saves_at_end or any(signals)):
                self._save(EPOCH)
            elif self.saver.exits_at_epoch_end:
                self.saver.exits_at_epoch_end = False
                self.saver.write(None, self._stop_was_called, None)
        self.cursor.leave_epochs_loop(number, left_early)

    # ---- run.batches

    def enter_batches_loop(self, source: Any) -> tuple[bool, int | None]:
        self._saves_again = self._has_replayed_lone_steps = False
        had_finished = self.cursor.begin_epoch()
        self._source_states.begin_epoch(self._sources.stateful_parts(source))
        if self.is_replaying:
            self._clock.epochs = self.cursor.epochs - 1
        return had_finished, self.replay.enter_batches_loop(had_finished)

    def end_replayed_batches(self) -> None:
        self._has_replayed_lone_steps = False
        self.replay.rewind()

    def skip_epoch(self, source: Any) -> None:
        self.replay.skip_epoch(source)
        self._leave_epoch()

    def begin_epoch(self, batches: EpochIterator, wrappers: LoopWrappers) -> bool:
        resume = self._resume if self.is_replaying else None
        self._batches, self._wrappers, self._was_left = batches, wrappers, False
        if resume:
            wrappers.resume_at(resume.indices, may_move=not self.cursor.has_read_steps)
        if self._resume or self.saver.saved_step is not None:
            self._sources.warn_of_inexact_resumes()
        self.cursor.between_steps()
        return bool(resume and resume.position["owes_sync"])

    def note_restart(self) -> None:
        if not self.is_replaying:
            self.cursor.note_restart()

    def before_batch(self, goes_on: bool) -> None:
        """Save if that is due. A checkpoint that falls due after an epoch's last batch waits for the next."""
        if self.is_replaying:
            self._rng.repeat_batch()
        elif goes_on and self._trigger.is_due() and self._coordinator.agree_to_save():
            self._save(STEP)
        self._rng.before_batch(may_evaluate=self._clock.may_be_due() or self.is_replaying)

    def begin_step(self) -> None:
        self.cursor.begin_step()
        self.replay.begin_step()

    def end_step(self) -> None:
        self.cursor.between_steps()

    def save_between_steps(self, owes_sync: bool) -> None:
        self._save(STEP, owes_sync=owes_sync)

    def end_batches(self, was_left: bool, is_outermost: bool) -> None:
        """Save if that is wanted. An epoch left by `break` is finished, unless a save or a stop came too."""
        trigger, batches, is_stopped = self._trigger, self._batches, self._coordinator.stop_is_agreed
        assert batches is not None
        self.cursor.give_up()
        self._was_left = was_left
        is_wanted = bool(trigger.signal) or (is_outermost and trigger.is_wanted())
        own = (
            trigger.signal,
            was_left,
            is_outermost or not batches.is_over(),
            trigger.is_requested,
            is_wanted,
        )
        global_steps, *votes = zip(*self._world.all_gather((self._clock.global_step, *own)), strict=True)
        is_signalled, was_left, is_cut, is_requested, is_wanted = map(any, votes)
        if is_stopped and is_cut:
            self._stop_here(STEP, is_requested or is_wanted)
        elif is_requested or (is_wanted and not was_left):
            self._save(STEP, exits_at_epoch_end=is_signalled and not is_outermost)
        # A run that resumed from the end of these batches would give the rest of the epoch's code none.
        if not (is_outermost or is_stopped) and self._last_step == max(global_steps):
            trigger.want()

    def end_epoch(self) -> None:
        if batches := self._batches:
            self._source_states.end_epoch(self.cursor.epochs, self._sources.stateful_parts(batches.source))
            self._sources.close(batches)
        self._batches = self._wrappers = None
        self.replay.end_epoch(self._was_left)
        self._leave_epoch()

    # ---- Lone steps

    def end_lone_step(self) -> None:
        self._has_replayed_lone_steps = self.is_replaying

    def reach_lone_step(self, had_set_weights: bool) -> None:
        self.replay.begin_step()
        if self.cursor.is_before_loops:
            self._head.end_step(had_set_weights)
        self.cursor.call(LONE_STEP)
        self._after_lone_step = self._script_state() if self._saves_at_end else None

    def between_lone_steps(self, stops: bool, is_in_run_step: bool) -> None:
        is_due = (stops and self._saves_at_end) or self._trigger.is_due()
        if not (is_due and self._coordinator.agree_to_save()):
            return
        if self.cursor.is_before_loops and self._world.rank == 0:
            self._head.check(is_in_run_step, self._run.stepper.schedulers.all)
        if stops:
            self._stop_here(LONE_STEP, is_wanted=True)
        else:
            self._save(LONE_STEP)

    def after_lone_steps(self, has_replaced: bool) -> None:
        if not self._coordinator.stop_is_agreed:
            self._head.check_end()
        if not self._saves_at_end or self.is_replaying:
            return
        is_new = self._last_step != self._clock.global_step and not self._coordinator.stop_is_agreed
        is_untouched = not has_replaced and self._after_lone_step == self._script_state()
        votes = self._world.all_gather(
            (is_new and is_untouched and self._goes_on_at_once(), self._clock.steps)
        )
        if set(votes) == {(True, self._clock.steps)}:
            self._save(LONE_STEP)

    def _script_state(self) -> object:
        """Return what a script's code after its loop tends to change, as when it evaluates or samples."""
        return self._clock.steps, self._run.model.training, random_digest()

    def _goes_on_at_once(self) -> bool:
        return self.cursor.is_before_loops and self._clock.in_lone_steps and self._head.goes_on_at_once

    # ---- The script's own calls

    def note_read(self, line: int, is_count: bool) -> None:
        """Note that this line of the script has read `run.steps`, or else `run.stopped`."""
        self.cursor.has_read_steps |= is_count
        self._head.note_read(line, is_count)

    def end_replay(self) -> None:
        """Restore a run whose script has ended without coming to the saved place."""
        if self._has_replayed_lone_steps:
            raise PacelineError(
                "The script has trained outside run.batches, but did not come again to the step at which its "
                "checkpoint was taken. There a resumed script takes its earlier steps again, unless you "
                "count them with run.steps, and not with an attached counter. The checkpoint is unchanged."
            )
        self.cursor.give_up()

    def request(self) -> None:
        """Serve `run.save()`: at the end of this step, or between epochs at once.

        A resume from there would replay the epoch's code with no batches. So if `run.epochs` starts its
        next epoch before another step is taken, the run is saved again there, in this checkpoint's place.
        """
        if self._folder.refusal:
            raise ConfigError(self._folder.refusal)
        was_replaying = self.is_replaying
        if not (is_put_off := self._batches is not None or self._clock.in_step):
            self.cursor.call(SAVE)
        if was_replaying:
            return
        if is_put_off:
            self._trigger.request()
            return
        self._coordinator.check_in(Op.ASKED_SAVE)
        self._saves_again = self.cursor.is_in_epochs_loop
        self._provisional = self._save(SAVE, exits_at_epoch_end=self._saves_again)

    def stop(self) -> None:
        """Serve `run.stop()`, and remember it for a resume."""
        if not self.is_replaying:
            self._stop_was_called = True
            self._stopper.request()

    def begin_evaluation(self) -> None:
        if self._clock.in_step:
            self._rng.note_evaluation_in_step()
        self.cursor.call(EVALUATION)

    def cuts_evaluation_short(self) -> bool:
        return not self.is_replaying and self._trigger.cuts_evaluation_short()

    def save_before_evaluation(self) -> None:
        self._save(EVALUATION)

    def close(self) -> None:
        # Left to the garbage collector, a loader takes 5 s to end each persistent worker.
        self._stop_point = self._batches = None
        self._head.close()
        self.replay.end()
        self.saver.store.close()

    # ---- Saving

    def _stop_here(self, kind: str, is_wanted: bool) -> None:
        if self._stop_point is None:
            self._stop_point = _StopPoint(self._place(kind), self._batches)
            if is_wanted or self._saves_at_end:
                self._save(kind)

    def _leave_epoch(self) -> None:
        self.cursor.end_epoch()
        self._rng.at_boundary(0, self.cursor.epochs, self.is_replaying)
        self.replay.begin_segment((0, self.cursor.epochs))

    def _place(self, kind: str) -> dict[str, Any]:
        return self.cursor.place(kind, self._source_states.last_epochs())

    def _save(
        self,
        kind: str,
        owes_sync: bool = False,
        exits_at_epoch_end: bool = False,
        replaces: Path | None = None,
    ) -> Path | None:
        """Save at the latest call of that kind, or where training stopped. All ranks call it together."""
        point = self._stop_point or _StopPoint(self._place(kind), self._batches)
        self.saver.exits_at_epoch_end, self._last_step = exits_at_epoch_end, self._clock.global_step
        if point.is_saved:
            return self.saver.write(None, self._stop_was_called, None)
        self._last_place = point.place
        batches, repeats_last = (
            point.batches if is_in_epoch(point.place) else None,
            point.place["stretch"]["in_iteration"],
        )
        wrappers, is_open = self._wrappers, not self._was_left
        indices = wrappers.indices_at(batches.taken, is_open) if batches and wrappers else []
        position = {
            "place": point.place,
            "feed": batches and self._sources.state_of(batches, repeats_last),
            "indices": [index - repeats_last for index in indices],
            "carried": self._source_states.state_dict(),
            "attributes": self._sources.attributes.state_dict(),
            "owes_sync": owes_sync,
            "head": self._head.state_dict() if all(self._world.all_gather(self._goes_on_at_once())) else None,
            **self.replay.state_dict(),
            **self._rng.state_dict(),
        }
        path = self.saver.write(position, self._stop_was_called, replaces)
        point.is_saved = path is not None
        return path
