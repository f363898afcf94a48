"""A loss with its weight, and the backward pass over several micro-batches' losses."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from paceline._torch import scale_each
from paceline.errors import PacelineError

Weight = float | Tensor | None


class Finish(Protocol):
    def __call__(self, loss: Tensor | None, weight: Weight) -> None:
        """A step's last backward pass, if it has a loss, and the whole batch's weight."""


def split_loss(result: Any) -> tuple[Tensor, Weight]:
    loss, weight = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = (
            f"a tensor of shape {tuple(loss.shape)}"
            if isinstance(loss, Tensor)
            else f"a {type(loss).__name__}"
        )
        raise PacelineError(f"loss_fn returned {found}. Return a scalar tensor, or (loss, weight).")
    return loss, as_weight(weight)


def as_weight(weight: Any) -> Weight:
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


def accumulate(
    parts: Sequence[tuple[Any, int]],
    forward: Callable[[Any], tuple[Tensor, Weight]],
    backward: Callable[[Tensor], None],
    finish: Finish,
    parameters: list[Tensor],
) -> tuple[Tensor, Weight]:
    """Leave the whole batch's gradient on the parameters, and return its loss and weight.

    The total weight is known only with the last part. So the others' shares are taken of a guess, and are
    corrected before `finish` does the last one's backward pass.
    """
    examples = sum(count for _, count in parts)
    weighted_sum: Any = 0.0
    total: Any = 0.0
    guess: Any = 0.0
    kinds = set()
    for number, (part, count) in enumerate(parts, start=1):
        loss, given = forward(part)
        kinds.add(given is None)
        if len(kinds) > 1:
            raise PacelineError("loss_fn returned a weight for only some micro-batches. Always return it.")
        value = loss.detach().to(torch.promote_types(loss.dtype, torch.float32))
        weight = count if given is None else given
        total = total + weight
        if is_last := number == len(parts):
            _correct(parameters, guess, total)
            guess = total
        send_back = partial(finish, weight=None if given is None else total) if is_last else backward
        if isinstance(weight, Tensor):
            if not is_last:
                guess = guess + torch.where(total == weight, weight * (examples / count), 0.0)
            # The mean of no tokens is NaN, and its gradient may be.
            weighted_sum = weighted_sum + torch.where(weight > 0, value * weight, 0.0)
            with _gradients_only_if(weight > 0, parameters):
                send_back(loss * (weight / guess))
        elif weight:
            guess = guess or weight * examples / count
            weighted_sum = weighted_sum + value * weight
            send_back(loss * (weight / guess))
    if not isinstance(weighted_sum, Tensor):
        finish(loss, weight=0.0)  # No part has any weight, so the last stands for the whole batch.
        return loss, 0.0
    if not (isinstance(weight, Tensor) or weight):
        finish(None, weight=total)
    return weighted_sum / total, None if given is None else total


def _correct(parameters: list[Tensor], guess: Any, total: Any) -> None:
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if isinstance(total, Tensor):
        scale_each(gradients, torch.where(total > 0, guess / total, 1.0))
    elif guess != total:
        scale_each(gradients, guess / total)


@contextlib.contextmanager
def _gradients_only_if(condition: Tensor, parameters: list[Tensor]) -> Iterator[None]:
    """Decided on the GPU, so that the host need not wait for the condition."""

    def keep(gradient: Tensor) -> Tensor:
        return gradient if gradient.is_sparse else gradient.where(condition, 0.0)

    with contextlib.ExitStack() as hooks:
        for parameter in parameters:
            if parameter.requires_grad:
                hooks.callback(parameter.register_hook(keep).remove)
        yield
