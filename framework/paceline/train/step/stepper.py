"""Serves `run.step`: forward, backward, gradient sync, clipping, optimizer, scheduler."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from paceline._torch import has_compiled
from paceline.data.batch import Guessed, count_examples, tensors_of
from paceline.data.micro_batches import (
    Split,
    examples_in,
    explaining_batch_norm,
    is_time_major,
    split,
    split_with,
)
from paceline.data.sampler import has_batch_norm, leaves_one
from paceline.distributed.group import Group
from paceline.errors import PacelineError
from paceline.memory.monitor import MemoryMonitor
from paceline.memory.oom import find_oom
from paceline.recompute.budget import STEP_SITE, Budget
from paceline.state import State
from paceline.sync.clock import Clock
from paceline.sync.replica import has_sync_batch_norm
from paceline.tensors import parameters_of
from paceline.train.step.accumulation import (
    LastBackward,
    OomRetry,
    Weight,
    accumulate,
    accumulate_apart,
    as_weight,
    clear_if_weightless,
    is_zero,
    keep_gradients,
    rollback_point,
    split_loss,
    with_weight,
)
from paceline.train.step.fsdp_passes import FsdpPasses
from paceline.train.step.gradient_sync import GradientSync
from paceline.train.step.optimizer_sharding import OptimizerSharding
from paceline.train.step.optimizers import Choice, IdleOptimizers, SpentGradients, as_one, choose
from paceline.train.step.precision import Autocast, Scaler
from paceline.train.step.schedules import Schedulers
from paceline.train.step.split_check import SplitCheck
from paceline.train.step.state import StepState

LossFn = Callable[[Any], Tensor | tuple[Tensor, float | Tensor]]

_USE_FORWARD = "Put the forward pass in `with run.forward():`, or use run.step."
# For an own loop that ignores a setting: its key in the config, and the advice.
_ADVICE = {
    "precision": ("precision", _USE_FORWARD),
    "budget": ("memory.budget", _USE_FORWARD),
    "clip_norm": ("clip_norm", "Only run.step clips; an own loop calls clip_grad_norm_ itself."),
    "micro_batch_size": ("data.micro_batch_size", "Only run.step splits batches."),
}


@dataclass
class StepSettings:
    """The config's keys for a step. `micro_batch_size` shrinks if steps keep running out of memory."""

    precision: str
    clip_norm: float | None
    micro_batch_size: int | None
    budget: float | str | None = None
    is_balanced: bool = False


@dataclass
class _Task:
    """The arguments of one `run.step`."""

    loss_fn: LossFn
    batch: Any
    examples: int | None
    split: Split
    optimizers: list[Optimizer]


@dataclass(kw_only=True, eq=False)
class Stepper:
    """Takes one step on a batch, and gives an own loop the same forward and backward passes."""

    settings: StepSettings
    model: nn.Module
    optimizers: Sequence[Optimizer]
    schedulers: Schedulers
    autocast: Autocast
    scaler: Scaler
    gradient_sync: GradientSync
    sharding: OptimizerSharding
    fsdp: FsdpPasses | None
    retry: OomRetry | None
    # None in a calibration, whose tensors have no values.
    split_check: SplitCheck | None
    budget: Budget | None
    memory: MemoryMonitor
    clock: Clock
    step_state: StepState
    world: Group

    def __post_init__(self) -> None:
        self.examples_in_failed_step: int | None = None
        self.has_run_a_step = False
        self._findings = self.world.worker.findings
        self._idle = IdleOptimizers(self.optimizers, self.model, self._findings)
        self._spent = SpentGradients(self.optimizers)
        # The number of the step in which `step` last stepped each optimizer.
        self._last_stepped: dict[Optimizer, int] = {}
        self._unused = {key for key in _ADVICE if getattr(self.settings, key) not in (None, "fp32")}

    def register_hooks(self) -> list[Any]:
        """Register hooks on the optimizers and schedulers. Return handles, each of which has `remove()`."""
        hooks = [each.register_step_post_hook(self._warn_of_unused_settings) for each in self.optimizers]
        return [
            *hooks,
            *self.schedulers.register_hooks(),
            *self._idle.register_hooks(),
            *self._spent.register_hooks(),
        ]

    def step(self, loss_fn: LossFn, batch: Any, optimizer: Choice, split: Split) -> Tensor:
        """Serve `run.step`."""
        optimizers, size = choose(optimizer, self.optimizers, "step"), self.settings.micro_batch_size
        examples = None
        if split and size:
            examples = sum(count for _, count in split_with(split, batch, size))
        elif size or self.gradient_sync.is_needed or self.fsdp:
            examples = examples_in(batch, self.step_state.examples_now)
        try:
            return self._step(_Task(loss_fn, batch, examples, split, optimizers))
        except (RuntimeError, MemoryError):
            self.examples_in_failed_step = examples or examples_in(batch, self.step_state.examples_now)
            raise

    def forward(self) -> AbstractContextManager[Any]:
        """Serve `run.forward`. Under a budget, each line of the script that calls it has its own plan."""
        self._unused -= {"precision", "budget"}
        self.memory.begin_own_forward()
        context = self.autocast()
        return context if self.budget is None else self.budget.forward(_calling_line(depth=2), context)

    def backward(self, loss: Any, optimizer: Choice, weight: Any) -> None:
        """Serve `run.backward`."""
        self.sharding.require_run_step()
        optimizers, (loss, weight) = choose(optimizer, self.optimizers, "backward"), with_weight(loss, weight)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise PacelineError("run.backward needs the loss as a scalar tensor. Take its mean first.")
        if self.fsdp:
            self.fsdp.backward(loss, weight, self._backward)
            self.sync_gradients(optimizers, None)
        elif self.syncs_during_backward(optimizers):
            self.schedulers.note_own_loop(optimizers[0])
            self._backward_with_sync(
                optimizers[0], self.gradient_sync.take_examples(optimizers[0]), loss, weight
            )
        else:
            self._backward_before_sync(optimizers, loss, weight)
            self.sync_gradients(optimizers, weight)

    def sync_gradients(self, optimizer: Choice, weight: Any) -> None:
        """Serve `run.sync_gradients`."""
        self.sharding.require_run_step()
        if self.fsdp and weight is not None:
            raise PacelineError(
                "FSDP has averaged the gradients during backward, so run.sync_gradients is too late for a "
                "weight. Call run.backward(loss, weight=...), or return (loss, weight) to run.step."
            )
        for each in choose(optimizer, self.optimizers, "sync_gradients"):
            self.schedulers.note_own_loop(each)
            self.gradient_sync.on_request(each, as_weight(weight))

    def syncs_during_backward(self, optimizers: list[Optimizer]) -> bool:
        """Say whether the gradients of these optimizers can be synced while backward runs."""
        # A retry must find nothing sent, and a budget's plan has no place for a transfer's ops.
        may_send = self.sharding.frees_gradients or (self.retry is None and self.budget is None)
        return may_send and len(optimizers) == 1 and self.gradient_sync.is_needed

    def finish(self, was_stopped: bool) -> None:
        """Give the warnings that only the end of the run can show."""
        self._idle.at_end(was_stopped)
        self.schedulers.warn_of_wrong_steps()

    def spent_parameters(self) -> list[Tensor]:
        """Return those whose gradients the latest `run.step` has used. Others may be accumulating."""
        latest = [optimizer for optimizer, then in self._last_stepped.items() if then == self._step_number()]
        return [parameter for optimizer in latest for parameter in parameters_of(optimizer)]

    def parameters_with_spent_gradients(self) -> list[Tensor]:
        """Return `spent_parameters`, and those whose gradients an own loop has used and will clear."""
        return self.spent_parameters() + [
            each for one in self._spent.optimizers() for each in parameters_of(one)
        ]

    def state_dict(self) -> dict[str, Any]:
        return self.gradient_sync.state_dict() | {
            "micro_batch_size": self.settings.micro_batch_size if self.retry else None,
            "scaler": self.scaler.state_dict(),
            "schedulers": self.schedulers.state_dict(),
            **self._idle.state_dict(),
            **(self.split_check.state_dict() if self.split_check else {"splits": {}}),
        }

    def load_state_dict(self, state: State) -> None:
        self.gradient_sync.load_state_dict(state)
        if self.retry and state["micro_batch_size"]:
            self.settings.micro_batch_size = state["micro_batch_size"]
        self.scaler.load_state_dict(state["scaler"])
        # The first release did not save these.
        if "schedulers" in state:
            self.schedulers.load_state_dict(state["schedulers"])
        self._idle.load_state_dict(state)
        if self.split_check:
            self.split_check.load_state_dict(state)

    def _step(self, task: _Task) -> Tensor:
        settings, size = self.settings, self.settings.micro_batch_size
        optimizers, examples = task.optimizers, task.examples
        counted = self._counted(task)
        if any(isinstance(optimizer, LBFGS) for optimizer in optimizers):
            raise PacelineError(
                "LBFGS needs a closure. In place of run.step, call optimizer.step(closure), with "
                "run.backward(loss) in the closure."
            )
        self._unused.clear()
        self.has_run_a_step = True
        for optimizer in optimizers:
            self._last_stepped[optimizer] = self._step_number()
            self.schedulers.before_step(optimizer)
            optimizer.zero_grad(set_to_none=True)
        self._idle.before_step(optimizers, self.clock.steps)
        if examples == 1 and size and not task.split:
            self._warn_if_joined(size)
        if self.settings.is_balanced and self.split_check and not task.split:
            self.split_check.warn_unless_mean(task.loss_fn, task.batch, optimizers[0])
        last_backward: LastBackward = partial(self._backward_before_sync, optimizers)
        if is_synced := self.sharding.frees_gradients:
            last_backward = partial(self._scatter, optimizers, counted, 0)
        elif is_synced := self.syncs_during_backward(optimizers):
            last_backward = partial(self._backward_with_sync, optimizers[0], counted)
        attempt = partial(self._compute_gradients, task, last_backward)
        if self.retry and size and examples:
            (loss, weight), settings.micro_batch_size = self.retry.run(
                attempt, size, examples, self.clock.steps
            )
        else:
            loss, weight = attempt(size)
        for optimizer in () if is_synced else optimizers:
            self.gradient_sync.after_backward(optimizer, weight, counted)
        while self.gradient_sync.others_have_passes_left:
            self._scatter(optimizers, None, 0, None, 0.0)
        self._update(optimizers)
        return loss

    def _update(self, optimizers: list[Optimizer]) -> None:
        """Clip the synced gradients, and step the optimizers and their schedulers."""
        scaler, clip_norm, joint = self.scaler, self.settings.clip_norm, as_one(optimizers)
        if self.sharding.frees_gradients:
            self.sharding.update(optimizers, scaler, clip_norm)
        else:
            if clip_norm is not None:
                scaler.unscale_(joint)
                torch.nn.utils.clip_grad_norm_(parameters_of(joint), clip_norm)
            scaler.step(joint)
        scaler.update()
        for optimizer in optimizers:
            self.schedulers.step(optimizer, may_have_skipped=scaler.is_enabled())

    def _counted(self, task: _Task) -> int | None:
        """Return the batch's weight among the ranks, if its loss has none."""
        state = self.step_state
        is_as_given = state.has_own_count and not task.split and count_examples(task.batch) == state.length
        return (is_as_given and state.examples_now) or self._time_first_count(task) or task.examples

    def _time_first_count(self, task: _Task) -> int | None:
        """Return the step's examples, if the batch is known to hold them in its second dimension."""
        counted = self.step_state.examples_now
        is_otherwise = self.step_state.is_counted_otherwise and not task.split
        return counted if counted and is_otherwise and is_time_major(task.batch, counted) else None

    def _step_number(self) -> int:
        return self.clock.steps + self.clock.in_step

    def _compute_gradients(
        self, task: _Task, last_backward: LastBackward, size: int | None
    ) -> tuple[Tensor, Weight]:
        """Run forward and backward on the batch, in micro-batches of `size` if it is larger."""
        parts = self._cut(task, size) if size else None
        if parts and not self._may_cut(task, parts) and (whole := self._try_whole(task)):
            last_backward(None, whole[1])
            return whole
        with self.budget.step() if self.budget else nullcontext():
            if parts and len(parts) > 1:
                with explaining_batch_norm([count for _, count in parts]):
                    loss, weight = self._add_up(task, parts, last_backward)
                if weight is None and self.split_check:
                    self.split_check.note_unweighted(parts)
            elif self.fsdp:
                uncut = [(task.batch, self._counted(task) or 1)]
                loss, weight = self._add_up(task, parts or uncut, last_backward)
            else:
                loss, weight = self._forward(task, parts[0][0] if parts else task.batch)
                last_backward(loss, weight)
            # A loss whose backward was skipped still holds its graph, which would keep a budget's pass open.
            loss = loss.detach()
        return loss, weight

    def _add_up(
        self, task: _Task, parts: list[tuple[Any, int]], last_backward: LastBackward
    ) -> tuple[Tensor, Weight]:
        forward, parameters = partial(self._forward, task), parameters_of(as_one(task.optimizers))
        if self.fsdp:
            return self.fsdp.accumulate(parts, forward, self._backward, parameters)
        if self.sharding.frees_gradients:
            return accumulate_apart(parts, forward, partial(self._scatter, task.optimizers))
        return accumulate(parts, forward, partial(self._accumulate, parameters), last_backward, parameters)

    def _cut(self, task: _Task, size: int) -> list[tuple[Any, int]] | None:
        """Return the micro-batches, each with its examples, or None if the batch is small enough."""
        batch, examples, step_examples = task.batch, task.examples, self.step_state.examples_now
        if task.split:
            return split_with(task.split, batch, size)
        if examples is not None and examples <= size:
            return None
        if (counted := self._time_first_count(task)) and (counted <= size or self._takes_batches_whole()):
            return None
        evenly = self.retry is not None or (leaves_one(examples or 0, size) and self._has_batch_norm)
        return split(batch, examples, size, step_examples, evenly)

    def _takes_batches_whole(self) -> bool:
        return self.split_check is not None and self.split_check.has_refused_a_cut

    def _may_cut(self, task: _Task, parts: list[tuple[Any, int]]) -> bool:
        if task.split or self.split_check is None:
            return True
        counted = self.step_state.examples_now
        is_counted = task.examples == counted and not isinstance(counted, Guessed)
        return self.split_check.allows(
            task.loss_fn,
            task.batch,
            parts,
            is_counted,
            as_one(task.optimizers),
            may_be_whole=self.budget is None,
        )

    def _try_whole(self, task: _Task) -> tuple[Tensor, Weight] | None:
        """Run both passes on a batch that a cut would spoil, with no sync. Return None if memory runs out."""
        assert self.split_check is not None
        with rollback_point(self.model, self.world.device) as go_back:
            try:
                return self._passes_of_whole(task)
            except (RuntimeError, MemoryError) as error:
                if find_oom(error) is None:
                    raise
            go_back()
        self.split_check.give_up()
        return None

    def _passes_of_whole(self, task: _Task) -> tuple[Tensor, Weight]:
        # A frame of its own, so that a failed pass's graph goes with the error.
        loss, weight = self._forward(task, task.batch)
        self._last_backward(task.optimizers, loss, weight)
        return loss.detach(), weight

    @cached_property
    def _has_batch_norm(self) -> bool:
        return has_batch_norm(self.model)

    @cached_property
    def _talks_in_backward(self) -> bool:
        return self.world.size > 1 and has_sync_batch_norm(self.model)

    def _forward(self, task: _Task, batch: Any) -> tuple[Tensor, Weight]:
        context = self.autocast()
        if self.budget is not None:
            numbers = " and ".join(str(self.optimizers.index(each)) for each in task.optimizers)
            which = f" of optimizer {numbers}" if len(self.optimizers) > 1 else ""
            self.budget.note_batch(tensors_of(batch), examples_in(batch, self.step_state.examples_now) or 1)
            context = self.budget.forward(STEP_SITE + which, context)
        with context:
            return split_loss(task.loss_fn(batch))

    def _backward(self, loss: Tensor | None) -> None:
        if loss is None:
            self.scaler.skip_backward()
            return
        with self.memory.backward(scaled := self.scaler.scale(loss)):
            scaled.backward()

    def _last_backward(self, optimizers: list[Optimizer], loss: Tensor | None, weight: Weight) -> None:
        """Run a step's last backward pass. With weight 0, it adds nothing to the gradients."""
        if loss is not None and is_zero(weight):
            # The other ranks wait for this one in SyncBatchNorm's backward.
            loss = loss * 0 if loss.requires_grad and self._talks_in_backward else None
        self._backward(loss)
        if isinstance(weight, Tensor) and not self.gradient_sync.is_shared:
            clear_if_weightless(parameters_of(as_one(optimizers)), weight)

    def _accumulate(self, parameters: list[Tensor], loss: Tensor) -> None:
        """Run the backward pass of a micro-batch that is not the last."""
        empty = [parameter for parameter in parameters if parameter.grad is None] if has_compiled() else []
        self._backward(loss)
        keep_gradients(empty)

    def _backward_before_sync(self, optimizers: list[Optimizer], loss: Tensor | None, weight: Weight) -> None:
        """Run a last backward pass that syncs nothing."""
        with self.gradient_sync.before_later_sync(optimizers[0]) if len(optimizers) == 1 else nullcontext():
            self._last_backward(optimizers, loss, weight)

    def _backward_with_sync(
        self, optimizer: Optimizer, examples: int | None, loss: Tensor | None, weight: Weight
    ) -> None:
        with self.gradient_sync.during_backward(
            optimizer, weight, examples, None if is_zero(weight) else loss
        ):
            self._last_backward([optimizer], loss, weight)

    def _scatter(
        self,
        optimizers: list[Optimizer],
        examples: int | None,
        left: int,
        loss: Tensor | None,
        weight: Weight,
    ) -> None:
        """Run a backward pass whose gradients go to their owners, with `left` micro-batches to follow."""
        self.gradient_sync.passes_left = left
        if isinstance(weight, Tensor) and self.gradient_sync.reads_weights:
            weight = float(weight)  # A pass whose weight is 0 on all ranks must send no NaN.
        if self.syncs_during_backward(optimizers):
            self._backward_with_sync(optimizers[0], examples, loss, weight)
            return
        with self.sharding.around_backward(optimizers):
            self._backward_before_sync(optimizers, loss, weight)
        for optimizer in optimizers:
            self.gradient_sync.after_backward(optimizer, weight, examples)

    def _warn_if_joined(self, size: int) -> None:
        if (examples := self.step_state.examples_now or 0) > size:
            self._findings.warn(
                "unused_setting",
                f"data.micro_batch_size={size} has no effect, because the batch's {examples} examples are in "
                "one row. Lower the batch size, join them inside loss_fn, or give run.step your own split.",
                subject="data.micro_batch_size",
            )

    def _warn_of_unused_settings(self, *_: object) -> None:
        for name in sorted(self._unused):
            key, advice = _ADVICE[name]
            message = f"{key}={getattr(self.settings, name)} has no effect on this loop. {advice}"
            self._findings.warn("unused_setting", message, subject=key, on_all_ranks=True)
        self._unused.clear()


def _calling_line(depth: int) -> str:
    """Return the file and line that are `depth` calls above the caller."""
    if torch.compiler.is_compiling():
        return "compiled code"
    frame = sys._getframe(depth + 1)
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
