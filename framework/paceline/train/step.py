"""One training step: forward, backward, gradient sync, clipping, optimizer and scheduler."""

import logging
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from paceline._torch import has_compiled
from paceline.data.batch import tensors_of
from paceline.data.dealing import has_batch_norm, leaves_one
from paceline.data.splitting import examples_in, explaining_batch_norm, split
from paceline.errors import PacelineError
from paceline.recompute.budget import STEP_SITE
from paceline.sync.controller import Controller
from paceline.sync.gradients import Backward
from paceline.sync.replica import parameters_of
from paceline.train.compiled import keep_gradients, warn_if_backward_is_one_node
from paceline.train.frames import calling_line
from paceline.train.loop import Loop
from paceline.train.losses import Finish, Weight, accumulate, as_weight, split_loss
from paceline.train.precision import Context, Scaler
from paceline.train.retrying import Retrier
from paceline.train.timetable import Timetable

log = logging.getLogger(__name__)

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
    precision: str
    clip_norm: float | None
    micro_batch_size: int | None
    budget: float | str | None = None
    retrier: Retrier | None = None
    timetable: Timetable = field(default_factory=Timetable)


class Stepper:
    def __init__(
        self,
        settings: StepSettings,
        optimizers: Sequence[Optimizer],
        stateful: Mapping[str, Any],
        controller: Controller,
        autocast: Context,
        scaler: Scaler,
        loop: Loop,
    ) -> None:
        self.settings, self.optimizers, self._controller = settings, optimizers, controller
        self._autocast, self._scaler, self._loop = autocast, scaler, loop
        self._schedulers = _match_schedulers(optimizers, stateful)
        self.followers = [scaler, *(each for own in self._schedulers.values() for each in own)]
        # The optimizers whose gradients are synced, by the user's call or early by the scaler.
        self._synced: set[Optimizer] = set()
        self._synced_early: set[Optimizer] = set()
        self._samples_at_sync = dict.fromkeys(optimizers, 0)
        self.examples_in_failed_step: int | None = None
        self.has_run_a_step = self._has_warned_of_joining = False
        # The iteration in which `step` last stepped each optimizer.
        self._driven: dict[Optimizer, int] = {}
        self._overlapped: set[Optimizer] = set()
        self._unused = {key for key in _ADVICE if getattr(settings, key) not in (None, "fp32")}
        scaler.before_unscaling, scaler.after_update = self._sync_before_unscaling, self._forget_syncs

    def watch(self) -> list[Any]:
        return [optimizer.register_step_post_hook(self._check_step) for optimizer in self.optimizers]

    def spent_parameters(self) -> list[Tensor]:
        """Return those whose gradients the latest iteration's `step` has used. Others may be accumulating."""
        latest = [optimizer for optimizer, then in self._driven.items() if then == self._iteration()]
        return [parameter for optimizer in latest for parameter in parameters_of(optimizer)]

    def _iteration(self) -> int:
        clock = self._controller.clock
        return clock.steps + clock.in_iteration

    def state(self, samples: int) -> dict[str, Any]:
        return {
            "samples_since_sync": [samples - self._samples_at_sync[each] for each in self.optimizers],
            "micro_batch_size": self.settings.micro_batch_size if self.settings.retrier else None,
            "scaler": self._scaler.state_dict(),
        }

    def restore(self, state: Mapping[str, Any], samples: int) -> None:
        for optimizer, since in zip(self.optimizers, state["samples_since_sync"], strict=True):
            self._samples_at_sync[optimizer] = samples - since
        if self.settings.retrier and state["micro_batch_size"]:
            self.settings.micro_batch_size = state["micro_batch_size"]
        self._scaler.load_state_dict(state["scaler"])

    def forward(self) -> AbstractContextManager[Any]:
        """Under a budget, each line of the script that calls `run.forward` has its own plan."""
        self._unused -= {"precision", "budget"}
        self._loop._memory.begin_own_forward()
        budget = self._loop.budget
        return self._autocast() if budget is None else budget.forward(calling_line(depth=2), self._autocast())

    def step(self, loss_fn: LossFn, batch: Any, optimizer: Optimizer | None) -> Tensor:
        try:
            return self._step(loss_fn, batch, optimizer)
        except (RuntimeError, MemoryError):
            self.examples_in_failed_step = examples_in(batch, self._loop.dealt())
            raise

    def _step(self, loss_fn: LossFn, batch: Any, optimizer: Optimizer | None) -> Tensor:
        optimizer, settings, scaler = self._choose(optimizer, "step"), self.settings, self._scaler
        if isinstance(optimizer, LBFGS):
            raise PacelineError("LBFGS needs a closure. Call optimizer.step(closure) in place of run.step.")
        self._unused.clear()
        self.has_run_a_step = True
        self._driven[optimizer] = self._iteration()
        optimizer.zero_grad(set_to_none=True)
        needs_gradients = self._controller.needs_gradients
        examples = (
            examples_in(batch, self._loop.dealt()) if needs_gradients or settings.micro_batch_size else None
        )
        if examples == 1 and settings.micro_batch_size:
            self._warn_if_joined(settings.micro_batch_size)
        is_early = needs_gradients and self._may_sync_early()
        finish: Finish = partial(self._last_backward, optimizer)
        if is_early:
            finish = partial(self._sync_beside, optimizer, examples)
        attempt = partial(self._gradients, loss_fn, batch, examples, optimizer, finish)
        if settings.retrier and settings.micro_batch_size and examples:
            (loss, weight), settings.micro_batch_size = settings.retrier.run(
                attempt,
                settings.micro_batch_size,
                examples,
                self._controller.replica,
                self._controller.clock.steps,
            )
        else:
            loss, weight = attempt(settings.micro_batch_size)
        if needs_gradients and not is_early:
            self._sync(optimizer, weight, examples)
        if settings.clip_norm is not None:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(parameters_of(optimizer), settings.clip_norm)
        scaler.step(optimizer)
        scaler.update()
        for scheduler in self._schedulers[optimizer]:
            self._advance(scheduler)
        return loss.detach()

    def sync_gradients(self, optimizer: Optimizer | None, weight: Any) -> None:
        optimizer, weight = self._choose(optimizer, "sync_gradients"), as_weight(weight)
        if optimizer in self._synced_early:
            if weight is not None:
                raise PacelineError("Call run.sync_gradients before scaler.unscale_ to give it a weight.")
            self._synced_early.remove(optimizer)
            self._synced.add(optimizer)
        elif self._controller.needs_gradients:
            self._sync(optimizer, weight, self._examples_since_sync(optimizer))

    def backward(self, loss: Any, optimizer: Optimizer | None, weight: Any) -> None:
        optimizer = self._choose(optimizer, "backward")
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise PacelineError("run.backward needs the loss as a scalar tensor. Take its mean first.")
        if self._controller.needs_gradients and self._may_sync_early():
            self._sync_beside(optimizer, self._examples_since_sync(optimizer), loss, as_weight(weight))
        else:
            self._last_backward(optimizer, loss)
            self.sync_gradients(optimizer, weight)

    def _may_sync_early(self) -> bool:
        """A retry must find nothing sent, and a budget's plan has no place for a transfer's ops."""
        return self.settings.retrier is None and self._loop.budget is None

    def _gradients(
        self,
        loss_fn: LossFn,
        batch: Any,
        examples: int | None,
        optimizer: Optimizer,
        finish: Finish,
        size: int | None,
    ) -> tuple[Tensor, Weight]:
        forward = partial(self._forward, loss_fn, optimizer)
        with self._loop.budget.step() if self._loop.budget else nullcontext():
            if size is None or (examples is not None and examples <= size):
                loss, weight = forward(batch)
                finish(loss, weight)
                return loss, weight
            parts = split(batch, examples, size, self._loop.dealt(), self._splits_evenly(examples, size))
            with explaining_batch_norm([count for _, count in parts]):
                parameters = parameters_of(optimizer)
                return accumulate(parts, forward, partial(self._add_up, parameters), finish, parameters)

    def _splits_evenly(self, examples: int | None, size: int) -> bool:
        return self.settings.retrier is not None or (leaves_one(examples or 0, size) and self._has_batch_norm)

    @cached_property
    def _has_batch_norm(self) -> bool:
        return has_batch_norm(self._controller.replica.model)

    def _forward(self, loss_fn: LossFn, optimizer: Optimizer, batch: Any) -> tuple[Tensor, Weight]:
        context = self._autocast()
        if (budget := self._loop.budget) is not None:
            which = f" of optimizer {self.optimizers.index(optimizer)}" if len(self.optimizers) > 1 else ""
            budget.note_batch(tensors_of(batch), examples_in(batch, self._loop.dealt()) or 1)
            context = budget.forward(STEP_SITE + which, context)
        with context:
            return split_loss(loss_fn(batch))

    def _backward(self, loss: Tensor | None) -> None:
        if loss is not None:
            with self._loop._memory.backward(loss := self._scaler.scale(loss)):
                loss.backward()

    def _add_up(self, parameters: list[Tensor], loss: Tensor) -> None:
        """The backward pass of a micro-batch that is not the last."""
        empty = [parameter for parameter in parameters if parameter.grad is None] if has_compiled() else []
        self._backward(loss)
        keep_gradients(empty)

    def _last_backward(self, optimizer: Optimizer, loss: Tensor | None, weight: Weight = None) -> None:
        """It is the `Finish` that syncs nothing, and so has no use for the weight."""
        gradients = self._controller.lockstep.gradients
        with gradients.noting_order(optimizer) if self._controller.needs_gradients else nullcontext():
            self._backward(loss)

    def _sync_beside(
        self, optimizer: Optimizer, examples: int | None, loss: Tensor | None, weight: Weight
    ) -> None:
        if optimizer not in self._overlapped and loss is not None and self._controller.world.rank == 0:
            self._overlapped.add(optimizer)
            if self._controller.gradients.can_overlap(self.optimizers.index(optimizer)):
                warn_if_backward_is_one_node(loss)
        self._sync(optimizer, weight, examples, Backward(partial(self._backward, loss), loss))

    def _examples_since_sync(self, optimizer: Optimizer) -> int:
        """An own loop may accumulate gradients over several iterations."""
        dealt = self._loop.dealt() or 0
        before, self._samples_at_sync[optimizer] = (
            self._samples_at_sync[optimizer],
            self._loop.stopwatch.samples + dealt,
        )
        return self._samples_at_sync[optimizer] - before or dealt or 1

    def _sync(
        self,
        optimizer: Optimizer,
        weight: Weight,
        examples: int | None,
        backward: Backward | None = None,
    ) -> None:
        self._controller.lockstep.sync(optimizer, weight, examples or 1, self._scaler.is_enabled(), backward)
        self._synced.add(optimizer)

    def _sync_before_unscaling(self, optimizer: Optimizer) -> None:
        is_unsynced = optimizer in self._schedulers and optimizer not in self._synced
        if is_unsynced and self._controller.needs_gradients:
            self._controller.lockstep.sync(
                optimizer, None, self._examples_since_sync(optimizer), is_scaled=True
            )
            self._synced_early.add(optimizer)

    def _forget_syncs(self) -> None:
        """A step that the scaler has skipped reaches no hook."""
        self._synced.clear()
        self._synced_early.clear()

    def _check_step(self, optimizer: Optimizer, *_: object) -> None:
        """After the step, since a closure syncs inside it."""
        if self._controller.needs_gradients and optimizer not in self._synced:
            raise PacelineError(
                "optimizer.step() ran on gradients that were not synced, which sync=gradient and "
                "sync.warmup_steps need. Call run.sync_gradients(optimizer) after backward, or use run.step."
            )
        self._synced.discard(optimizer)
        if self._unused:
            self._warn_of_unused_settings()

    def _warn_if_joined(self, size: int) -> None:
        if (dealt := self._loop.dealt() or 0) > size and not self._has_warned_of_joining:
            self._has_warned_of_joining = True
            log.warning(
                "data.micro_batch_size=%d has no effect, because the batch's %d examples are in one row. "
                "Lower the batch size, or join them inside loss_fn.",
                size,
                dealt,
            )

    def _warn_of_unused_settings(self) -> None:
        for name in sorted(self._unused):
            key, advice = _ADVICE[name]
            log.warning("%s=%s has no effect on this loop. %s", key, getattr(self.settings, name), advice)
        self._unused.clear()

    def _advance(self, scheduler: Any) -> None:
        """It steps even where an overflow has skipped the optimizer's step, and keeps up with a queue."""
        clock, timetable = self._controller.clock, self.settings.timetable
        for _ in range(timetable.steps_between(clock.position + 1 - clock.stride, clock.position + 1)):
            # Rounding may lead past the end of a OneCycleLR, which raises there.
            if timetable.pace != 1 and getattr(scheduler, "total_steps", math.inf) <= getattr(
                scheduler, "last_epoch", 0
            ):
                return
            if self._scaler.is_enabled() and getattr(scheduler, "last_epoch", None) == 0:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                    scheduler.step()
            else:
                scheduler.step()

    def _choose(self, optimizer: Optimizer | None, method: str) -> Optimizer:
        if optimizer is None and len(self.optimizers) == 1:
            return self.optimizers[0]
        if optimizer is None and self.optimizers:
            raise PacelineError(
                f"{len(self.optimizers)} optimizers are attached. Say which one: "
                f"run.{method}({_ARGUMENTS.get(method, '')}optimizer)."
            )
        if optimizer is None or optimizer not in self._schedulers:
            raise PacelineError(
                f"run.{method} needs an attached optimizer. Call run.attach(model, optimizer)."
            )
        return optimizer


def _match_schedulers(
    optimizers: Sequence[Optimizer], stateful: Mapping[str, Any]
) -> dict[Optimizer, list[Any]]:
    matched: dict[Optimizer, list[Any]] = {optimizer: [] for optimizer in optimizers}
    for name, scheduler in stateful.items():
        is_scheduler = name == "scheduler" or name.endswith("_scheduler")
        # ReduceLROnPlateau steps on a metric, which only the user has.
        if not is_scheduler or scheduler is None or isinstance(scheduler, ReduceLROnPlateau):
            continue
        optimizer = getattr(scheduler, "optimizer", optimizers[0] if len(optimizers) == 1 else None)
        if optimizer not in matched or not hasattr(scheduler, "step"):
            raise PacelineError(
                f"{name} does not schedule an attached optimizer. Pass its optimizer to run.attach too, or "
                "attach it under a name that does not end in scheduler."
            )
        matched[optimizer].append(scheduler)
    return matched
