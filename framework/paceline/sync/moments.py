"""Optimizer state across ranks: averaging it, and copying it to ranks that have fallen behind."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline.distributed.world import World
from paceline.sync.replica import digest, parameters_of
from paceline.sync.transports.base import Transport

# The indices of an optimizer and of its parameter, and the name of one entry of that parameter's state.
Key = tuple[int, int, str]


class _Shape(NamedTuple):
    """Stands for a moment, which is too large to travel with the other entries."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Moments:
    """Optimizers make their state on first use, so a rank may lack some. It gets zeros for that."""

    def __init__(self, world: World, transport: Transport, optimizers: Sequence[Optimizer]) -> None:
        self._world, self._transport, self._optimizers = world, transport, optimizers

    def average(self, weights: Sequence[float]) -> None:
        """Counters, such as Adam's step, stay each rank's own."""
        outline = self._outline()
        if len(set(self._world.gather(digest(sorted(outline))))) > 1:
            for other in self._world.gather_values(outline):
                self._set({key: value for key, value in other.items() if key not in outline})
                outline = other | outline
        self._transport.mix(self._transport.plan(self._tensors(outline)), weights)

    def copy_from(self, source: int, followers: Sequence[Any]) -> None:
        """`followers` are what steps with the optimizers: schedulers and the scaler."""
        followers = [follower for follower in followers if hasattr(follower, "state_dict")]
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        offer = None
        if self._world.rank == source:
            settings = [{name: v for name, v in group.items() if name != "params"} for group in groups]
            offer = (self._outline(), settings, [follower.state_dict() for follower in followers])
        outline, settings, states = self._world.gather_values(offer)[source] or ({}, [], [])
        if self._world.rank != source:
            for optimizer in self._optimizers:
                optimizer.state.clear()
            self._set(outline)
            for group, values in zip(groups, settings, strict=True):
                group.update(values)
            for follower, state in zip(followers, states, strict=True):
                follower.load_state_dict(state)
        self._transport.broadcast(self._transport.plan(self._tensors(outline)), source)

    def _outline(self) -> dict[Key, Any]:
        outline: dict[Key, Any] = {}
        for which, optimizer in enumerate(self._optimizers):
            for index, parameter in enumerate(parameters_of(optimizer)):
                for name, value in optimizer.state.get(parameter, {}).items():
                    is_moment = _is_moment(name, value, parameter)
                    outline[which, index, name] = (
                        _Shape(tuple(value.shape), value.dtype) if is_moment else value
                    )
        return outline

    def _set(self, outline: dict[Key, Any]) -> None:
        parameters = [parameters_of(optimizer) for optimizer in self._optimizers]
        for (which, index, name), value in outline.items():
            parameter = parameters[which][index]
            if isinstance(value, _Shape) and value.shape == parameter.shape:
                value = torch.zeros_like(parameter, dtype=value.dtype)
            elif isinstance(value, _Shape):
                value = parameter.new_zeros(value.shape, dtype=value.dtype)
            self._optimizers[which].state[parameter][name] = value

    def _tensors(self, outline: dict[Key, Any]) -> list[Tensor]:
        parameters = [parameters_of(optimizer) for optimizer in self._optimizers]
        keys = sorted(key for key, value in outline.items() if isinstance(value, _Shape))
        return [self._optimizers[which].state[parameters[which][index]][name] for which, index, name in keys]


def _is_moment(name: str, value: object, parameter: Tensor) -> bool:
    if not isinstance(value, Tensor) or value.layout is not torch.strided or name == "step":
        return False
    return (value.is_floating_point() or value.is_complex()) and (value.dim() > 0 or parameter.dim() == 0)
