"""The protocols of the engine's hooks."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor

from paceline.data.iterators import EpochIterator
from paceline.data.loading import Counted
from paceline.data.resuming import RemainingBatches
from paceline.train.resume.loop_wrappers import LoopWrappers


class CheckpointHook(Protocol):
    """Takes checkpoints where the engine allows one, and steers a resumed script back to the saved place."""

    @property
    def is_replaying(self) -> bool:
        """Whether a resumed script is still on its way to the saved place."""

    @property
    def remaining_batches(self) -> RemainingBatches | None:
        """What is left of the interrupted epoch, while the script is on its way there."""

    def enter_epochs_loop(self) -> tuple[int, int | None]:
        """Begin a `run.epochs`. Return its number, and its first epoch or None if it had been left."""

    def next_epoch(self, number: int, epoch: int, is_past_end: bool) -> None: ...

    def leave_epochs_loop(self, number: int, left_early: bool, is_outermost: bool) -> None: ...

    def enter_batches_loop(self, source: Any) -> tuple[bool, int | None]:
        """Say whether this `run.batches` had finished before a resumed checkpoint, and what it replays.

        That is the most batches that this rank gives again as lone steps, or None if no rank gives any.
        """

    def end_replayed_batches(self) -> None: ...

    def skip_epoch(self, source: Any) -> None:
        """Pass over a `run.batches` that had finished."""

    def begin_epoch(self, batches: EpochIterator, wrappers: LoopWrappers) -> bool:
        """Begin the loop, and say whether it resumes a step whose sync had yet to run."""

    def note_restart(self) -> None:
        """Note that the script has begun this loop by catching the last one's StopIteration."""

    def before_batch(self, goes_on: bool) -> None:
        """Save, if a checkpoint is due between two steps and the epoch may have another."""

    def begin_step(self) -> None: ...

    def end_step(self) -> None: ...

    def save_between_steps(self, owes_sync: bool) -> None:
        """Save now, as the ranks have agreed."""

    def end_batches(self, was_left: bool, is_outermost: bool) -> None:
        """Save, if one is wanted now that no rank has a batch left."""

    def end_epoch(self) -> None: ...

    def end_lone_step(self) -> None: ...

    def reach_lone_step(self, had_set_weights: bool) -> None:
        """Note the place after a lone step, which may be the saved one."""

    def between_lone_steps(self, stops: bool, is_in_run_step: bool) -> None:
        """Save, if a checkpoint is due or training stops."""

    def after_lone_steps(self, has_replaced: bool) -> None:
        """Save at the end of the run, if the script has changed nothing since its last lone step."""

    def request(self) -> None:
        """Serve `run.save()`."""


class MemoryHook(Protocol):
    """Measures memory, by step and by phase."""

    @property
    def is_early(self) -> bool:
        """Whether the next step is one of the first, which are measured closely and so are slow."""

    def begin_step(self, step: int, batch: Iterable[Tensor]) -> None: ...

    def end_step(self, stepped: bool = False) -> None:
        """End the step, if one is open. It never raises."""

    def end_epoch(self, steps: int) -> None: ...

    def evaluating(self) -> AbstractContextManager[None]: ...


class ShardingHook(Protocol):
    """Steps each optimizer on this rank's shard."""

    def begin_step(self) -> None: ...


class FsdpHook(Protocol):
    """Gives the ranks that share a model under FSDP equally many batches."""

    @property
    def go_on(self) -> bool:
        """Whether any of those ranks may have another batch in this epoch."""

    def take(self, batches: EpochIterator) -> Counted | None: ...


class BalanceHook(Protocol):
    """Changes the ranks' shares of a step's examples, for `sync.balance=auto`."""

    def begin_epoch(self) -> None: ...

    def after_step(self, has_trained: bool) -> None: ...


class BudgetHook(Protocol):
    """Keeps a step under `memory.budget`."""

    def begin_step(self, batch: Iterable[Tensor], examples: int) -> None: ...

    def end_step(self) -> None: ...


class TrialHook(Protocol):
    """Turns a run into a short measurement. Each method may end the process with `SystemExit`."""

    def replace_batches(self, batches: Iterator[Counted], source: Any) -> Iterator[Counted]: ...

    def require_no_batches(self) -> None:
        """Raise if the trial has to choose the batches, which a loop with `run.end_step` makes itself."""

    def after_step(self) -> None: ...

    def after_training(self) -> None: ...


class ProgressHook(Protocol):
    """Shows people how far training has come."""

    def show_epoch(self, epoch: int, count: int) -> None: ...

    def begin_epoch(self, total: int | None, done: int) -> None: ...

    def advance(self, steps: int) -> None: ...

    def show_scores(self, step: int, scores: Mapping[str, float]) -> None: ...

    def close(self) -> None: ...


class ReportHook(Protocol):
    """Keeps the run's live report up to date."""

    def after_step(self) -> None: ...
