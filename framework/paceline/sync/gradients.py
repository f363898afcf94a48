"""Combining the ranks' gradients where they lie."""

import functools
import operator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline.errors import PacelineError
from paceline.sync import meetings
from paceline.sync.layout import largest_magnitudes, scale_each
from paceline.sync.meetings import Ticket
from paceline.sync.mixer import naming
from paceline.sync.replica import Replica, parameters_of
from paceline.sync.transports.base import Transport
from paceline.world.world import World

_NEVER = 2**62
# Each overflow halves the loss scale, so after this many the scale is not the cause.
_MOST_OVERFLOWS = 32


class Offer(NamedTuple):
    """What a rank says before an exchange."""

    optimizer: int
    nbytes: int
    rates: int  # A hash of the learning rates.
    missing: int  # Bit i is set if parameter i has no gradient.
    weight: float | None  # None if it is on the GPU.
    is_scaled: bool


class Gradients:
    def __init__(
        self, world: World, replica: Replica, transport: Transport, sums: bool, check_finite: bool
    ) -> None:
        self._world, self._replica, self._transport, self._sums = world, replica, transport, sums
        self._check_finite = check_finite
        self._first_bad_step: Tensor | None = None
        self._overflows: Tensor | int = 0

    def offer(self, optimizer: Optimizer, weight: float | Tensor, is_scaled: bool) -> tuple[object, ...]:
        parameters = parameters_of(optimizer)
        missing = sum(1 << index for index, parameter in enumerate(parameters) if parameter.grad is None)
        nbytes = sum(parameter.nbytes for parameter in parameters)
        on_host = None if isinstance(weight, Tensor) else weight
        rates = hash(tuple(g["lr"] for g in optimizer.param_groups if isinstance(g.get("lr"), int | float)))
        return tuple(
            Offer(self._replica.optimizers.index(optimizer), nbytes, rates, missing, on_host, is_scaled)
        )

    def exchange(self, tickets: list[Ticket], own_weight: float | Tensor) -> None:
        """A rank whose batches have run out takes part with no weight, and keeps no gradient."""
        offers = {r: Offer(*t.value) for r, t in enumerate(tickets) if t.purpose == meetings.GRADIENTS}
        first = _require_one_optimizer(offers)
        parameters = parameters_of(self._replica.optimizers[first.optimizer])
        unused = functools.reduce(operator.and_, (offer.missing for offer in offers.values()))
        used = [parameter for index, parameter in enumerate(parameters) if not unused >> index & 1]
        gradients = {f"The gradient of {self._replica.name_of(p)}": self._dense_gradient(p) for p in used}
        tensors, steps = list(gradients.values()), [ticket.steps for ticket in tickets]
        plan = self._transport.plan(tensors, divide_first=True)
        checks_now = self._world.device.type == "cpu" and not first.is_scaled
        weights = self._weights(offers, tensors, own_weight)
        if self._check_finite and not checks_now and tensors and weights[self._world.rank]:
            self._note_if_not_finite(plan.views, steps[self._world.rank], first.is_scaled)
        with naming(gradients, steps):
            self._transport.mix(plan, weights, check_finite=self._check_finite and checks_now)
        if self._sums:
            scale_each(tensors, len(offers))
        if self._world.rank not in offers:
            for parameter in used:
                parameter.grad = None

    def require_finite(self) -> None:
        """On a GPU, looking at every step would make the host wait. All ranks call this now and then."""
        steps = self._world.gather(_NEVER if self._first_bad_step is None else int(self._first_bad_step))
        if (step := min(steps)) != _NEVER:
            raise PacelineError(
                f"A gradient held NaN or infinity on rank {steps.index(step)} at step {step}, and has "
                "reached every rank. Lower the learning rate, or check that rank's data. "
                "sync.check_finite=false turns this check off."
            )

    def forget_faults(self) -> None:
        self._first_bad_step, self._overflows = None, 0

    def _note_if_not_finite(self, views: list[Tensor], step: int, is_scaled: bool) -> None:
        is_fine = largest_magnitudes(views).isfinite().all()
        if is_scaled:
            self._overflows = torch.where(is_fine, 0, self._overflows + 1)
            is_fine = self._overflows < _MOST_OVERFLOWS
        bad_step = torch.where(is_fine, _NEVER, step)
        earlier = self._first_bad_step
        self._first_bad_step = bad_step if earlier is None else torch.minimum(earlier, bad_step)

    def _weights(self, offers: dict[int, Offer], tensors: list[Tensor], own: float | Tensor) -> list[float]:
        ranks = range(self._world.size)
        equal = [float(rank in offers) for rank in ranks]
        if all(offer.weight is not None for offer in offers.values()):
            weights = [offers[rank].weight or 0.0 if rank in offers else 0.0 for rank in ranks]
            return weights if any(weights) else equal
        # Reading a weight would wait for the GPU, so each rank scales its gradients there instead.
        own = torch.zeros((), dtype=torch.float32, device=self._world.device).add_(own)
        self._transport.mix(self._transport.plan([mean := own.clone()]), equal)
        scale_each(tensors, torch.where(mean > 0, own / mean, 1.0))
        has_no_weight = own == 0
        for tensor in tensors:
            tensor.masked_fill_(has_no_weight, 0)  # The gradient of a mean over no tokens may be NaN.
        return equal

    def _dense_gradient(self, parameter: Tensor) -> Tensor:
        """Every rank's must have the same strides."""
        gradient = parameter.grad
        if gradient is None:
            parameter.grad = gradient = torch.zeros_like(parameter)
        elif gradient.layout is not torch.strided:
            raise PacelineError(
                f"{self._replica.name_of(parameter)} has a sparse gradient, which cannot be synced. "
                "Build it with sparse=False, or choose sync=average with no warm-up."
            )
        elif gradient.stride() != parameter.stride():
            parameter.grad = gradient = torch.empty_like(parameter).copy_(gradient)
        return gradient


def _require_one_optimizer(offers: dict[int, Offer]) -> Offer:
    (first_rank, first), *others = offers.items()
    for rank, offer in others:
        if offer[:2] != first[:2]:
            raise PacelineError(
                f"The ranks are out of step: rank {first_rank} syncs the gradients of {_named(first)}, but "
                f"rank {rank} those of {_named(offer)}. Step the same optimizers in the same order."
            )
        if offer.rates != first.rates:
            raise PacelineError(
                f"Rank {rank} has another learning rate than rank {first_rank}, so their weights would "
                "part. Pass the scheduler to run.attach as scheduler=..., which keeps it in step."
            )
    return first


def _named(offer: Offer) -> str:
    return f"optimizer {offer.optimizer} ({offer.nbytes} bytes)"
