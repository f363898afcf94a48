"""`run.step`: forward, backward, gradient sync, clipping, optimizer, scheduler."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.utils.hooks import RemovableHandle

from paceline._torch import has_compiled
from paceline.data.batch import tensors_of
from paceline.data.micro_batches import examples_in, explaining_batch_norm, split
from paceline.data.sampler import has_batch_norm, leaves_one
from paceline.distributed.group import Group
from paceline.errors import PacelineError
from paceline.memory.monitor import MemoryMonitor
from paceline.recompute.budget import STEP_SITE, Budget
from paceline.state import State
from paceline.sync.clock import Clock
from paceline.sync.replica import parameters_of
from paceline.train.accumulation import (
    LastBackward,
    OomRetry,
    Weight,
    accumulate,
    as_weight,
    keep_gradients,
    split_loss,
)
from paceline.train.gradient_sync import GradientSync
from paceline.train.precision import Autocast, Scaler
from paceline.train.schedules import Schedulers
from paceline.train.throughput import StepState

log = logging.getLogger(__name__)

# The script's own function that cuts a batch into micro-batches of at most so many examples.
Split = Callable[[Any, int], Iterable[Any]] | None
LossFn = Callable[[Any], Tensor | tuple[Tensor, float | Tensor]]

_ARGUMENTS = {"step": "loss_fn, batch, ", "backward": "loss, "}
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


@dataclass(kw_only=True, eq=False)
class Stepper:
    """Takes one optimizer step on a batch, and gives an own loop the same forward and backward passes."""

    settings: StepSettings
    model: nn.Module
    optimizers: Sequence[Optimizer]
    schedulers: Schedulers
    autocast: Autocast
    scaler: Scaler
    gradient_sync: GradientSync
    retry: OomRetry | None
    budget: Budget | None
    memory: MemoryMonitor
    clock: Clock
    step_state: StepState
    world: Group

    def __post_init__(self) -> None:
        self.examples_in_failed_step: int | None = None
        self.has_run_a_step = self._has_warned_of_joining = False
        # The number of the step in which `step` last stepped each optimizer.
        self._last_stepped: dict[Optimizer, int] = {}
        self._unused = {key for key in _ADVICE if getattr(self.settings, key) not in (None, "fp32")}

    def watch(self) -> list[RemovableHandle]:
        return [each.register_step_post_hook(self._warn_of_unused_settings) for each in self.optimizers]

    def step(self, loss_fn: LossFn, batch: Any, optimizer: Any, split: Split) -> Tensor:
        try:
            return self._step(loss_fn, batch, self._choose(optimizer, "step"))
        except (RuntimeError, MemoryError):
            self.examples_in_failed_step = examples_in(batch, self.step_state.examples_now)
            raise

    def forward(self) -> AbstractContextManager[Any]:
        """Serve `run.forward`. Under a budget, each line of the script that calls it has its own plan."""
        self._unused -= {"precision", "budget"}
        self.memory.begin_own_forward()
        context = self.autocast()
        return context if self.budget is None else self.budget.forward(_calling_line(depth=2), context)

    def backward(self, loss: Any, optimizer: Optimizer | None, weight: Any) -> None:
        """Serve `run.backward`."""
        optimizer = self._choose(optimizer, "backward")
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise PacelineError("run.backward needs the loss as a scalar tensor. Take its mean first.")
        if self._syncs_during_backward():
            examples = self.gradient_sync.take_examples(optimizer)
            self._backward_with_sync(optimizer, examples, loss, as_weight(weight))
        else:
            self._backward_before_sync(optimizer, loss)
            self.sync_gradients(optimizer, weight)

    def sync_gradients(self, optimizer: Optimizer | None, weight: Any) -> None:
        self.gradient_sync.on_request(self._choose(optimizer, "sync_gradients"), as_weight(weight))

    def spent_parameters(self) -> list[Tensor]:
        """Return those whose gradients the latest `run.step` has used. Others may be accumulating."""
        latest = [optimizer for optimizer, then in self._last_stepped.items() if then == self._step_number()]
        return [parameter for optimizer in latest for parameter in parameters_of(optimizer)]

    def state_dict(self) -> dict[str, Any]:
        return self.gradient_sync.state_dict() | {
            "micro_batch_size": self.settings.micro_batch_size if self.retry else None,
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self.gradient_sync.load_state_dict(state)
        if self.retry and state["micro_batch_size"]:
            self.settings.micro_batch_size = state["micro_batch_size"]
        self.scaler.load_state_dict(state["scaler"])

    def _step(self, loss_fn: LossFn, batch: Any, optimizer: Optimizer) -> Tensor:
        settings, scaler, size = self.settings, self.scaler, self.settings.micro_batch_size
        if isinstance(optimizer, LBFGS):
            raise PacelineError("LBFGS needs a closure. Call optimizer.step(closure) in place of run.step.")
        self._unused.clear()
        self.has_run_a_step = True
        self._last_stepped[optimizer] = self._step_number()
        optimizer.zero_grad(set_to_none=True)
        needs_count = size or self.gradient_sync.is_needed
        examples = examples_in(batch, self.step_state.examples_now) if needs_count else None
        if examples == 1 and size:
            self._warn_if_joined(size)
        last_backward: LastBackward = partial(self._backward_before_sync, optimizer)
        if syncs_during_backward := self._syncs_during_backward():
            last_backward = partial(self._backward_with_sync, optimizer, examples)
        attempt = partial(self._compute_gradients, loss_fn, batch, examples, optimizer, last_backward)
        if self.retry and size and examples:
            (loss, weight), settings.micro_batch_size = self.retry.run(
                attempt, size, examples, self.clock.steps
            )
        else:
            loss, weight = attempt(size)
        if not syncs_during_backward:
            self.gradient_sync.after_backward(optimizer, weight, examples)
        if settings.clip_norm is not None:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(parameters_of(optimizer), settings.clip_norm)
        scaler.step(optimizer)
        scaler.update()
        self.schedulers.step(optimizer, may_have_skipped=scaler.is_enabled())
        return loss.detach()

    def _step_number(self) -> int:
        return self.clock.steps + self.clock.in_step

    def _syncs_during_backward(self) -> bool:
        # A retry must find nothing sent, and a budget's plan has no place for a transfer's ops.
        return self.retry is None and self.budget is None and self.gradient_sync.is_needed

    def _compute_gradients(
        self,
        loss_fn: LossFn,
        batch: Any,
        examples: int | None,
        optimizer: Optimizer,
        last_backward: LastBackward,
        size: int | None,
    ) -> tuple[Tensor, Weight]:
        """Run forward and backward on the batch, in micro-batches of `size` if it is larger."""
        forward = partial(self._forward, loss_fn, optimizer)
        with self.budget.step() if self.budget else nullcontext():
            if size is None or (examples is not None and examples <= size):
                loss, weight = forward(batch)
                last_backward(loss, weight)
                return loss, weight
            evenly = self.retry is not None or (leaves_one(examples or 0, size) and self._has_batch_norm)
            parts = split(batch, examples, size, self.step_state.examples_now, evenly)
            with explaining_batch_norm([count for _, count in parts]):
                parameters = parameters_of(optimizer)
                return accumulate(
                    parts, forward, partial(self._accumulate, parameters), last_backward, parameters
                )

    @cached_property
    def _has_batch_norm(self) -> bool:
        return has_batch_norm(self.model)

    def _forward(self, loss_fn: LossFn, optimizer: Optimizer, batch: Any) -> tuple[Tensor, Weight]:
        context = self.autocast()
        if self.budget is not None:
            which = f" of optimizer {self.optimizers.index(optimizer)}" if len(self.optimizers) > 1 else ""
            self.budget.note_batch(tensors_of(batch), examples_in(batch, self.step_state.examples_now) or 1)
            context = self.budget.forward(STEP_SITE + which, context)
        with context:
            return split_loss(loss_fn(batch))

    def _backward(self, loss: Tensor | None) -> None:
        if loss is not None:
            with self.memory.backward(scaled := self.scaler.scale(loss)):
                scaled.backward()

    def _accumulate(self, parameters: list[Tensor], loss: Tensor) -> None:
        """Run the backward pass of a micro-batch that is not the last."""
        empty = [parameter for parameter in parameters if parameter.grad is None] if has_compiled() else []
        self._backward(loss)
        keep_gradients(empty)

    def _backward_before_sync(self, optimizer: Optimizer, loss: Tensor | None, weight: Weight = None) -> None:
        """Run a last backward pass that syncs nothing, and so has no use for the weight."""
        with self.gradient_sync.before_later_sync(optimizer):
            self._backward(loss)

    def _backward_with_sync(
        self, optimizer: Optimizer, examples: int | None, loss: Tensor | None, weight: Weight
    ) -> None:
        with self.gradient_sync.during_backward(optimizer, weight, examples, loss):
            self._backward(loss)

    def _warn_if_joined(self, size: int) -> None:
        if (examples := self.step_state.examples_now or 0) > size and not self._has_warned_of_joining:
            self._has_warned_of_joining = True
            log.warning(
                "data.micro_batch_size=%d has no effect, because the batch's %d examples are in one row. "
                "Lower the batch size, or join them inside loss_fn.",
                size,
                examples,
            )

    def _warn_of_unused_settings(self, *_: object) -> None:
        for name in sorted(self._unused):
            key, advice = _ADVICE[name]
            log.warning("%s=%s has no effect on this loop. %s", key, getattr(self.settings, name), advice)
        self._unused.clear()

    def _choose(self, optimizer: Optimizer | None, method: str) -> Optimizer:
        if optimizer is None and len(self.optimizers) == 1:
            return self.optimizers[0]
        if optimizer is None and self.optimizers:
            raise PacelineError(
                f"{len(self.optimizers)} optimizers are attached. Say which one: "
                f"run.{method}({_ARGUMENTS.get(method, '')}optimizer)."
            )
        if optimizer is None or optimizer not in self.optimizers:
            raise PacelineError(
                f"run.{method} needs an attached optimizer. Call run.attach(model, optimizer)."
            )
        return optimizer


def _calling_line(depth: int) -> str:
    """Return the file and line that are `depth` calls above the caller."""
    if torch.compiler.is_compiling():
        return "compiled code"
    frame = sys._getframe(depth + 1)
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
