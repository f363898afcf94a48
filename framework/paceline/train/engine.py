"""The engine: the whole order of events in training, on one page.

A driver, such as the loops in loop.py, calls

    open_epoch, begin_epoch,  then for each batch: next_batch, begin_step, move_to_device,
                              (the script's code), end_step
    end_epoch
    finish,                   when the outermost loop has ended

`run.epochs` adds enter_epochs_loop, next_epoch and leave_epochs_loop around these, which only serve
checkpoints and stopping. Before open_epoch comes enter_batches_loop, and then skip_epoch in place of the
rest if a resumed run had finished that loop.

A step outside `run.batches` is a lone step. For those, lone_steps.py calls

    begin_lone_steps,  then for each step: begin_step, (the script's code), end_lone_step, between_lone_steps
    end_lone_steps,    and then finish as above

The script may call `optimizer.step()` itself, so what surrounds that call is in hooks on the optimizer.
runtime/attach.py registers them, and they run in this order:

    before the update:  note the memory phase, compare FSDP's gradients, check the loop, review the budget,
                        swap in this rank's shard
    after the update:   all-gather the shards, note the memory phase and the new weights, mark the step as
                        trained, raise if the gradients were not synced, check the schedulers and the loop
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from paceline.data.batch import BatchCopier, tensors_of
from paceline.data.inspection import Collate, Count
from paceline.data.iterators import EpochIterator
from paceline.data.loading import Counted
from paceline.data.sources import Sources
from paceline.distributed.group import Group
from paceline.errors import PacelineError
from paceline.sync.clock import Clock
from paceline.sync.coordinator import CheckIn, Coordinator, Op
from paceline.sync.engine import SyncEngine
from paceline.sync.watches import SwapWatch
from paceline.train.balance import ComputeTimer
from paceline.train.hooks import (
    BalanceHook,
    BudgetHook,
    CheckpointHook,
    FsdpHook,
    MemoryHook,
    ProgressHook,
    ReportHook,
    ShardingHook,
    TrialHook,
)
from paceline.train.loop_checks import LoopChecks
from paceline.train.resume.loop_wrappers import LoopWrappers
from paceline.train.step.state import StepState
from paceline.train.stopping import Stopper

log = logging.getLogger(__name__)

_PARTED = (
    "The ranks' weights had changed apart outside run.batches and run.step, so they were averaged once. "
    "To train with syncs, attach the optimizer, and call run.end_step() after each step."
)
_UNEVEN = (
    "Rank {} left its loop after {} steps, but others trained on without it until step {}. To end training "
    "from one rank, call run.stop(), and loop while not run.stopped."
)
_NO_BALANCE = (
    "sync.balance has no effect on steps outside run.batches, whose batches the script makes itself."
)
_MOST_EPOCHS_AFTER_STOP = 2000


@dataclass
class Epoch:
    """One `run.batches` loop."""

    batches: EpochIterator
    copier: BatchCopier
    first_step: int
    is_resumed: bool
    has_run_out: bool = False


@dataclass(kw_only=True)
class Engine:
    """Tells each part of a run, in a fixed order, that a step or an epoch has begun or ended."""

    world: Group
    clock: Clock
    coordinator: Coordinator
    sync: SyncEngine
    sources: Sources
    stopper: Stopper
    step: StepState
    checks: LoopChecks
    timer: ComputeTimer
    sharding: ShardingHook
    fsdp: FsdpHook | None
    balancer: BalanceHook | None
    checkpoints: CheckpointHook
    memory: MemoryHook
    budget: BudgetHook | None
    trial: TrialHook | None
    progress: ProgressHook
    report: ReportHook
    # Whether the loops have ended, so that every rank holds the consensus model with nothing pending.
    is_finished: bool = field(default=False, init=False)
    # During lone steps, it sees whether the script replaces the weights after the last.
    _lone_swaps: SwapWatch = field(init=False)
    # Whether the script had set the weights itself before the present lone steps.
    _had_set_weights: bool = field(default=False, init=False)
    _epochs_after_stop: int = field(default=0, init=False)
    # What the script has last given to `run.epochs`.
    _epochs: int | None = field(default=None, init=False)

    def enter_batches_loop(self, source: Any) -> tuple[bool, int | None]:
        """Say whether a resumed run had finished this `run.batches`, and the most batches that it replays."""
        return self.checkpoints.enter_batches_loop(source)

    def skip_epoch(self, source: Any) -> None:
        self.checkpoints.skip_epoch(source)

    def open_epoch(self, source: Any, collate: Collate, count: Count) -> Epoch:
        """Shard a source for one epoch."""
        self.checks.warn_of_uncounted_steps()
        self.sync.begin_epoch()
        self.clock.begin_epoch()
        remaining = self.checkpoints.remaining_batches
        all_gather = partial(self.coordinator.all_gather, Op.BEGIN_EPOCH)
        batches = self.sources.for_training(
            source, collate, count, self.clock.epochs - 1, all_gather, remaining
        )
        if self.trial:
            batches.batches = self.trial.replace_batches(batches.batches, source)
        self._refuse_endless_epochs()
        self.step.has_own_count = count is not None
        return Epoch(batches, BatchCopier(self.world.device, source), self.clock.global_step, bool(remaining))

    def open_for_replay(self, source: Any, collate: Collate, count: Count) -> EpochIterator:
        """Shard a source from its start, for batches that a resumed script takes again as lone steps."""
        all_gather = partial(self.coordinator.all_gather, Op.BEGIN_EPOCH)
        return self.sources.for_training(source, collate, count, self.clock.epochs, all_gather, None)

    def begin_epoch(self, epoch: Epoch, wrappers: LoopWrappers) -> None:
        self.is_finished = self.step.weighs_ranks_equally = False
        steps = self.sources.steps(epoch.batches.source)
        self.sync.expect_steps(steps)
        self._advise(steps and self._epochs and steps * self._epochs)
        self.progress.begin_epoch(steps, epoch.batches.taken)
        self.step.throughput.begin_epoch()
        owes_sync = self.checkpoints.begin_epoch(epoch.batches, wrappers)
        if self.balancer:
            self.balancer.begin_epoch()
        if owes_sync:
            self._sync_if_due()

    def next_batch(self, epoch: Epoch) -> Counted | None:
        """Return the next batch and its examples, after any checkpoint that is due, or None at the end."""
        self.world.worker.check()
        if self.stopper.is_reached() or self.coordinator.is_past_a_break():
            return None
        self.checkpoints.before_batch(
            goes_on=not epoch.batches.is_over() or bool(self.fsdp and self.fsdp.go_on)
        )
        if not self.memory.is_early:
            self.timer.begin()
        counted = self.fsdp.take(epoch.batches) if self.fsdp else epoch.batches.take()
        epoch.has_run_out = counted is None and epoch.batches.has_run_out
        return counted

    def begin_step(self, batch: Any, examples: int) -> None:
        self.step.begin(examples, is_warm=not self.memory.is_early)
        if self.step.splits_batches or self.sync.gradients or self.fsdp:
            self.step.compare_count(batch)
        self.clock.begin_step(self.stopper.closes_queue())
        if self.clock.in_lone_steps:
            self._lone_swaps.end_step()
        else:
            self.checkpoints.begin_step()
        if self.checkpoints.is_replaying:
            self.clock.hold_schedulers()
        self.sharding.begin_step()
        self.memory.begin_step(self.clock.steps, tensors_of(batch))
        if self.budget:
            self.budget.begin_step(tensors_of(batch), examples)

    def move_to_device(self, epoch: Epoch, batch: Any) -> Any:
        """Return the batch as the script gets it."""
        batch = epoch.copier.move(batch)
        if epoch.batches.taken == 1:
            self.checks.note_first_batch(batch)
        return batch

    def note_restart(self) -> None:
        """Note that the script has begun this epoch by catching the last one's StopIteration."""
        self.checkpoints.note_restart()

    def end_step(self) -> None:
        """Count the step, and sync if that is due."""
        self.timer.end(self.step.examples)
        has_trained = self.step.has_trained
        self._end_step(finished=True)
        if self.balancer and not (self.clock.in_lone_steps or self.checkpoints.is_replaying):
            self.balancer.after_step(has_trained)
        if self.trial:
            self.trial.after_step()

    def end_epoch(self, left_early: bool, is_outermost: bool) -> None:
        """Take part in the other ranks' syncs until their batches have run out too."""
        was_in_step = self.clock.in_step
        self.timer.cancel()
        join = partial(self._join_the_others, left_early)
        global_step = self.sync.loaded.across_last_syncs(was_in_step, join)
        self.sources.end_epoch(self.world.all_gather)
        self.checkpoints.end_batches(was_in_step, is_outermost)
        self.clock.end_epoch(global_step)
        self.sync.end_epoch()
        if not is_outermost:  # Otherwise `finish` follows, before the script can set any weight.
            self.sync.loaded.end_epoch()
        self.checkpoints.end_epoch()
        self._stop_measuring()

    def begin_lone_steps(self, has_trained: bool) -> None:
        """Begin a series. With `has_trained`, an optimizer has already taken its first step."""
        self.is_finished = False
        if self.sources.shares and not self.checkpoints.is_replaying:
            self.world.worker.findings.warn("unused_setting", _NO_BALANCE, "sync.balance", on_all_ranks=True)
        self._had_set_weights = self.checks.before_lone_steps(has_trained)
        self.clock.begin_epoch(has_batches=False)
        # A gradient scaler may have skipped that step on some ranks only.
        trained, by_rank = zip(
            *self.coordinator.all_gather(Op.BEGIN_EPOCH, (has_trained, self._had_set_weights)), strict=True
        )
        self.sync.begin_lone_steps(any(trained), by_rank)
        self._advise(None)
        self._lone_swaps = SwapWatch(self.sync.replica)
        self.progress.begin_epoch(None, 0)
        self.step.throughput.begin_epoch()

    def expect_equal_steps(self) -> None:
        """Let the series' gradient steps become steady, since its ranks should take equally many."""
        self.sync.expect_steps(sys.maxsize)

    def end_lone_step(self) -> None:
        self.clock.count_lone_step()
        self.end_step()
        self._lone_swaps.note()
        self.checkpoints.end_lone_step()

    def between_lone_steps(self, may_save: bool, is_in_run_step: bool) -> bool:
        """Take a checkpoint if one is due, and say whether training has just come to a stop."""
        with self._noting_a_resume():
            self.checkpoints.reach_lone_step(self._had_set_weights)
        if self.coordinator.stop_is_agreed or self.checkpoints.is_replaying:
            return False
        if (stops := self.stopper.is_reached()) or may_save:
            self.checkpoints.between_lone_steps(stops, is_in_run_step)
        return stops

    def save_on_request(self) -> None:
        with self._noting_a_resume():
            self.checkpoints.request()

    def end_lone_steps(self, is_last: bool, is_replayed: bool) -> None:
        """End the series, which may be a replayed `run.batches`. With `is_last`, the run is about to end."""
        if self.clock.in_step and self.step.has_optimized:
            self.end_lone_step()  # The script has left its loop before `run.end_step`.
        elif self.clock.in_step:
            self.drop_step()
        self.sync.replica.refresh()
        has_replaced = self._lone_swaps.has_replaced()
        steps = self.clock.steps
        global_step = self._join_the_others(left_early=False)
        if self.step.weighs_ranks_equally and steps < global_step:
            self.world.worker.findings.warn(
                "uneven_steps", _UNEVEN.format(self.world.rank, steps, global_step)
            )
        if is_last:
            self.checkpoints.after_lone_steps(has_replaced)
        self.clock.end_epoch(global_step)
        if any(by_rank := self.world.all_gather(has_replaced)):
            self.sync.loaded.restart_whole(by_rank)
        self.sync.end_epoch()
        self._stop_measuring()
        if is_replayed:
            self.checkpoints.end_replayed_batches()

    def drop_step(self) -> None:
        """End a lone step that has raised or was never taken, without counting it."""
        self.clock.end_step(finished=False)
        self.memory.end_step()

    def abandon_step(self) -> None:
        """Stop measuring a step that the script has left. This waits for no other rank, and never raises."""
        self.memory.end_step()

    def enter_epochs_loop(self) -> tuple[int, int | None]:
        """Begin a `run.epochs`. Return its number, and its first epoch or None if it had been left."""
        self.is_finished = False
        return self.checkpoints.enter_epochs_loop()

    def next_epoch(self, number: int, epoch: int, count: int) -> bool:
        """Take a checkpoint if one is due before this epoch, and say whether the epoch is to run."""
        self.checkpoints.next_epoch(number, epoch, is_past_end=epoch >= count)
        self.sources.epochs.scripts_epoch, self._epochs = epoch, count
        if goes_on := epoch < count and not self.coordinator.stop_is_agreed:
            self.progress.show_epoch(epoch, count)
        return goes_on

    def leave_epochs_loop(self, number: int, left_early: bool, is_outermost: bool) -> None:
        self.sources.epochs.scripts_epoch = None
        self.checkpoints.leave_epochs_loop(number, left_early, is_outermost)

    def finish(self) -> None:
        """Leave every rank with the consensus model, unless a resumed script has yet to reach its place."""
        if not self.checkpoints.is_replaying:
            self.sync.finish()
            self.average_if_diverged(Op.FINISH)
            # From here on, the model is written even if the run fails, so no collective may be pending.
            self.world.worker.synchronize()
            self.world.barrier()
            self.progress.close()
            self.is_finished = True

    def average_if_diverged(self, op: str) -> None:
        """Give ranks that have parted where no step was counted their mean."""
        self.checks.warn_of_uncounted_steps()
        if self.sync.average_if_diverged(op) and self.checks.may_have_trained_unseen():
            self.world.worker.findings.warn("uncounted_step", _PARTED, on_all_ranks=True)

    def after_loop(self, epoch: Epoch | None, is_outermost: bool) -> None:
        """Report an epoch that had no batch, and end a trial, after a loop that has run to its end."""
        if (
            epoch
            and epoch.has_run_out
            and not epoch.is_resumed
            and self.clock.global_step == epoch.first_step
        ):
            self._report_empty_epoch()
        if self.trial and is_outermost:
            self.trial.after_training()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Count a block's time and memory as an evaluation's."""
        self.timer.cancel()
        with (
            self.step.throughput.evaluating(),
            self.memory.evaluating(),
            self.checks.pausing(),
            self.sync.fsdp.evaluating() if self.sync.fsdp else nullcontext(),
        ):
            yield

    def sync_now(self) -> None:
        was_finished, self.is_finished = self.is_finished, False
        self.sync.sync_now()
        if was_finished:
            self.world.worker.synchronize()
            self.is_finished = True

    def _advise(self, loops_steps: int | None) -> None:
        if not self.clock.global_step:
            self.sync.advise(min(filter(None, (loops_steps, self.stopper.max_steps)), default=None))

    def _end_step(self, finished: bool) -> None:
        if not self.clock.in_lone_steps:
            self.checkpoints.end_step()
        scheduler_steps, period, trained = self.clock.scheduler_steps, self.sync.period, self.step.has_trained
        try:
            if self.budget:
                self.budget.end_step()
            self.clock.end_step(finished)
            self.step.end(finished)
            self.world.worker.show_progress()
            self.sync.end_step(finished, trained, self.step.examples)
            if finished:
                with period.timing(self.clock.global_step, trained) if period.is_probing else nullcontext():
                    self.checks.end_step(has_synced=self._sync_if_due())
        finally:
            self.memory.end_step(self.step.has_optimized)
        if finished:
            self.step.throughput.end_step(self.step.examples, self.step.is_typical)
            self.progress.advance(scheduler_steps)
            self.report.after_step()

    @contextmanager
    def _noting_a_resume(self) -> Iterator[None]:
        """Surround a call that may restore the weights, which then must not pass for the script's own."""
        was_replaying = self.checkpoints.is_replaying
        yield
        if was_replaying and self.clock.in_lone_steps:
            self._lone_swaps.note()

    def _sync_if_due(self) -> bool:
        """Return whether a rule has moved the weights, as an asynchronous one does without a check-in."""
        syncs, was_in_lockstep = self.sync.counters.syncs, self.sync.is_in_lockstep
        if is_due := self.sync.advance():
            self.sync.sync(self._check_in(Op.PERIODIC_SYNC))
        return not was_in_lockstep and (is_due or self.sync.counters.syncs > syncs)

    def _join_the_others(self, left_early: bool) -> int:
        """Take part in syncs until no rank has a step left, and return the furthest rank's global step."""
        if self.clock.in_step:
            # A step that `break` has cut short counts if an optimizer stepped in it.
            self._end_step(finished=self.step.has_optimized)
        if left_early:
            self.coordinator.announce_break()
        check_in = self._check_in(Op.IDLE, left_early, is_thorough=True)
        while check_in.op != Op.IDLE:
            self.sync.sync(check_in)
            check_in = self._check_in(Op.IDLE, left_early)
        return check_in.global_step

    def _stop_measuring(self) -> None:
        self.step.throughput.end_epoch()
        self.memory.end_epoch(self.clock.steps)
        self.checks.end_epoch()

    def _check_in(self, op: str, left_early: bool = False, is_thorough: bool = False) -> CheckIn:
        """Check in, and first take any checkpoint for which another rank has come."""
        while (check_in := self.sync.check_in(op, left_early, is_thorough)).op == Op.SAVE:
            self.checkpoints.save_between_steps(owes_sync=op == Op.PERIODIC_SYNC)
        return check_in

    def _refuse_endless_epochs(self) -> None:
        self._epochs_after_stop += self.coordinator.stop_is_agreed
        if self._epochs_after_stop > _MOST_EPOCHS_AFTER_STOP:
            raise PacelineError(
                "Training has stopped, but the script keeps starting epochs, which give no batches. "
                "Loop with run.epochs, or leave your own loop when run.stopped is true."
            )

    def _report_empty_epoch(self) -> None:
        if self.clock.global_step == 0:
            raise PacelineError(
                "The source is empty: it gave no rank a batch. Check its path and any filter."
            )
        if self.world.rank == 0:
            log.warning(
                "This epoch gave no rank a batch. A generator runs out, so make a new one for each epoch."
            )
