"""The places in a script's loops where checkpoints are taken, and what it needs to come back to one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from paceline.data.carryover import Carryover, hand_back
from paceline.data.feeds import Feed
from paceline.data.leftovers import Leftovers
from paceline.data.sources import Sources
from paceline.distributed.world import World
from paceline.sync import meetings
from paceline.sync.controller import Controller
from paceline.sync.pausing import Pausing
from paceline.train.bookmark import EPOCH, EVALUATION, ITERATION, SAVE, Bookmark, is_in_pass
from paceline.train.marks import Marks

Position = Mapping[str, Any]


@dataclass
class _Cut:
    """Where training stopped. What follows, such as the closing sync, is no part of a longer run."""

    place: dict[str, Any]
    feed: Feed | None
    is_saved: bool = False


class Pauses:
    """`write(position)` takes a checkpoint on all ranks, unless it gets None, and ends a preempted run."""

    def __init__(
        self, world: World, controller: Controller, pausing: Pausing, sources: Sources, saves_at_end: bool
    ) -> None:
        self.bookmark = Bookmark()
        self.write: Callable[[Position | None], None] = lambda _: None
        self.leftovers: Leftovers | None = None
        self._world, self._controller, self._clock = world, controller, controller.clock
        self._meetings, self._pausing, self._sources = controller.meetings, pausing, sources
        self._saves_at_end = saves_at_end
        self._carryover = Carryover()
        self._marks = Marks(world.device)
        self._feed: Feed | None = None
        self._cut: _Cut | None = None
        self._saves_at_next_epoch = False
        # What a resumed run is making its way back to.
        self._saved: Position = {}
        # Where the latest checkpoint was taken: in the script, and on the clock.
        self._last_place: Mapping[str, Any] | None = None
        self._saved_position: int | None = None
        # Whether a preempted run has been saved, and goes on only to the end of its epoch.
        self.is_lingering = False
        # Whether a resume has left the script with a pass of no batches, and none has come since.
        self.gave_empty_pass = False
        self._meetings.save = lambda purpose: self._save(ITERATION, purpose == meetings.PERIODIC_SYNC)

    @property
    def is_replaying(self) -> bool:
        return self.bookmark.is_replaying

    def aim(self, position: Position, leftovers: Leftovers) -> None:
        self._saved, self.leftovers = position, leftovers
        self.bookmark.aim(position["place"])
        self._marks.aim(position)
        self.gave_empty_pass = True

    def skips_pass(self, source: Any) -> bool:
        bookmark, parts = self.bookmark, self._sources.carried_by(source)
        has_finished = bookmark.begin_pass()
        self._carryover.begin_pass(parts)
        if has_finished:
            if (states := self._saved["carried"].get(bookmark.passes)) is not None:
                self._sources.warm_up(source)
                hand_back(parts, states)
                self._carryover.end_pass(bookmark.passes, parts)
            self._leave_pass()
            self.gave_empty_pass = True
        elif bookmark.is_replaying:
            self._clock.passes = bookmark.passes - 1
        return has_finished

    def begin_pass(self, feed: Feed) -> None:
        is_resumed, self._feed = self.is_replaying, feed
        self.bookmark.between_iterations()
        if is_resumed and self._saved["owes_sync"]:
            self._controller.sync_if_due()

    def before_batch(self, feed: Feed) -> None:
        """A checkpoint that falls due after a pass's last batch waits for the next epoch or pass."""
        if self.is_replaying:
            self._marks.repeat_batch()
        elif not feed.is_over() and self._pausing.is_due():
            self._meetings.pause()
        self._marks.before_batch(may_evaluate=self._clock.may_be_due() or self.is_replaying)

    def begin_step(self) -> None:
        self.bookmark.begin_step()
        self.gave_empty_pass = False

    def when_all_are_idle(self, was_left: bool, is_outermost: bool) -> None:
        """A pass that the script has left is finished, unless a save or a stop came with the `break`."""
        pausing, feed = self._pausing, self._feed
        assert feed is not None
        self.bookmark.give_up()
        is_wanted = bool(pausing.signal) or (is_outermost and pausing.is_wanted())
        own = (was_left, is_outermost or not feed.is_over(), pausing.is_requested, is_wanted)
        positions, *votes = zip(
            *self._world.gather((self._clock.position, pausing.signal, *own)), strict=True
        )
        is_signalled, was_left, is_cut, is_requested, is_wanted = map(any, votes)
        if self._meetings.stop_is_agreed and is_cut:
            self._cut_here(ITERATION, is_requested or is_wanted)
        elif is_requested or (is_wanted and not was_left):
            self._save(ITERATION, lingers=is_signalled and not is_outermost)
        # A run that resumed from this pass's end would give the rest of the epoch's code no batch.
        if not (is_outermost or self._meetings.stop_is_agreed) and self._saved_position == max(positions):
            pausing.want()

    def end_pass(self) -> None:
        if feed := self._feed:
            self._carryover.end_pass(self.bookmark.passes, self._sources.carried_by(feed.source))
            feed.close()
        self._feed = None
        self._leave_pass()

    def begin_epoch(self, number: int, epoch: int, is_past_end: bool) -> None:
        was_replaying = self.is_replaying
        self.bookmark.begin_epoch(number, epoch, is_past_end)
        self._marks.turn(number, epoch, self.is_replaying)
        if was_replaying and not self.is_replaying:
            self._last_place = self._place(EPOCH)
        if self._saves_at_next_epoch:
            self._saves_at_next_epoch = False
            self._meetings.meet(meetings.ASKED_SAVE)
            self._save(EPOCH)
        if is_past_end:
            return
        # A source that carries state is better saved by its next pass, which then needs no epoch replayed.
        is_wanted = not self.is_replaying and self._pausing.is_wanted() and not self._carryover.passes()
        is_wanted = any(self._meetings.meet(meetings.NEXT_EPOCH, is_wanted))
        if self._meetings.stop_is_agreed:
            self._cut_here(EPOCH, is_wanted)
        elif is_wanted:
            self._save(EPOCH)

    def end_epochs(self, number: int, broke: bool, is_outermost: bool) -> None:
        if is_outermost and not self.is_replaying:
            own = not (broke or self._place(EPOCH) == self._last_place), self._pausing.signal
            is_new, signals = zip(*self._meetings.meet(meetings.CLOSING, own), strict=True)
            if all(is_new) and (self._saves_at_end or any(signals)):
                self._save(EPOCH)
            elif self.is_lingering:
                self.is_lingering = False
                self.write(None)
        self.bookmark.end_loop(number, broke)

    def request(self, ends_epoch: bool) -> None:
        """`run.save()`. As an epoch's last statement, it is the start of the next, so none is replayed."""
        if self._feed is not None:
            if not self.is_replaying:
                self._pausing.request()
        elif ends_epoch:
            self._saves_at_next_epoch = not self.is_replaying
        else:
            was_replaying = self.is_replaying
            self.bookmark.call(SAVE)
            if not was_replaying:
                self._meetings.meet(meetings.ASKED_SAVE)
                self._save(SAVE)

    def begin_evaluation(self) -> None:
        if self._clock.in_iteration:
            self._marks.note_evaluation_in_iteration()
        self.bookmark.call(EVALUATION)

    def cuts_evaluation_short(self) -> bool:
        return not self.is_replaying and self._pausing.cuts_evaluation_short()

    def save_before_evaluation(self) -> None:
        self._save(EVALUATION)

    def close(self) -> None:
        """Left to the garbage collector, a loader takes 5 s to end each persistent worker."""
        self._cut = self._feed = None

    def _cut_here(self, kind: str, is_wanted: bool) -> None:
        if self._cut is None:
            self._cut = _Cut(self._place(kind), self._feed)
            if is_wanted or self._saves_at_end:
                self._save(kind)

    def _leave_pass(self) -> None:
        self.bookmark.end_pass()
        self._marks.turn(0, self.bookmark.passes, self.is_replaying)

    def _place(self, kind: str) -> dict[str, Any]:
        return self.bookmark.place(kind, self._carryover.passes())

    def _save(self, kind: str, owes_sync: bool = False, lingers: bool = False) -> None:
        cut = self._cut
        self.is_lingering, self._saved_position = lingers, self._clock.position
        if cut and cut.is_saved:
            self.write(None)
            return
        place, feed = (cut.place, cut.feed) if cut else (self._place(kind), self._feed)
        in_iteration, self._last_place = place["stretch"]["in_iteration"], place
        if cut:
            cut.is_saved = True
        self.write(
            {
                "place": place,
                "feed": feed.state(repeats_last=in_iteration) if feed and is_in_pass(place) else None,
                "carried": self._carryover.state(),
                "owes_sync": owes_sync,
                **self._marks.state(in_iteration),
            }
        )
