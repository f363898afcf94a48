"""The iterators behind `run.epochs` and `run.batches`, which drive everything between iterations."""

import itertools
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from paceline.data.batch import tensors_of
from paceline.data.copying import BatchCopier
from paceline.data.kinds import Collate, count_source
from paceline.data.loaders import Counted
from paceline.data.sources import Sources
from paceline.distributed.world import World
from paceline.errors import PacelineError
from paceline.memory.monitor import MemoryMonitor
from paceline.recompute.budget import Budget
from paceline.report.progress import Progress
from paceline.sync import meetings
from paceline.sync.controller import Controller
from paceline.train.frames import left_by_statement, spot_of
from paceline.train.pauses import Pauses
from paceline.train.stopwatch import Stopwatch

log = logging.getLogger(__name__)

_MOST_PASSES_AFTER_STOP = 2000
# A trial times this many iterations, or as many as take this long.
_TIMED_ITERATIONS, _TIMED_S = 10, 2.0
_CONFIRMING_ITERATIONS = 5


@dataclass(eq=False)
class _Scope:
    """One loop of the user's that has begun and not yet ended."""

    is_pass: bool
    abandoned: bool = False
    # Of a run.epochs: its number in the bookmark, and the `for` that draws from it.
    number: int = 0
    spot: tuple[int, int] | None = None


class Loop:
    def __init__(
        self,
        world: World,
        controller: Controller,
        sources: Sources,
        pauses: Pauses,
        memory: MemoryMonitor,
        progress: Progress,
        trial: str | None,
        after_iteration: Callable[[], None],
    ) -> None:
        self.stopwatch = Stopwatch(controller)
        self.pauses = pauses
        self.has_closed = False
        self._world, self._controller, self._clock = world, controller, controller.clock
        self._sources, self._memory, self._progress = sources, memory, progress
        self._trial, self._after_iteration = trial, after_iteration
        # A calibration takes a pass's batches and its number of examples, and gives batches of its own.
        self.refeed: Callable[[Iterator[Counted], int | None], Iterator[Counted]] | None = None
        self.budget: Budget | None = None
        self._scopes: list[_Scope] = []
        self._examples = 0
        self._stepped = self._is_steady = False
        # A trial goes on until it has seen training, which may come after a pass that only reads.
        self._awaits_training = False
        self._passes_after_stop = 0

    def dealt(self) -> int | None:
        """The examples in this iteration's batch."""
        return self._examples if self._clock.in_iteration else None

    def has_stepped(self) -> bool:
        """Whether an optimizer stepped in the latest iteration."""
        return self._stepped

    @property
    def is_open(self) -> bool:
        return any(not scope.abandoned for scope in self._scopes)

    @property
    def is_in_pass(self) -> bool:
        return any(scope.is_pass for scope in self._scopes)

    @property
    def epoch_spot(self) -> tuple[int, int] | None:
        return self._scopes[-1].spot if self._scopes else None

    def state(self, owes_sync: bool) -> dict[str, Any]:
        """A rank that owes a sync has finished an iteration, which the stopwatch is yet to count."""
        return {
            "stopwatch": self.stopwatch.state(),
            "samples": self.stopwatch.samples + owes_sync * self._examples,
            "examples": self._examples,
            "stepped": self._stepped,
        }

    def restore(self, state: Mapping[str, Any], samples: int) -> None:
        self.stopwatch.restore(state["stopwatch"], samples)
        self._stepped = state["stepped"]

    def watch(self, optimizers: Sequence[Optimizer]) -> list[Any]:
        """An iteration that `break` cuts short counts if an optimizer stepped in it."""

        def note_step(*_: object) -> None:
            self._stepped, self._awaits_training = True, False

        self._awaits_training = bool(optimizers)
        return [optimizer.register_step_post_hook(note_step) for optimizer in optimizers]

    def epochs(self, count: int) -> Iterator[int]:
        self.settle()
        scope = self._open(is_pass=False)
        scope.number, first = self.pauses.bookmark.begin_loop()
        try:
            for epoch in () if first is None else itertools.count(first):
                self._end_inside(scope)
                self.pauses.begin_epoch(scope.number, epoch, is_past_end=epoch >= count)
                if epoch >= count or self._controller.meetings.stop_is_agreed:
                    break
                self._progress.show_epoch(epoch, count)
                scope.spot = spot_of(sys._getframe(1))
                yield epoch
                self._require_open(scope)
        except BaseException as error:
            self._leave_early(scope, error)
            raise
        self._end(scope, broke=first is None)
        self._end_trial_if(not self._scopes)

    def batches(self, source: Any, collate: Collate) -> Iterator[Any]:
        self.settle()
        for earlier in [scope for scope in self._scopes if scope.is_pass]:
            self._end(earlier, broke=True)
        controller, clock, device, pauses = self._controller, self._clock, self._world.device, self.pauses
        if pauses.skips_pass(source):
            return
        meet = partial(controller.meetings.meet, meetings.NEXT_PASS)
        controller.begin_pass()
        leftovers = pauses.leftovers if pauses.is_replaying else None
        feed = self._sources.for_training(source, collate, clock.passes - 1, meet, leftovers)
        if self.refeed:
            feed.batches = self.refeed(feed.batches, count_source(source))
        self._passes_after_stop += controller.meetings.stop_is_agreed
        if self._passes_after_stop > _MOST_PASSES_AFTER_STOP:
            raise PacelineError(
                "Training has stopped, but the script keeps starting passes, which give no batches. "
                "Loop with run.epochs, or leave your own loop when run.stopped is true."
            )
        scope = self._open(is_pass=True)
        controller.lockstep.pass_steps = steps = self._sources.steps(source)
        self._progress.begin_epoch(steps, feed.taken)
        self.stopwatch.begin_pass()
        start, copier = clock.position, BatchCopier(device, source)
        ran_out = False
        try:
            pauses.begin_pass(feed)
            while controller.may_go_on():
                pauses.before_batch(feed)
                if ran_out := (item := feed.take()) is None:
                    break
                self._begin_iteration(*item)
                # No reference stays here, so the batch lives only as long as the user keeps it.
                held, item = [copier.move(item[0])], None
                yield held.pop()
                self._require_open(scope)
                self._end_iteration(finished=True)
                if self._trial and not (self.refeed or self._awaits_training):
                    self._time_the_trial()
        except BaseException as error:
            self._leave_early(scope, error)
            raise
        self._end(scope, broke=not ran_out)
        if ran_out and clock.position == start and leftovers is None:
            self._report_empty_pass()
        self._end_trial_if(not self._scopes)

    def settle(self, everything: bool = False) -> None:
        """End the loops that the user has left. Every call that meets other ranks does this first."""
        for scope in self._scopes:
            if everything or scope.abandoned:
                self._end(scope, broke=True)
                return

    def _open(self, is_pass: bool) -> _Scope:
        self._scopes.append(_Scope(is_pass))
        self.has_closed = False
        return self._scopes[-1]

    def _require_open(self, scope: _Scope) -> None:
        if scope not in self._scopes:
            raise PacelineError(
                "This loop ended when another run.batches began. Only one pass runs at a time: "
                "use run.evaluate for held-out data, and zip several sources before passing them in."
            )

    def _begin_iteration(self, batch: Any, examples: int) -> None:
        self._examples, self._stepped, self._is_steady = examples, False, not self._memory.is_early
        self._controller.begin_step()
        self.pauses.begin_step()
        if self.pauses.is_replaying:
            self._clock.stride = 0  # A schedule may have no step left for an iteration that is replayed.
        self._memory.begin_step(self._clock.steps, tensors_of(batch))
        if self.budget is not None:
            self.budget.begin_step(tensors_of(batch), examples)

    def _end_iteration(self, finished: bool) -> None:
        self.pauses.bookmark.between_iterations()
        stride = self._clock.stride
        try:
            if self.budget is not None:
                self.budget.end_step()
            self._controller.end_step(finished, self._stepped)
        finally:
            self._memory.end_step(self._stepped)
        if finished:
            self.stopwatch.end_step(self._examples, self._is_steady and not self._awaits_training)
            self._progress.advance(stride)
            self._after_iteration()

    def _leave_early(self, scope: _Scope, cause: BaseException) -> None:
        """After `break`, sync now. After an exception, never wait for other ranks: that could hide it."""
        if scope not in self._scopes:
            return
        scope.abandoned = True
        if scope.is_pass:
            self._memory.end_step()
        if isinstance(cause, GeneratorExit) and left_by_statement(sys._getframe(1).f_back):
            try:
                self.settle()
            except BaseException as error:
                # Python ignores what a finaliser raises, so the run's next call raises this.
                self._world.fail(error)

    def _end_inside(self, scope: _Scope) -> None:
        while self._scopes[-1] is not scope:
            self._end(self._scopes[-1], broke=True)

    def _end(self, scope: _Scope, broke: bool) -> None:
        self._end_inside(scope)
        self._scopes.pop()
        if scope.is_pass:
            if was_left := self._clock.in_iteration:
                self._end_iteration(finished=self._stepped)
            self._controller.end_pass(
                broke, partial(self.pauses.when_all_are_idle, was_left, not self._scopes)
            )
            self.pauses.end_pass()
            self.stopwatch.end_pass()
            self._memory.end_epoch(self._clock.steps)
        else:
            self.pauses.end_epochs(scope.number, broke, is_outermost=not self._scopes)
        if not self._scopes and not self.pauses.is_replaying:
            self._controller.close()
            # From here on, the model is written even if the run fails, so no collective may be pending.
            self._world.drain()
            self._world.gather(None)
            self._progress.close()
            self.has_closed = True

    def _report_empty_pass(self) -> None:
        if self._clock.position == 0:
            raise PacelineError(
                "The source is empty: it gave no rank a batch. Check its path and any filter."
            )
        if self._world.rank == 0:
            log.warning(
                "This pass gave no rank a batch. A generator runs out, so make a new one for each pass."
            )

    def _time_the_trial(self) -> None:
        """So few iterations are timed that the work still queued on the GPU matters."""
        stopwatch = self.stopwatch
        wanted = _TIMED_ITERATIONS if self._trial == "baseline" else _CONFIRMING_ITERATIONS
        is_done = stopwatch.steady_iterations >= wanted or stopwatch.steady_seconds >= _TIMED_S
        if self._world.device.type == "cuda" and (is_done or not self._is_steady):
            torch.cuda.synchronize()
            stopwatch.end_step(0, self._is_steady)
        self._end_trial_if(is_done)

    def _end_trial_if(self, now: bool) -> None:
        if now and self._trial and not self._awaits_training:
            raise SystemExit(0)
