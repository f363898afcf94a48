"""Where a script is among its loops, and finding the way back there when it is run again."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

log = logging.getLogger(__name__)

# The calls at which a checkpoint can be taken.
ITERATION, EPOCH, EVALUATION, SAVE = "iteration", "epoch", "evaluation", "save"

# The epoch that a run.epochs goes on with, or None after `break`, and the passes and loops begun by then.
_Start = tuple[int | None, int, int]


class Bookmark:
    """A resumed script skips finished epochs and passes, and replays its other code up to the saved place.

    `arrive` then restores everything once more, which undoes whatever the replay has changed.
    A place is the nth call of one kind in a stretch, which is the code between two turns of any loop.
    """

    def __init__(self) -> None:
        self.passes = 0
        self.arrive: Callable[[], None] = lambda: None
        self._target: Mapping[str, Any] | None = None
        self._loops = 0
        # By the number of each run.epochs.
        self._starts: dict[int, _Start] = {}
        self._starts_before: dict[int, _Start] = {}
        self._epochs: dict[int, int] = {}
        self._in_iteration = self._is_near = False
        self._calls: dict[str, int] = {}

    @property
    def is_replaying(self) -> bool:
        return self._target is not None

    def place(self, kind: str, needed_passes: list[int]) -> dict[str, Any]:
        """Of the latest call of that kind. The replay starts an epoch earlier if it needs a pass there."""
        starts = dict(self._starts)
        for number, before in self._starts_before.items():
            if any(before[1] < needed <= starts[number][1] for needed in needed_passes):
                starts[number] = before
        return {"kind": kind, "calls": self._calls.get(kind, 0), "stretch": self._stretch(), "starts": starts}

    def aim(self, place: Mapping[str, Any]) -> None:
        self._target = place
        self._turn()

    def begin_loop(self) -> tuple[int, int | None]:
        """The number of this run.epochs, and its first epoch."""
        number = self._loops = self._loops + 1
        first: int | None = 0
        if self._target is not None and number in self._target["starts"]:
            first, self.passes, self._loops = self._target["starts"][number]
        return number, first

    def begin_epoch(self, number: int, epoch: int, is_past_end: bool) -> None:
        """Also for the epoch after the last, from which a longer run would go on."""
        if number in self._starts:
            self._starts_before[number] = self._starts[number]
        for starts in (self._starts, self._starts_before):
            for inner in [other for other in starts if other > number]:
                del starts[inner]
        self._starts[number], self._epochs[number] = (epoch, self.passes, self._loops), epoch
        self._turn()
        self.call(EPOCH)
        if self._target is None or is_past_end:
            return
        stretch = self._target["stretch"]
        # The loop had ended, and now has more epochs.
        if number not in dict(stretch["epochs"]) and self.passes == stretch["passes"]:
            self.reach()

    def end_loop(self, number: int, broke: bool) -> None:
        if self._target is not None and number in dict(self._target["stretch"]["epochs"]):
            self.give_up()
        self._epochs.pop(number, None)
        if broke:
            self._starts[number] = (None, self.passes, self._loops)
            self._starts_before.pop(number, None)
        self._turn()

    def begin_pass(self) -> bool:
        """Whether the pass had finished before the checkpoint."""
        if self._target is not None and self.passes >= self._target["stretch"]["passes"]:
            self.give_up()
        self.passes += 1
        if (target := self._target) is None:
            return False
        return not (self.passes == target["stretch"]["passes"] and is_in_pass(target))

    def begin_step(self) -> None:
        self._in_iteration = True
        self._turn()

    def between_iterations(self) -> None:
        self._in_iteration = False
        self._turn()
        self.call(ITERATION)

    def end_pass(self) -> None:
        self._turn()

    def call(self, kind: str) -> None:
        self._calls[kind] = calls = self._calls.get(kind, 0) + 1
        if self._is_near and self._target and (kind, calls) == (self._target["kind"], self._target["calls"]):
            self.reach()

    def reach(self) -> None:
        if self._target is not None:
            self.passes, self._target, self._is_near = self._target["stretch"]["passes"], None, False
            self.arrive()

    def give_up(self) -> None:
        if self._target is not None:
            names = {SAVE: "run.save()", EVALUATION: "run.evaluate"}
            log.warning(
                "The script did not come again to the %s at which its checkpoint was taken, so it goes on "
                "from here, without its own code between the two. Let run.epochs count: a "
                "counter of your own that is restored skips finished passes twice.",
                names.get(self._target["kind"], "place in its loops"),
            )
            self.reach()

    def _turn(self) -> None:
        self._calls.clear()
        if self._target is not None and self._stretch() == self._target["stretch"]:
            self._is_near = True
        elif self._is_near:
            self.give_up()

    def _stretch(self) -> dict[str, Any]:
        epochs = sorted(self._epochs.items())
        return {
            "passes": self.passes,
            "loops": self._loops,
            "epochs": epochs,
            "in_iteration": self._in_iteration,
        }


def is_in_pass(place: Mapping[str, Any]) -> bool:
    return bool(place["kind"] == ITERATION or place["stretch"]["in_iteration"])


def out_of_iteration(place: Mapping[str, Any]) -> dict[str, Any]:
    return {**place, "kind": ITERATION, "calls": 1, "stretch": {**place["stretch"], "in_iteration": False}}
