"""The loops behind `run.epochs` and `run.batches`, which drive the engine."""

import dis
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import partial
from types import CodeType, FrameType
from typing import Any

from paceline.data.batch import BatchCopier
from paceline.data.inspection import Collate, Count
from paceline.errors import PacelineError
from paceline.records.findings import Findings
from paceline.train.engine import Engine
from paceline.train.resume.loop_wrappers import LoopWrappers

_EPOCHS, _BATCHES, _LONE_STEPS = "run.epochs", "run.batches", "lone steps"

# A frame's code, and the offset of its current instruction.
_Place = tuple[CodeType, int]
# The script's code and line that ask for a batch, after those of any generators in between.
_Lines = tuple[tuple[CodeType, int], ...]


@dataclass(eq=False)
class _Scope:
    """One loop of the script's that has begun and not yet ended."""

    kind: str
    # Where the script first asked it for an item.
    asked_at: _Place | None = None
    # The number of a run.epochs.
    number: int = 0
    is_abandoned: bool = False
    # Whether these lone steps are a resumed `run.batches`, which gives batches again.
    is_replayed: bool = False


class Batches:
    """What `run.batches` returns: a generator that also has a length, if its source has one."""

    def __init__(
        self,
        start: Callable[[LoopWrappers], Generator[Any, None, None]],
        steps: Callable[[], int | None],
        findings: Findings,
        is_replaying: bool,
    ) -> None:
        self._wrappers = LoopWrappers(findings)
        self._batches, self._steps = start(self._wrappers), steps
        self._wrappers.iterators = weakref.ref(self), weakref.ref(self._batches)
        self._may_resume, self._is_catching_up = is_replaying, False

    def __iter__(self) -> Iterator[Any]:
        return self if self._may_resume else self._batches

    def __next__(self) -> Any:
        if self._is_catching_up:
            return None
        batch = next(self._batches)
        if self._may_resume:
            # An enumerate can only be moved on by giving it items, which the script never sees.
            self._may_resume, self._is_catching_up = False, True
            for wrapper in self._wrappers.enumerates_to_advance():
                next(wrapper)
            self._is_catching_up = False
        return batch

    def __len__(self) -> int:
        if (steps := self._steps()) is None:
            raise TypeError("This run.batches has no len(), because its source has none.")
        return steps

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        self._batches.close()


class Loops:
    """Keeps the stack of the script's open loops, and ends each in the engine however it is left."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._scopes: list[_Scope] = []
        self._is_ending = False
        # Where the script was when it last dropped a loop's iterator.
        self._dropped_at: _Place | None = None
        # The lines that asked the last `run.batches` for its batches until it ran out. If other lines ask the
        # next one for its first batch, and these for its second, the script has caught StopIteration.
        self._ran_out_at: _Lines | None = None
        # The lines of loops that have been found to have no wrapper, which saves searching again.
        self._unwrapped: set[_Lines] = set()

    @property
    def is_open(self) -> bool:
        return any(not scope.is_abandoned and scope.kind != _LONE_STEPS for scope in self._scopes)

    @property
    def is_in_epoch(self) -> bool:
        return any(scope.kind == _BATCHES for scope in self._scopes)

    @property
    def has_lone_steps(self) -> bool:
        return bool(self._scopes) and self._scopes[-1].kind == _LONE_STEPS

    @property
    def gives_batches_again(self) -> bool:
        """Whether a resumed script is inside a `run.batches` that had finished."""
        return self.has_lone_steps and self._scopes[-1].is_replayed

    def epochs(self, count: int) -> Iterator[int]:
        self._end_open_loops()
        number, first = self._engine.enter_epochs_loop()
        self._scopes.append(scope := _Scope(_EPOCHS, _place_of(sys._getframe(1)), number))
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

    def batches(self, source: Any, collate: Collate, count: Count) -> Batches:
        engine, start = self._engine, partial(self._batches, source, collate, count)
        steps = partial(engine.sources.steps, source)
        return Batches(start, steps, engine.world.worker.findings, engine.checkpoints.is_replaying)

    def begin_lone_steps(self, has_trained: bool) -> None:
        """Open a series of lone steps. With `has_trained`, the first has already happened."""
        self._scopes.append(_Scope(_LONE_STEPS))
        self._engine.begin_lone_steps(has_trained)

    def end_lone_steps(self) -> None:
        self._end(self._scopes[-1], left_early=False)

    def was_ended_by(self, error: BaseException) -> bool:
        """Say whether it was this error, and no `break`, that dropped a loop, as one from `zip` can."""
        raised_at, traceback = set(), error.__traceback__
        while traceback:
            raised_at.add((traceback.tb_frame.f_code, traceback.tb_lasti))
            traceback = traceback.tb_next
        return self._dropped_at in raised_at

    def _batches(
        self, source: Any, collate: Collate, count: Count, wrappers: LoopWrappers
    ) -> Generator[Any, None, None]:
        engine = self._engine
        self._end_open_loops()
        for earlier in [scope for scope in self._scopes if scope.kind == _BATCHES]:
            self._end(earlier, left_early=True)
        had_finished, replayed = engine.enter_batches_loop(source)
        try:
            if replayed is not None:
                yield from self._replay(source, collate, count, replayed)
        finally:
            if had_finished:
                engine.skip_epoch(source)
        ran_out_at, self._ran_out_at, first_lines = self._ran_out_at, None, _asking_lines()
        if had_finished:
            self._ran_out_at = first_lines
            return
        epoch, is_restart = engine.open_epoch(source, collate, count), False
        self._scopes.append(scope := _Scope(_BATCHES, _place_of(next(_asking_frames(), None))))
        wrappers.begin([*_asking_frames()][:-1], first_lines in self._unwrapped)
        try:
            engine.begin_epoch(epoch, wrappers)
            while (counted := engine.next_batch(epoch)) is not None:
                engine.begin_step(*counted)
                # No reference stays here, so the batch lives only as long as the script keeps it.
                held, counted = [engine.move_to_device(epoch, counted[0])], None
                yield held.pop()
                self._require_open(scope)
                if ran_out_at and (is_restart := first_lines != ran_out_at == _asking_lines()):
                    engine.note_restart()
                ran_out_at = None
                engine.end_step()
        except BaseException as error:
            self._abandon(scope, error)
            raise
        finally:
            if wrappers.are_absent:
                self._unwrapped.add(first_lines)
        if (last_lines := _asking_lines()) == first_lines or is_restart:
            self._ran_out_at = last_lines
        self._end(scope, left_early=not epoch.has_run_out)
        engine.after_loop(epoch, is_outermost=not self._scopes)

    def _replay(self, source: Any, collate: Collate, count: Count, most: int) -> Iterator[Any]:
        """Give a resumed script batches that it has had before, as lone steps that the resume will undo."""
        engine = self._engine
        self._scopes.append(_Scope(_LONE_STEPS, is_replayed=True))
        engine.begin_lone_steps(has_trained=False)
        batches = engine.open_for_replay(source, collate, count)
        copier = BatchCopier(engine.world.device, source)
        try:
            for batch, examples in itertools.islice(iter(batches.take, None), most):
                engine.world.worker.check()
                engine.begin_step(batch, examples)
                try:
                    yield copier.move(batch)
                except BaseException:
                    engine.drop_step()
                    raise
                engine.end_lone_step()
        finally:
            engine.sources.close(batches)
        self._end_open_loops()

    def _end_open_loops(self) -> None:
        """End what cannot stay open when a loop begins. Lone steps lead into it with no closing sync."""
        self.end_abandoned()
        if self.has_lone_steps:
            self._leave_lone_steps(self._scopes.pop())

    def _leave_lone_steps(self, scope: _Scope) -> None:
        is_last = not self._scopes and self._is_ending
        self._engine.end_lone_steps(is_last, scope.is_replayed)

    def end_abandoned(self) -> None:
        """End the loops that the script has left. Every call that involves other ranks does this first."""
        if scope := next((scope for scope in self._scopes if scope.is_abandoned), None):
            self._end(scope, left_early=True)

    def end_all(self) -> None:
        self._is_ending = True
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
        if scope.kind == _BATCHES:
            self._engine.abandon_step()
        caller = sys._getframe(1).f_back
        if isinstance(cause, GeneratorExit) and _left_by_statement(caller, scope.asked_at):
            self._dropped_at = _place_of(caller)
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
        if scope.kind == _BATCHES:
            self._engine.end_epoch(left_early, is_outermost=not self._scopes)
        elif scope.kind == _LONE_STEPS:
            self._leave_lone_steps(scope)
        else:
            self._engine.leave_epochs_loop(scope.number, left_early, is_outermost=not self._scopes)
        if not self._scopes:
            self._engine.finish()


def _asking_frames() -> Iterator[FrameType]:
    """Yield the frames that ask for a batch: any generators', such as tqdm's, and then the script's."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals is globals():
        frame = frame.f_back
    while frame is not None:
        yield frame
        frame = frame.f_back if frame.f_code.co_flags & inspect.CO_GENERATOR else None


def _asking_lines() -> _Lines:
    return tuple((frame.f_code, frame.f_lineno) for frame in _asking_frames())


def _place_of(frame: FrameType | None) -> _Place | None:
    return (frame.f_code, frame.f_lasti) if frame else None


def _left_by_statement(frame: FrameType | None, asked_at: _Place | None) -> bool:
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
    # A wrapper such as islice that has had enough drops it within the loop's own FOR_ITER. In that of an
    # inner loop, it is dropped because that loop's iterator has raised.
    is_own_loop = instruction == "FOR_ITER" and not wrapped and _place_of(frame) == asked_at
    return instruction in ("POP_TOP", "POP_ITER") or is_own_loop
