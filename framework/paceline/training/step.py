"""One training step: forward, backward, gradient sync, clipping, optimizer and scheduler."""

import logging
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from paceline.errors import PacelineError
from paceline.sync.controller import Controller
from paceline.sync.layout import scale_each
from paceline.sync.replica import parameters_of
from paceline.training.precision import Context, Scaler
from paceline.training.splitting import examples_in, split

log = logging.getLogger(__name__)

LossFn = Callable[[Any], Tensor | tuple[Tensor, float | Tensor]]
Weight = float | Tensor | None


@dataclass(frozen=True)
class StepSettings:
    precision: str
    clip_norm: float | None
    micro_batch_size: int | None


class Stepper:
    def __init__(
        self,
        settings: StepSettings,
        optimizers: Sequence[Optimizer],
        stateful: Mapping[str, Any],
        controller: Controller,
        autocast: Context,
        scaler: Scaler,
        dealt: Callable[[], int | None],
    ) -> None:
        """`dealt()` is the number of examples in the present iteration."""
        self._settings, self._optimizers, self._controller = settings, optimizers, controller
        self._autocast, self._scaler, self._dealt = autocast, scaler, dealt
        self._schedulers = _match_schedulers(optimizers, stateful)
        self.followers = [scaler, *(each for own in self._schedulers.values() for each in own)]
        # The optimizers whose gradients are synced, by the user's call or early by the scaler.
        self._synced: set[Optimizer] = set()
        self._synced_early: set[Optimizer] = set()
        self._unused = {key for key, value in vars(settings).items() if value not in (None, "fp32")}
        scaler.before_unscaling, scaler.after_update = self._sync_before_unscaling, self._forget_syncs

    def watch(self) -> list[Any]:
        return [optimizer.register_step_post_hook(self._check_step) for optimizer in self._optimizers]

    def forward(self) -> AbstractContextManager[Any]:
        self._unused.discard("precision")
        return self._autocast()

    def step(self, loss_fn: LossFn, batch: Any, optimizer: Optimizer | None) -> Tensor:
        optimizer, settings, scaler = self._choose(optimizer, "step"), self._settings, self._scaler
        if isinstance(optimizer, LBFGS):
            raise PacelineError("LBFGS needs a closure. Call optimizer.step(closure) in place of run.step.")
        self._unused.clear()
        optimizer.zero_grad(set_to_none=True)
        needs_gradients = self._controller.needs_gradients
        examples = examples_in(batch, self._dealt()) if needs_gradients or settings.micro_batch_size else None
        if settings.micro_batch_size and (examples is None or examples > settings.micro_batch_size):
            loss, weight = self._accumulate(loss_fn, batch, examples, settings.micro_batch_size, optimizer)
        else:
            loss, weight = self._forward(loss_fn, batch)
            scaler.scale(loss).backward()
        if needs_gradients:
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
        optimizer, weight = self._choose(optimizer, "sync_gradients"), _as_weight(weight)
        if optimizer in self._synced_early:
            if weight is not None:
                raise PacelineError("Call run.sync_gradients before scaler.unscale_ to give it a weight.")
            self._synced_early.remove(optimizer)
            self._synced.add(optimizer)
        elif self._controller.needs_gradients:
            self._sync(optimizer, weight, self._dealt())

    def _forward(self, loss_fn: LossFn, batch: Any) -> tuple[Tensor, Weight]:
        with self._autocast():
            return split_loss(loss_fn(batch))

    def _accumulate(
        self, loss_fn: LossFn, batch: Any, examples: int | None, size: int, optimizer: Optimizer
    ) -> tuple[Tensor, Weight]:
        """The parts' own weights are known only one by one, so the gradients hold the mean so far."""
        mean: Any = 0.0
        total: Any = 0.0
        is_weighted = None
        for part, count in split(batch, examples, size):
            loss, weight = self._forward(loss_fn, part)
            if is_weighted not in (None, weight is not None):
                raise PacelineError(
                    "loss_fn returned a weight for only some micro-batches. Always return it."
                )
            is_weighted = weight is not None
            value = loss.detach().to(torch.promote_types(loss.dtype, torch.float32))
            if weight is None:
                share: Any = count / (examples or count)
            elif isinstance(weight, Tensor) or weight:
                total = total + weight
                share = weight / total
                if isinstance(weight, Tensor):
                    # The mean of no tokens is NaN.
                    share, value = torch.where(weight > 0, share, 0.0), torch.where(weight > 0, value, 0.0)
                scale_each([p.grad for p in parameters_of(optimizer) if p.grad is not None], 1 - share)
                mean = mean * (1 - share)
            else:
                continue
            self._scaler.scale(loss * share).backward()
            mean = mean + value * share
        if not isinstance(mean, Tensor):
            self._scaler.scale(loss).backward()  # No part has any weight, so this is the whole batch's.
            mean = loss
        return mean, total if is_weighted else None

    def _sync(self, optimizer: Optimizer, weight: Weight, examples: int | None) -> None:
        self._controller.sync_gradients(optimizer, weight, examples or 1, self._scaler.is_enabled())
        self._synced.add(optimizer)

    def _sync_before_unscaling(self, optimizer: Optimizer) -> None:
        is_unsynced = optimizer in self._schedulers and optimizer not in self._synced
        if is_unsynced and self._controller.needs_gradients:
            self._controller.sync_gradients(optimizer, None, self._dealt() or 1, is_scaled=True)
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

    def _warn_of_unused_settings(self) -> None:
        advice = {
            "precision": "Put the forward pass in `with run.forward():`, or use run.step.",
            "clip_norm": "Only run.step clips; an own loop calls clip_grad_norm_ itself.",
            "micro_batch_size": "Only run.step splits batches.",
        }
        for key in sorted(self._unused):
            log.warning(
                "%s=%s has no effect on this loop. %s", key, getattr(self._settings, key), advice[key]
            )
        self._unused.clear()

    def _advance(self, scheduler: Any) -> None:
        """The schedule follows the run's time, also where an overflow has skipped the optimizer's step."""
        for _ in range(self._controller.clock.stride):
            if self._scaler.is_enabled() and getattr(scheduler, "last_epoch", None) == 0:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                    scheduler.step()
            else:
                scheduler.step()

    def _choose(self, optimizer: Optimizer | None, method: str) -> Optimizer:
        if optimizer is None and len(self._optimizers) == 1:
            return self._optimizers[0]
        if optimizer is None and self._optimizers:
            raise PacelineError(
                f"{len(self._optimizers)} optimizers are attached. Say which one: "
                f"run.{method}({'loss_fn, batch, ' if method == 'step' else ''}optimizer)."
            )
        if optimizer is None or optimizer not in self._schedulers:
            raise PacelineError(
                f"run.{method} needs an attached optimizer. Call run.attach(model, optimizer)."
            )
        return optimizer


def split_loss(result: Any) -> tuple[Tensor, Weight]:
    loss, weight = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = (
            f"a tensor of shape {tuple(loss.shape)}"
            if isinstance(loss, Tensor)
            else f"a {type(loss).__name__}"
        )
        raise PacelineError(f"loss_fn returned {found}. Return a scalar tensor, or (loss, weight).")
    return loss, _as_weight(weight)


def _as_weight(weight: Any) -> Weight:
    """A weight on the GPU stays there, since reading it would make the host wait."""
    if weight is None:
        return None
    if isinstance(weight, Tensor) and weight.is_cuda and weight.numel() == 1:
        return weight.detach().reshape(()).float()
    try:
        if 0 <= (number := float(weight)) < math.inf:
            return number
    except (TypeError, ValueError, RuntimeError):
        pass
    found = f"has shape {tuple(weight.shape)}" if getattr(weight, "shape", ()) else f"is {weight!r}"
    raise PacelineError(f"The loss's weight {found}. Give one number of at least 0, such as a token count.")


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
