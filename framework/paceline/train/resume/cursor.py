"""Tracks where a script is among its loops, and finds the way back there when it is run again."""

import logging
from collections.abc import Mapping
from typing import Any, Protocol

import torch

from paceline.data.randomness import random_state, set_random_state
from paceline.state import State
from paceline.sync.clock import Clock

log = logging.getLogger(__name__)


# The calls at which a checkpoint can be taken. These texts, and the keys of a place, are part of the format.
STEP, EPOCH, EVALUATION, SAVE, LONE_STEP = "iteration", "epoch", "evaluation", "save", "lone_step"

# The epoch that a run.epochs goes on with, or None after `break`, and the loops of each kind begun by then.
_Start = tuple[int | None, int, int]

_MOST_SNAPSHOTS = 6


class ResumeListener(Protocol):
    """Restores the run once more when the script reaches the saved place, which undoes the replay."""

    def on_resumed(self) -> None: ...


class ResumeCursor:
    """Names the script's present place, and tells when a resumed script has come to the saved one.

    Python cannot enter a loop halfway. So a resumed script skips its finished epochs, and replays its other
    code up to the saved place. A place is (segment, call, n). A segment is the script's code between two loop
    boundaries, named by the loops' counters. An example is the second `run.evaluate` after the batches of
    epoch 3.
    """

    def __init__(self, listener: ResumeListener) -> None:
        # The run.batches loops begun so far.
        self.epochs = 0
        self._listener = listener
        self._target: Mapping[str, Any] | None = None
        self._loops = 0
        # By the number of each run.epochs.
        self._starts: dict[int, _Start] = {}
        self._starts_before: dict[int, _Start] = {}
        self._counts: dict[int, int] = {}
        # The first and last of each run of `run.batches` loops that the script restarts at StopIteration.
        self._restarts: dict[int, int] = {}
        self._in_step = self._is_near = self._is_past_end = False
        # Whether the script has read `run.steps` in this segment.
        self.has_read_steps = False
        self._calls: dict[str, int] = {}

    @property
    def is_replaying(self) -> bool:
        return self._target is not None

    @property
    def is_in_epochs_loop(self) -> bool:
        """Whether the script is inside a `run.epochs`."""
        return bool(self._counts)

    @property
    def is_before_loops(self) -> bool:
        """Whether the script has begun no `run.epochs` and no `run.batches`."""
        return not (self._loops or self.epochs)

    def place(self, kind: str, needed_epochs: list[int]) -> dict[str, Any]:
        """Return the place of the latest call of that kind, and where each `run.epochs` would start again.

        That is one epoch earlier if the replay needs a source that was last used there.
        """
        starts = dict(self._starts)
        for number, before in self._starts_before.items():
            if any(before[1] < needed <= starts[number][1] for needed in needed_epochs):
                starts[number] = before
        place = {"kind": kind, "calls": self._calls.get(kind, 0), "stretch": self._segment()}
        earlier = starts | self._starts_before if self._is_past_end else None
        return place | {"starts": starts, "last_epochs": earlier, "restarts": dict(self._restarts)}

    @property
    def starts(self) -> dict[int, _Start]:
        """Where each `run.epochs` would start again."""
        return dict(self._starts)

    def note_restart(self) -> None:
        """Note that the script has begun this `run.batches` by catching the last one's StopIteration."""
        first = next((first for first, last in self._restarts.items() if last >= self.epochs - 1), None)
        self._restarts[first or self.epochs - 1] = self.epochs

    def set_target(self, place: Mapping[str, Any]) -> None:
        self._target, self._restarts = place, dict(place.get("restarts", {}))
        self._next_segment()

    def enter_epochs_loop(self) -> tuple[int, int | None]:
        """Return the number of this `run.epochs`, and its first epoch."""
        number = self._loops = self._loops + 1
        first: int | None = 0
        if self._target is not None and number in self._target["starts"]:
            first, self.epochs, self._loops = self._target["starts"][number]
        return number, first

    def next_epoch(self, number: int, epoch: int, is_past_end: bool) -> None:
        """Note an epoch of a `run.epochs`, even the one after the last, from which a longer run goes on."""
        if number in self._starts:
            self._starts_before[number] = self._starts[number]
        for starts in (self._starts, self._starts_before):
            for inner in [other for other in starts if other > number]:
                del starts[inner]
        self._starts[number], self._counts[number] = (epoch, self.epochs, self._loops), epoch
        self._next_segment()
        self._is_past_end = is_past_end
        self.call(EPOCH)
        if self._target is None or is_past_end:
            return
        segment = self._target["stretch"]
        # The loop had ended, and now has more epochs.
        if number not in dict(segment["epochs"]) and self.epochs == segment["passes"]:
            self._arrive()

    def leave_epochs_loop(self, number: int, left_early: bool) -> None:
        if self._target is not None and number in dict(self._target["stretch"]["epochs"]):
            self.give_up()
        self._counts.pop(number, None)
        if left_early:
            self._starts[number] = (None, self.epochs, self._loops)
            self._starts_before.pop(number, None)
        self._next_segment()

    def begin_epoch(self) -> bool:
        """Note a `run.batches`, and say whether it had finished before the checkpoint."""
        if self._target is not None and self.epochs >= self._target["stretch"]["passes"]:
            self.give_up()
        self.epochs += 1
        if (target := self._target) is None:
            return False
        # Such a script takes a second StopIteration for an error, so it goes straight to the last loop.
        self.epochs = self._restarts.get(self.epochs, self.epochs)
        return not (self.epochs == target["stretch"]["passes"] and is_in_epoch(target))

    def begin_step(self) -> None:
        self._in_step = True
        self._next_segment()

    def between_steps(self) -> None:
        self._in_step = False
        self._next_segment()
        self.call(STEP)

    def end_epoch(self) -> None:
        self._next_segment()

    def call(self, kind: str) -> None:
        """Note a call at which a checkpoint can be taken. If it is the saved place, the run is restored."""
        self._calls[kind] = calls = self._calls.get(kind, 0) + 1
        if self._is_near and self._target and (kind, calls) == (self._target["kind"], self._target["calls"]):
            self._arrive()

    def _arrive(self) -> None:
        if self._target is not None:
            self.epochs, self._target, self._is_near = self._target["stretch"]["passes"], None, False
            self._listener.on_resumed()

    def give_up(self) -> None:
        """Restore the run here, with a warning, if the script has gone past the saved place."""
        if self._target is not None:
            names = {SAVE: "run.save()", EVALUATION: "run.evaluate"}
            log.warning(
                "The script did not come again to the %s at which its checkpoint was taken, so it goes on "
                "from here, without its own code between the two. Let run.epochs count: a "
                "counter of your own that is restored skips finished epochs twice.",
                names.get(self._target["kind"], "place in its loops"),
            )
            self._arrive()

    def _next_segment(self) -> None:
        self._calls.clear()
        self.has_read_steps = self._is_past_end = False
        if self._target is not None and self._segment() == self._target["stretch"]:
            self._is_near = True
        elif self._is_near:
            self.give_up()

    def _segment(self) -> dict[str, Any]:
        epochs = sorted(self._counts.items())
        return {
            "passes": self.epochs,
            "loops": self._loops,
            "epochs": epochs,
            "in_iteration": self._in_step,
        }


def is_in_epoch(place: Mapping[str, Any]) -> bool:
    return bool(place["kind"] == STEP or place["stretch"]["in_iteration"])


def after_step(place: Mapping[str, Any]) -> dict[str, Any]:
    """Return the place just after the step that a place lies in."""
    return {**place, "kind": STEP, "calls": 1, "stretch": {**place["stretch"], "in_iteration": False}}


class RngSnapshots:
    """Keeps the random generators at places that a resumed script passes again, so that it draws the same.

    A script may draw between its loops, as for the next epoch's order, and a source for each batch.
    """

    def __init__(self, device: torch.device, clock: Clock) -> None:
        self._device, self._clock = device, clock
        # By the number of a run.epochs and its epoch, or by 0 and the count of finished run.batches loops.
        self._at_boundaries: dict[tuple[int, int], Any] = {}
        self._before_batch: Any = None
        self._evaluates_freely = False
        self._saved: Mapping[str, Any] = {}

    def at_boundary(self, loop: int, count: int, is_replaying: bool) -> None:
        if is_replaying:
            self._restore(self._saved.get("marks", {}).get((loop, count)))
        kept = [item for item in self._at_boundaries.items() if item[0][0] != loop or item[0][1] == count - 1]
        self._at_boundaries = dict(kept[1 - _MOST_SNAPSHOTS :]) | {(loop, count): random_state(self._device)}

    def repeat_batch(self) -> None:
        self._restore(self._saved["random_before_batch"])

    def before_batch(self, may_evaluate: bool) -> None:
        """Take a snapshot if an evaluation may be cut short in this step. One in each would cost 0.1 ms."""
        self._before_batch = random_state(self._device) if may_evaluate or self._evaluates_freely else None

    def note_evaluation_in_step(self) -> None:
        self._evaluates_freely |= self._before_batch is None

    def state_dict(self) -> dict[str, Any]:
        return {
            "marks": self._at_boundaries,
            "random_before_batch": self._before_batch if self._clock.in_step else None,
        }

    def load_state_dict(self, state: State) -> None:
        self._saved = state

    def _restore(self, state: Any) -> None:
        if state is not None:
            set_random_state(state, self._device)
