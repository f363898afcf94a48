"""One training step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from paceline.errors import PacelineError

LossFn = Callable[[Any], Tensor | tuple[Tensor, float | Tensor]]


class Stepper:
    def __init__(self, optimizers: Sequence[Optimizer], stateful: Mapping[str, Any]) -> None:
        self._optimizers = optimizers
        self._schedulers = _match_schedulers(optimizers, stateful)

    def step(self, loss_fn: LossFn, batch: Any, optimizer: Optimizer | None) -> Tensor:
        optimizer = self._choose(optimizer)
        optimizer.zero_grad(set_to_none=True)
        loss, _ = split_loss(loss_fn(batch))
        loss.backward()
        optimizer.step()
        for scheduler in self._schedulers[optimizer]:
            scheduler.step()
        return loss.detach()

    def _choose(self, optimizer: Optimizer | None) -> Optimizer:
        if optimizer is None and len(self._optimizers) == 1:
            return self._optimizers[0]
        if optimizer is None and self._optimizers:
            raise PacelineError(
                f"{len(self._optimizers)} optimizers are attached. Say which one steps: "
                "run.step(loss_fn, batch, optimizer)."
            )
        if optimizer is None or optimizer not in self._schedulers:
            raise PacelineError("run.step needs an attached optimizer. Call run.attach(model, optimizer).")
        return optimizer


def split_loss(result: Any) -> tuple[Tensor, Any]:
    loss, weight = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = (
            f"a tensor of shape {tuple(loss.shape)}"
            if isinstance(loss, Tensor)
            else f"a {type(loss).__name__}"
        )
        raise PacelineError(f"loss_fn returned {found}. Return a scalar tensor, or (loss, weight).")
    return loss, weight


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
