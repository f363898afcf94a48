"""Gives a resumed script what its own code needs on the way back to the saved place."""

import contextlib
import sys
from typing import Any

from paceline.data.resuming import SourceStates, load_states
from paceline.state import State
from paceline.train.resume.cursor import ResumeCursor
from paceline.train.resume.script_state import Key, adding_groups_once
from paceline.train.resume.state import Resume, RunState

_MOST_LOOPS_BEFORE_TRAINING = 2


class Replay:
    """Keeps openings while the run trains, and serves the loops that a resumed script passes again.

    A `run.batches` that had finished gives no batches, with two exceptions. One that came before training,
    as for statistics or a sample, gives them all again. And if the script has once failed for lack of a
    batch, as in `total / count`, each gives one. The run is restored afterwards, which undoes their steps.
    """

    def __init__(
        self, run: RunState, cursor: ResumeCursor, source_states: SourceStates, gives_one_batch: bool
    ) -> None:
        self._run, self._cursor, self._source_states = run, cursor, source_states
        self._gives_one_batch = gives_one_batch
        self._resume: Resume | None = None
        self._undo = contextlib.ExitStack()
        # How many of the first loops trained nothing, and how many of those were left early.
        self._loops_before_training = self._peeks = 0
        # Whether the run has had no batch since it resumed, and whether a loop has given none in that time.
        self.awaits_batch = self.gave_empty_loop = False

    def begin(self, resume: Resume) -> None:
        """Restore the run for the replay. All ranks call it together."""
        self._resume, self.awaits_batch = resume, True
        # A rank with no batch in a loop has not trained in it, though the others have.
        counts = self._run.world.all_gather(resume.position.get("loops_before_training", 0))
        self._loops_before_training = self._peeks = min(counts)
        if not resume.starts_afresh:
            resume.restore_for_replay()
            self._run.clock.rewind_lone_steps()
        self._undo.enter_context(adding_groups_once(self._run.optimizers))

    def target(self) -> State:
        """Return the saved place. After `run.epochs`, a script that needs a batch gets the last epoch."""
        assert self._resume is not None
        place = self._resume.place
        self.gave_empty_loop = bool(last_epochs := place.get("last_epochs"))
        is_needed = (
            last_epochs
            and self._gives_one_batch
            and place["starts"] == self._resume.position["place"]["starts"]
        )
        return {**place, "starts": last_epochs} if is_needed else place

    def end(self) -> None:
        self._undo.close()

    def begin_segment(self, key: Key) -> None:
        """Note a loop boundary, after which comes code that a resume may have to run again."""
        if self._resume and self._cursor.is_replaying:
            self._run.script.end_segment()
            self._resume.restore_opening(key)
        self._run.script.begin_segment(key, self._cursor.starts)

    def enter_batches_loop(self, had_finished: bool) -> int | None:
        """Return the most batches to replay on this rank, or None if no rank replays any."""
        self._run.script.end_segment()
        if self._resume is None or not self._cursor.is_replaying:
            return None
        if had_finished and self._is_before_training:
            return sys.maxsize
        is_over = had_finished or self._resume.remaining_batches.own.get("is_over", False)
        is_empty = is_over or self._run.clock.is_at_max_steps
        self.gave_empty_loop |= is_empty
        return int(is_empty) if self._gives_one_batch else None

    def rewind(self) -> None:
        """Undo the batches that a loop has given again."""
        assert self._resume is not None
        if self._is_before_training:
            self._resume.restore_for_replay()
        self._resume.rewind_clock()

    def skip_epoch(self, source: Any) -> None:
        """Leave a source as a finished loop had."""
        assert self._resume is not None
        sources, number = self._run.sources, self._cursor.epochs
        if (states := self._resume.position["carried"].get(number)) is not None:
            sources.warm_up(source)
            load_states(parts := sources.stateful_parts(source), states)
            self._source_states.end_epoch(number, parts)

    def begin_step(self) -> None:
        self.awaits_batch = self.gave_empty_loop = False

    def end_epoch(self, was_left: bool) -> None:
        run, number = self._run, self._cursor.epochs
        # A wrapper such as SAM has state, though it never steps itself.
        is_untrained = run.step.awaits_training and not any(each.state for each in run.optimizers)
        is_next = number == self._loops_before_training + 1 <= _MOST_LOOPS_BEFORE_TRAINING
        if is_untrained and is_next and not (self._resume or self._cursor.is_in_epochs_loop):
            self._loops_before_training = number
            self._peeks += was_left and self._peeks == number - 1

    def state_dict(self) -> dict[str, Any]:
        # In a run that never trains, whole loops are its work, which must not be done twice.
        count = self._peeks if self._run.step.awaits_training else self._loops_before_training
        return {"loops_before_training": count}

    @property
    def _is_before_training(self) -> bool:
        return self._cursor.epochs <= self._loops_before_training
