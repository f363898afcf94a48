"""The driver for steps outside `run.batches`: `run.end_step`, a `run.step` there, and a trainer's steps."""

import contextlib
from collections.abc import Iterator
from typing import Any

from paceline._torch import nodes_made
from paceline.data.batch import Guessed, count_examples
from paceline.train.engine import Engine
from paceline.train.loop import Loops

_AFTER_STOP = (
    "Training has stopped, but the script's loop goes on. Leave it when run.stopped is true, as in "
    "`while run.steps < steps and not run.stopped:`."
)


class LoneSteps:
    """Begins and ends lone steps in the engine. Their series stays open until another loop moves.

    A script says only where its steps end. So each `run.end_step` begins the next step too, which is dropped
    if no optimizer steps in it. The first is begun when it has already happened.
    """

    def __init__(self, engine: Engine, loops: Loops) -> None:
        self._engine, self._loops, self._clock = engine, loops, engine.clock
        self._is_stepping = False
        # The number of the step that `run.step` has ended, until a `run.end_step` follows.
        self._ended_step: int | None = None
        # Whether one followed the step before. A checkpoint or a stop then waits for that call.
        self._is_followed = False
        # Autograd's count of nodes when the open step began.
        self._nodes = 0

    @property
    def is_between_calls(self) -> bool:
        """Whether a `run.step` now would be a lone step."""
        is_own = self._clock.in_lone_steps and not self._loops.gives_batches_again
        return not self._is_stepping and (is_own or not self._clock.in_step)

    @contextlib.contextmanager
    def step(self, batch: Any) -> Iterator[None]:
        """Surround a `run.step` outside `run.batches`."""
        is_first = not self._loops.has_lone_steps
        self._is_followed &= self._ended_step is None
        if self._is_empty():
            self._engine.drop_step()
        examples = Guessed(count_examples(batch) or 1)
        self.begin(batch, examples)
        self._is_stepping = True
        try:
            yield
        except BaseException:
            self._engine.drop_step()
            raise
        finally:
            self._is_stepping = False
        self.end(examples)
        self._ended_step = self._clock.steps
        if not self._is_followed:
            # Only the second step shows whether `run.end_step` will follow.
            self._pause(may_save=not is_first, is_in_run_step=True)

    def end_step(self, examples: int | None) -> None:
        """Serve `run.end_step`."""
        engine = self._engine
        if self._loops.is_in_epoch or self._loops.gives_batches_again:
            return
        has_optimized = engine.checks.take_uncounted_steps()
        if self._ended_step == self._clock.steps:
            if self._is_followed and self._loops.has_lone_steps:
                self._pause()
            self._ended_step, self._is_followed = None, True
            return
        if engine.trial:
            engine.trial.require_no_batches()
        if engine.coordinator.stop_is_agreed:
            engine.world.worker.findings.warn("ignored_stop", _AFTER_STOP, on_all_ranks=True)
        if not self._clock.in_step:
            self.open(has_trained=has_optimized)
            self.begin((), 0)
            engine.step.has_optimized = has_optimized
        self.end(1 if examples is None else examples)
        if self._pause():
            self._begin_next(examples or 0)

    def open(self, has_trained: bool = False) -> None:
        """Open a series, unless one is open. With `has_trained`, its first step has already happened."""
        if not self._loops.has_lone_steps:
            self._loops.begin_lone_steps(has_trained)

    def begin(self, batch: Any, examples: int) -> None:
        """Begin a step, unless one is open."""
        self._engine.world.worker.check()
        self.open()
        if not self._clock.in_step:
            self._engine.begin_step(batch, examples)
        # Only `run.step` knows its examples by the time that gradients are synced.
        if is_own := not isinstance(examples, Guessed):
            self._engine.expect_equal_steps()
        self._engine.step.weighs_ranks_equally = is_own

    def end(self, examples: int) -> None:
        self._engine.step.examples = examples
        self._engine.end_lone_step()

    def resume(self) -> None:
        """Open the series again, for a script that goes on from its checkpoint at once."""
        self.open()
        if self._engine.stopper.is_reached():
            self._loops.end_lone_steps()
        else:
            self._begin_next(0)

    def save(self) -> None:
        """Serve `run.save`: at once before a step's first pass, and otherwise when the step ends."""
        engine, is_empty = self._engine, self._is_empty()
        if is_empty:
            engine.drop_step()
        engine.save_on_request()
        if is_empty:
            self._begin_next(engine.step.examples)

    def _begin_next(self, examples: int) -> None:
        self.begin((), examples)
        self._nodes = nodes_made()

    def _is_empty(self) -> bool:
        """Say whether a step is open only because the last one has ended, and nothing has trained in it."""
        is_open = self._clock.in_step and self.is_between_calls
        return is_open and not self._engine.step.has_optimized and nodes_made() == self._nodes

    def _pause(self, may_save: bool = True, is_in_run_step: bool = False) -> bool:
        """Save or stop between two steps, if that is due. Return whether training goes on."""
        if stops := self._engine.between_lone_steps(may_save, is_in_run_step):
            self._loops.end_lone_steps()
        return not stops
