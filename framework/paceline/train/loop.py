"""The generators behind `run.epochs` and `run.batches`, which drive the engine."""

import dis
import inspect
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from paceline.data.inspection import Collate
from paceline.errors import PacelineError
from paceline.train.engine import Engine


@dataclass(eq=False)
class _Scope:
    """One loop of the script's that has begun and not yet ended."""

    # The number of a run.epochs, or None for a run.batches.
    number: int | None
    is_abandoned: bool = False


class Loops:
    """Keeps the stack of the script's open loops, and ends each in the engine however it is left."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._scopes: list[_Scope] = []

    @property
    def is_open(self) -> bool:
        return any(not scope.is_abandoned for scope in self._scopes)

    @property
    def is_in_epoch(self) -> bool:
        return any(scope.number is None for scope in self._scopes)

    def epochs(self, count: int) -> Iterator[int]:
        self.end_abandoned()
        number, first = self._engine.enter_epochs_loop()
        self._scopes.append(scope := _Scope(number))
        try:
            for epoch in () if first is None else itertools.count(first):
                self._end_inside(scope)
                if not self._engine.next_epoch(number, epoch, count):
                    break
                yield epoch
                self._require_open(scope)
        except BaseException as error:
            self._abandon(scope, error)
            raise
        self._end(scope, left_early=first is None)
        self._engine.after_loop(None, is_outermost=not self._scopes)

    def batches(self, source: Any, collate: Collate) -> Iterator[Any]:
        engine = self._engine
        self.end_abandoned()
        for earlier in [scope for scope in self._scopes if scope.number is None]:
            self._end(earlier, left_early=True)
        if (epoch := engine.open_epoch(source, collate)) is None:
            return
        self._scopes.append(scope := _Scope(None))
        try:
            engine.begin_epoch(epoch)
            while (counted := engine.next_batch(epoch)) is not None:
                engine.begin_step(*counted)
                # No reference stays here, so the batch lives only as long as the script keeps it.
                held, counted = [epoch.copier.move(counted[0])], None
                yield held.pop()
                self._require_open(scope)
                engine.end_step()
        except BaseException as error:
            self._abandon(scope, error)
            raise
        self._end(scope, left_early=not epoch.has_run_out)
        engine.after_loop(epoch, is_outermost=not self._scopes)

    def end_abandoned(self) -> None:
        """End the loops that the script has left. Every call that involves other ranks does this first."""
        if scope := next((scope for scope in self._scopes if scope.is_abandoned), None):
            self._end(scope, left_early=True)

    def end_all(self) -> None:
        if self._scopes:
            self._end(self._scopes[0], left_early=True)

    def _require_open(self, scope: _Scope) -> None:
        if scope not in self._scopes:
            raise PacelineError(
                "This loop ended when another run.batches began. Only one runs at a time: "
                "use run.evaluate for held-out data, and zip several sources before passing them in."
            )

    def _abandon(self, scope: _Scope, cause: BaseException) -> None:
        """End a loop at once after `break`. After an exception, waiting for other ranks could hide it."""
        if scope not in self._scopes:
            return
        scope.is_abandoned = True
        if scope.number is None:
            self._engine.abandon_step()
        if isinstance(cause, GeneratorExit) and _left_by_statement(sys._getframe(1).f_back):
            try:
                self.end_abandoned()
            except BaseException as error:
                # Python ignores what a finaliser raises, so the run's next call raises this.
                self._engine.world.worker.fail(error)

    def _end_inside(self, scope: _Scope) -> None:
        while self._scopes[-1] is not scope:
            self._end(self._scopes[-1], left_early=True)

    def _end(self, scope: _Scope, left_early: bool) -> None:
        self._end_inside(scope)
        self._scopes.pop()
        if scope.number is None:
            self._engine.end_epoch(left_early, is_outermost=not self._scopes)
        else:
            self._engine.leave_epochs_loop(scope.number, left_early, is_outermost=not self._scopes)
        if not self._scopes:
            self._engine.finish()


def _left_by_statement(frame: FrameType | None) -> bool:
    """Say whether `break` or `return` dropped the iterator, rather than an exception on its way up.

    A generator is told the same in both cases. But those statements drop it with an instruction that
    cannot raise. Where this cannot tell, the loop is ended by the run's next call instead.
    """
    wrapped = False
    while frame is not None and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame, wrapped = frame.f_back, True
    if frame is None:
        return False
    instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    # A wrapper such as islice that has had enough drops it within FOR_ITER.
    return instruction in ("POP_TOP", "POP_ITER") or (instruction == "FOR_ITER" and not wrapped)
