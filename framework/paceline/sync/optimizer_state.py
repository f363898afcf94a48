"""Optimizer state across ranks: averaging it, and copying it to ranks that have missed steps."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline.distributed.agreement import digest
from paceline.distributed.group import Group
from paceline.optimizer.shard import SHARDS
from paceline.sync.transports.base import Transport
from paceline.tensors import parameters_of

# The indices of an optimizer and of its parameter, and the name of one entry of that parameter's state.
Key = tuple[int, int, str]


class _Shape(NamedTuple):
    """Stands for a moment, which is too large to travel with the other entries."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class OptimizerStateSync:
    """Averages or copies the optimizers' moments.

    Optimizers make their state on first use, so a rank may lack some. It gets zeros for that. State that is
    sharded exists once, and is left alone.
    """

    def __init__(self, group: Group, transport: Transport, optimizers: Sequence[Optimizer]) -> None:
        self._group, self._transport, self._optimizers = group, transport, optimizers

    def average(self, rank_weights: Sequence[float]) -> None:
        """Average the moments. Counters, such as Adam's step, stay each rank's own."""
        summary = self._summary()
        if len(set(self._group.all_gather(digest(sorted(summary))))) > 1:
            for other in self._group.all_gather_tensors(summary):
                self._set({key: value for key, value in other.items() if key not in summary})
                summary = other | summary
        # NCCL sums in place what is not exact, which it cannot do on the host.
        is_offloaded = any(each in SHARDS for each in self._optimizers)
        plan = self._transport.plan(self._tensors(summary), exact=is_offloaded)
        self._transport.reduce_update_gather(plan, rank_weights)

    def copy_from(self, source: int, schedulers: Sequence[Any]) -> None:
        """Give every rank the optimizers' state and settings of `source`, and its schedulers' state."""
        schedulers = [scheduler for scheduler in schedulers if hasattr(scheduler, "state_dict")]
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        sent = None
        if self._group.rank == source:
            settings = [{name: v for name, v in group.items() if name != "params"} for group in groups]
            sent = (self._summary(), settings, [scheduler.state_dict() for scheduler in schedulers])
        summary, settings, states = self._group.all_gather_tensors(sent)[source] or ({}, [], [])
        if self._group.rank != source:
            for optimizer in itertools.filterfalse(_is_sharded, self._optimizers):
                optimizer.state.clear()
            self._set(summary)
            for group, values in zip(groups, settings, strict=True):
                group.update(values)
            for scheduler, state in zip(schedulers, states, strict=True):
                scheduler.load_state_dict(state)
        self._transport.broadcast(self._transport.plan(self._tensors(summary)), source)

    def _summary(self) -> dict[Key, Any]:
        summary: dict[Key, Any] = {}
        for which, optimizer in enumerate(self._optimizers):
            for index, parameter in enumerate(() if _is_sharded(optimizer) else parameters_of(optimizer)):
                for name, value in optimizer.state.get(parameter, {}).items():
                    is_moment = _is_moment(name, value, parameter)
                    summary[which, index, name] = (
                        _Shape(tuple(value.shape), value.dtype) if is_moment else value
                    )
        return summary

    def _set(self, summary: dict[Key, Any]) -> None:
        parameters = [parameters_of(optimizer) for optimizer in self._optimizers]
        for (which, index, name), value in summary.items():
            parameter = parameters[which][index]
            device = "cpu" if self._optimizers[which] in SHARDS else parameter.device
            if isinstance(value, _Shape) and value.shape == parameter.shape:
                value = torch.zeros_like(parameter, dtype=value.dtype, device=device)
            elif isinstance(value, _Shape):
                value = parameter.new_zeros(value.shape, dtype=value.dtype, device=device)
            self._optimizers[which].state[parameter][name] = value

    def _tensors(self, summary: dict[Key, Any]) -> list[Tensor]:
        parameters = [parameters_of(optimizer) for optimizer in self._optimizers]
        keys = sorted(key for key, value in summary.items() if isinstance(value, _Shape))
        return [self._optimizers[which].state[parameters[which][index]][name] for which, index, name in keys]


def _is_sharded(optimizer: Optimizer) -> bool:
    return optimizer in SHARDS and SHARDS[optimizer].ranks > 1


def _is_moment(name: str, value: object, parameter: Tensor) -> bool:
    if not isinstance(value, Tensor) or value.layout is not torch.strided or name == "step":
        return False
    return (value.is_floating_point() or value.is_complex()) and (value.dim() > 0 or parameter.dim() == 0)
