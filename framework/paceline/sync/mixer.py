"""What a sync does to the model, once the ranks have met."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.errors import PacelineError
from paceline.sync.replica import Replica
from paceline.sync.transports.base import NotFinite, Plan, Transport


class Mixer:
    def __init__(self, replica: Replica, transport: Transport, check_finite: bool) -> None:
        self._replica, self._transport, self._check_finite = replica, transport, check_finite
        self._plans: dict[str, Plan] = {}
        self._planned_version = -1

    def copy_from(self, source: int, tensors: Sequence[Tensor]) -> None:
        self._transport.broadcast(self._transport.plan(tensors), source)

    def average(self, weights: Sequence[float], steps: Sequence[int]) -> None:
        replica = self._replica
        try:
            self._transport.mix(self._plan("trained"), weights, check_finite=self._check_finite)
        except NotFinite as fault:
            raise _not_finite(_name_of(fault.view, replica.trained), fault.rank, steps) from None
        self.average_buffers(weights, steps)

    def average_buffers(self, weights: Sequence[float], steps: Sequence[int]) -> None:
        """Integer buffers, such as BatchNorm's counter, come whole from the rank that did the most."""
        plan = self._plan("averaged")
        # Infinity is at home in a buffer, such as an attention mask. Only NaN is a fault.
        if self._check_finite and plan.views and _any_nan(plan.views):
            name = next(name for name, t in self._replica.averaged.items() if t.isnan().any())
            raise _not_finite(name, self._transport.rank, steps)
        self._transport.mix(plan, weights)
        self._transport.broadcast(self._plan("copied"), source=list(weights).index(max(weights)))

    def _plan(self, group: str) -> Plan:
        if self._planned_version != self._replica.version:
            self._plans, self._planned_version = {}, self._replica.version
        if group not in self._plans:
            tensors = list(getattr(self._replica, group).values())
            self._plans[group] = self._transport.plan(tensors, exact=group == "averaged")
        return self._plans[group]


def _not_finite(name: str, rank: int, steps: Sequence[int]) -> PacelineError:
    return PacelineError(
        f"{name} holds NaN or infinity on rank {rank} at step {steps[rank]}, so the run stops before a "
        "sync spreads it. Lower the learning rate, clip gradients, or check that rank's data. "
        "sync.check_finite=false turns this check off."
    )


def _name_of(view: Tensor, tensors: dict[str, Tensor]) -> str:
    """The tensor that starts nearest below the view."""
    below = [name for name, tensor in tensors.items() if tensor.data_ptr() <= view.data_ptr()]
    return max(below, key=lambda name: tensors[name].data_ptr())


def _any_nan(views: list[Tensor]) -> bool:
    return bool(torch.stack([view.max().isnan().to(views[0].device) for view in views]).any())
