"""Averages optimizer state over the ranks, and copies it to ranks that have missed steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline.distributed.agreement import digest
from paceline.distributed.group import Group
from paceline.optimizer.shard import SHARDS
from paceline.sync.transports.base import Transport
from paceline.sync.transports.islands import island_totals
from paceline.tensors import parameters_of

# The indices of an optimizer and of its parameter, and the name of one entry of that parameter's state.
Key = tuple[int, int, str]


class _Shape(NamedTuple):
    """Stands for a moment, which is too large to travel with the other entries."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class OptimizerStateSync:
    """Averages or copies the optimizers' moments.

    Optimizers make their state on first use, so a rank may lack some. It gets zeros for that. Sharded state
    exists once in an island. It goes to the same place in the others, through `between`.
    """

    def __init__(
        self,
        group: Group,
        transport: Transport,
        optimizers: Sequence[Optimizer],
        between: tuple[Group, Transport] | None = None,
    ) -> None:
        whole = [each for each in optimizers if not _is_sharded(each)]
        self._whole = _Moments(group, transport, whole)
        self._group, self._optimizers = group, optimizers
        sharded = list(filter(_is_sharded, optimizers))
        self._shards = _Moments(*between, sharded) if between and sharded else None

    def average(self, rank_weights: Sequence[float]) -> None:
        """Average the moments. Counters, such as Adam's step, stay each rank's own."""
        self._whole.average(rank_weights)
        if shards := self._shards:
            shards.average(island_totals(rank_weights, self._group.size // shards.group.size))

    def copy_from(self, source: int, schedulers: Sequence[Any]) -> None:
        """Give every rank the optimizers' state and settings of `source`, and its schedulers' state."""
        schedulers = [scheduler for scheduler in schedulers if hasattr(scheduler, "state_dict")]
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        sent = None
        if self._group.rank == source:
            settings = [{name: v for name, v in group.items() if name != "params"} for group in groups]
            sent = (settings, [scheduler.state_dict() for scheduler in schedulers])
        settings, states = self._group.all_gather_tensors(sent)[source] or ([], [])
        if self._group.rank != source:
            for group, values in zip(groups, settings, strict=True):
                group.update(values)
            for scheduler, state in zip(schedulers, states, strict=True):
                scheduler.load_state_dict(state)
        self._whole.copy_from(source)
        if shards := self._shards:
            shards.copy_from(source * shards.group.size // self._group.size)


class _Moments:
    """Averages or copies the state of optimizers that hold the same elements on all ranks of a group."""

    def __init__(self, group: Group, transport: Transport, optimizers: Sequence[Optimizer]) -> None:
        self.group, self._transport, self._optimizers = group, transport, optimizers

    def average(self, rank_weights: Sequence[float]) -> None:
        summary = self._summary()
        if len(set(self.group.all_gather(digest(sorted(summary))))) > 1:
            for other in self.group.all_gather_tensors(summary):
                self._set({key: value for key, value in other.items() if key not in summary})
                summary = other | summary
        # NCCL sums in place what is not exact, which it cannot do on the host.
        plan = self._transport.plan(self._tensors(summary), exact=any(map(_is_offloaded, self._optimizers)))
        self._transport.reduce_update_gather(plan, rank_weights)

    def copy_from(self, source: int) -> None:
        is_source = self.group.rank == source
        summary = self.group.all_gather_tensors(self._summary() if is_source else {})[source]
        if not is_source:
            for optimizer in self._optimizers:
                optimizer.state.clear()
            self._set(summary)
        self._transport.broadcast(self._transport.plan(self._tensors(summary)), source)

    def _summary(self) -> dict[Key, Any]:
        summary: dict[Key, Any] = {}
        for which, optimizer in enumerate(self._optimizers):
            for index, parameter in enumerate(parameters_of(optimizer)):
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
            device = "cpu" if _is_offloaded(self._optimizers[which]) else parameter.device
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


def _is_offloaded(optimizer: Optimizer) -> bool:
    return optimizer in SHARDS and SHARDS[optimizer].offloads


def _is_moment(name: str, value: object, parameter: Tensor) -> bool:
    if not isinstance(value, Tensor) or value.layout is not torch.strided or name == "step":
        return False
    return (value.is_floating_point() or value.is_complex()) and (value.dim() > 0 or parameter.dim() == 0)
