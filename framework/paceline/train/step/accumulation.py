"""Accumulates gradients over micro-batches, and retries in smaller ones when memory runs out."""

import contextlib
import gc
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from paceline._torch import copy_each, local_part_of, scale_each
from paceline.data.randomness import random_state, set_random_state
from paceline.errors import PacelineError
from paceline.memory.oom import find_oom
from paceline.sync.checksums import INTEGERS
from paceline.sync.replica import bindings_of, rebind
from paceline.tensors import in_memory_order

T = TypeVar("T")

log = logging.getLogger(__name__)

Weight = float | Tensor | None


# After this many steps in a row that needed a smaller size, it becomes the usual one.
_STEPS_TO_ADOPT = 3


class LastBackward(Protocol):
    """Runs a step's last backward pass, if it has a loss, given the whole batch's weight."""

    def __call__(self, loss: Tensor | None, weight: Weight) -> None: ...


def split_loss(result: Any) -> tuple[Tensor, Weight]:
    """Return the loss and the weight, if any, that a `loss_fn` has returned."""
    loss, weight = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    loss, weight = with_weight(loss, weight)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = (
            f"a tensor of shape {tuple(loss.shape)}"
            if isinstance(loss, Tensor)
            else f"a {type(loss).__name__}"
        )
        raise PacelineError(f"loss_fn returned {found}. Return a scalar tensor, or (loss, weight).")
    return loss, weight


def with_weight(loss: Any, weight: Any) -> tuple[Any, Weight]:
    """Check a loss's weight. With weight 0, the loss may be a constant or a plain number."""
    weight = as_weight(weight)
    if isinstance(weight, Tensor) and not getattr(loss, "requires_grad", False):
        weight = float(weight)
    return torch.tensor(float(loss)) if is_zero(weight) and isinstance(loss, int | float) else loss, weight


def is_zero(weight: Weight) -> bool:
    """Say whether a weight is known to be 0, which one on the GPU is not."""
    return not isinstance(weight, Tensor) and weight == 0


def clear_if_weightless(parameters: list[Tensor], weight: Tensor) -> None:
    """Zero the gradients if a weight on the GPU is 0. Only a product of integers clears a NaN."""
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for parameter in parameters:
        if (gradient := parameter.grad) is not None and not gradient.is_sparse:
            values = in_memory_order(gradient)
            by_dtype.setdefault(integer := INTEGERS[values.itemsize], []).append(values.view(integer))
    for integer, gradients in by_dtype.items():
        scale_each(gradients, (weight > 0).to(integer))


def as_weight(weight: Any) -> Weight:
    """Check a loss's weight. One on the GPU stays there, since reading it would make the host wait."""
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


class MeanLoss:
    """Keeps the weighted mean of the losses of a batch's micro-batches."""

    def __init__(self) -> None:
        self.total: Any = 0.0
        self._sum: Any = 0.0
        self._are_weighted: set[bool] = set()

    def add(self, loss: Tensor, given: Weight, examples: int) -> float | Tensor:
        """Take in a micro-batch's loss, and return its weight: what `loss_fn` has given, or its examples."""
        self._are_weighted.add(given is not None)
        if len(self._are_weighted) > 1:
            raise PacelineError("loss_fn returned a weight for only some micro-batches. Always return it.")
        self._latest, weight = loss.detach(), examples if given is None else given
        value = self._latest.to(torch.promote_types(loss.dtype, torch.float32))
        if isinstance(weight, Tensor):
            # The mean of no tokens is NaN.
            self._sum = self._sum + torch.where(weight > 0, value * weight, 0.0)
        elif weight:
            self._sum = self._sum + value * weight
        self.total = self.total + weight
        return weight

    @property
    def is_weightless(self) -> bool:
        """Whether every weight so far is known to be 0."""
        return not isinstance(self._sum, Tensor)

    def result(self) -> tuple[Tensor, Weight]:
        """Return the whole batch's loss, and its weight if `loss_fn` gives any."""
        loss = self._latest if self.is_weightless else self._sum / self.total
        return loss, self.total if True in self._are_weighted else None


def accumulate(
    parts: Sequence[tuple[Any, int]],
    forward: Callable[[Any], tuple[Tensor, Weight]],
    backward: Callable[[Tensor], None],
    last_backward: LastBackward,
    parameters: list[Tensor],
) -> tuple[Tensor, Weight]:
    """Leave the whole batch's gradient on the parameters, and return its loss and weight.

    The total weight is known only with the last part. So the others' shares are taken of a guess, and are
    corrected before `last_backward`.
    """
    examples, mean = sum(count for _, count in parts), MeanLoss()
    guess: Any = 0.0
    for number, (part, count) in enumerate(parts, start=1):
        loss, given = forward(part)
        weight, total = mean.add(loss, given, count), mean.total
        if is_last := number == len(parts):
            correct(parameters, guess, total)
            guess = total
        send_back = partial(last_backward, weight=None if given is None else total) if is_last else backward
        if isinstance(weight, Tensor):
            if not is_last:
                guess = guess + torch.where(total == weight, weight * (examples / count), 0.0)
            # The gradient of a mean over no tokens may be NaN.
            with _gradients_only_if(weight > 0, parameters):
                send_back(loss * (weight / guess))
        elif weight:
            guess = guess or weight * examples / count
            send_back(loss * (weight / guess))
    if is_zero(weight):
        last_backward(loss if mean.is_weightless else None, weight=total)
    return mean.result()


def accumulate_apart(
    parts: Sequence[tuple[Any, int]],
    forward: Callable[[Any], tuple[Tensor, Weight]],
    send_back: Callable[[int, int, Tensor, Weight], None],
) -> tuple[Tensor, Weight]:
    """Return the whole batch's loss and weight, where the exchanges take the mean of the parts' gradients.

    `send_back` gets a part's examples, the number of parts after it, its loss and its weight.
    """
    mean = MeanLoss()
    for number, (part, count) in enumerate(parts, start=1):
        loss, given = forward(part)
        mean.add(loss, given, count)
        send_back(count, len(parts) - number, loss, given)
    return mean.result()


def correct(parameters: list[Tensor], guess: Any, total: Any) -> None:
    """Turn gradients that are shares of a guessed weight into shares of the `total`."""
    gradients = [local_part_of(parameter.grad) for parameter in parameters if parameter.grad is not None]
    if isinstance(total, Tensor):
        scale_each(gradients, torch.where(total > 0, guess / total, 1.0))
    elif guess != total:
        scale_each(gradients, guess / total)


@contextlib.contextmanager
def _gradients_only_if(condition: Tensor, parameters: list[Tensor]) -> Iterator[None]:
    """Zero the gradients made in this context unless `condition` holds, which the host need not read."""

    def keep(gradient: Tensor) -> Tensor:
        return gradient if gradient.is_sparse else gradient.where(condition, 0.0)

    with contextlib.ExitStack() as hooks:
        for parameter in parameters:
            if parameter.requires_grad:
                hooks.callback(parameter.register_hook(keep).remove)
        yield


class OomRetry:
    """Does a step's forward and backward again in smaller micro-batches, if they run out of memory.

    No other rank is involved, since nothing has been synced by then. In a trial it only holds its memory.
    """

    def __init__(self, model: nn.Module, device: torch.device, retries: bool) -> None:
        self._model, self._device, self._retries = model, device, retries
        self._steps_in_a_row = 0
        self.last_size: int | None = None

    def run(self, attempt: Callable[[int], T], size: int, examples: int, step: int) -> tuple[T, int]:
        """Return the result of `attempt` at the largest size that worked, and the size for later steps."""
        usual = size
        with rollback_point(self._model, self._device) as go_back:
            while True:
                try:
                    self.last_size = size
                    result = attempt(size)
                    break
                except (RuntimeError, MemoryError) as error:
                    size = min(size, examples)
                    if size == 1 or not self._retries or find_oom(error) is None:
                        raise
                # Only here has the error let go of the failed pass's tensors.
                size = -(-size // 2)
                log.warning(
                    "Step %d ran out of memory, and is done again in micro-batches of %d.", step, size
                )
                go_back()
        self._steps_in_a_row = self._steps_in_a_row + 1 if size < usual else 0
        return result, size if self._steps_in_a_row >= _STEPS_TO_ADOPT else usual


@contextlib.contextmanager
def rollback_point(model: nn.Module, device: torch.device) -> Iterator[Callable[[], None]]:
    """Yield a function that undoes the passes made in this context, after they have run out of memory."""
    rng_state, bindings = random_state(device), bindings_of(model)
    buffers = [in_memory_order(t) for _, table in bindings for t in table.values() if isinstance(t, Tensor)]
    values = [buffer.clone() for buffer in buffers]
    # Another optimizer's gradients may be accumulating, but copying them would cost what is lacking.
    cleared = [parameter for parameter in model.parameters() if parameter.grad is None]

    def go_back() -> None:
        for parameter in cleared:
            parameter.grad = None
        gc.collect()
        rebind(bindings)
        copy_each(buffers, values)
        set_random_state(rng_state, device)

    yield go_back


def keep_gradients(parameters: Iterable[Tensor]) -> None:
    """Copy new gradients that later micro-batches will add to, since a CUDA graph reuses their memory."""
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad = parameter.grad.clone()
