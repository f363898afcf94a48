"""Saves each rank's shard of an optimizer's state, and reads any shard or the whole from those."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline._torch import is_zero_redundancy, shard_of, state_dict_without_hooks
from paceline.checkpoint.tree import StoredShard, StoredTensor
from paceline.optimizer.offload import laid_out_as
from paceline.optimizer.shard import SHARDS, device_for, moved
from paceline.tensors import is_sharded, parameters_of

# What `saved_state` has returned for one optimizer on one rank.
Saved = Mapping[str, Any]


def saved_state(optimizer: Optimizer) -> dict[str, Any]:
    """Return the optimizer's `state`. A shard also has `rows`: its start and stop in each cut tensor."""
    places = {parameter: index for index, parameter in enumerate(parameters_of(optimizer))}
    if is_zero_redundancy(optimizer):
        state = {places[parameter]: own for parameter, own in _holder_of(optimizer).state.items()}
        return {"state": state_dict_without_hooks(optimizer, Optimizer) | {"state": state}, "rows": {}}
    if (shard := SHARDS.get(optimizer)) is None or shard.ranks == 1:
        return {"state": optimizer.state_dict()}
    cut = {places[each]: span.rows for each, span in shard.own.items() if span.rows and each in places}
    return {
        "state": state_dict_without_hooks(optimizer, type(optimizer)),
        "rows": {index: (rows.start, rows.stop) for index, rows in cut.items()},
    }


def needs_shards(optimizer: Optimizer, saved: Saved) -> bool:
    """Say whether the optimizer's own `load_state_dict` would get too little, or take too much memory."""
    has_fsdp = any(map(is_sharded, parameters_of(optimizer)))
    return is_a_shard(saved) or has_fsdp or optimizer in SHARDS or is_zero_redundancy(optimizer)


def is_a_shard(saved: Saved) -> bool:
    """Say whether other ranks have saved other parts of the state."""
    states = (each for each in saved["state"].get("state", {}).values() if isinstance(each, dict))
    return "rows" in saved or any(isinstance(value, StoredShard) for own in states for value in own.values())


def restore_shard(optimizer: Optimizer, by_rank: Sequence[Saved], loaded: Callable[[Any], Any]) -> None:
    """Give the optimizer the state of the rows that this rank owns. `loaded` reads a value's tensors."""
    holder, shard = _holder_of(optimizer), SHARDS.get(optimizer)
    # Some optimizers keep a count among the parameters' states.
    shared = {key: value for key, value in by_rank[0]["state"]["state"].items() if not isinstance(key, int)}
    settings = loaded({**by_rank[0]["state"], "state": shared})
    holder.state.clear()
    optimizer.load_state_dict(settings)
    is_on_host, held = shard is not None and shard.offloads, set(parameters_of(holder))
    if shard:
        shard.refresh(optimizer)
    groups = [(group, parameter) for group in optimizer.param_groups for parameter in group["params"]]
    for index, (group, parameter) in enumerate(groups):
        parts = [
            (saved.get("rows", {}).get(index), saved["state"]["state"][index])
            for saved in by_rank
            if index in saved["state"]["state"]
        ]
        if not parts or parameter not in (shard.own if shard else held):
            continue
        rows = shard.own[parameter].rows if shard else _local_rows(parameter)
        state = {}
        for key, value in parts[0][1].items():
            device = device_for(key, parameter, group, is_on_host)
            is_cut = rows is not None or parts[0][0] or isinstance(value, StoredShard)
            if is_cut and isinstance(value, StoredTensor | StoredShard) and value.shape:
                stored = dict(_with_rows(span, own[key]) for span, own in parts)
                state[key] = _read_rows(stored, range(len(parameter)) if rows is None else rows, device)
                state[key] = _sharded_as(parameter, state[key])
            else:
                state[key] = moved(loaded(value), device)
        holder.state[parameter] = {
            key: laid_out_as(parameter, value) if isinstance(value, Tensor) else value
            for key, value in state.items()
        }


def _holder_of(optimizer: Any) -> Optimizer:
    """Return the optimizer that has the state, which ZeroRedundancyOptimizer wraps."""
    holder: Optimizer = optimizer.optim if is_zero_redundancy(optimizer) else optimizer
    return holder


def _local_rows(parameter: Tensor) -> range | None:
    shard = shard_of(parameter)
    return shard and range(shard[1][0], shard[1][0] + len(shard[0]))


def _with_rows(span: Any, stored: StoredTensor | StoredShard) -> tuple[range, StoredTensor]:
    """Return the rows that a saved entry of the state has, and its tensor."""
    if isinstance(stored, StoredShard):
        return range(stored.offset[0], stored.offset[0] + stored.local.shape[0]), stored.local
    return range(*span or stored.shape[:1]), stored


def _sharded_as(parameter: Any, rows: Tensor) -> Tensor:
    if not is_sharded(parameter):
        return rows
    sharded: Tensor = type(parameter).from_local(
        rows, parameter.device_mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
    )
    return sharded


def _read_rows(stored: Mapping[range, StoredTensor], rows: range, device: torch.device) -> Tensor:
    first = next(iter(stored.values()))
    tensor = torch.empty(len(rows), *first.shape[1:], dtype=first.dtype, device=device)
    for theirs, saved in stored.items():
        if (start := max(rows.start, theirs.start)) < (stop := min(rows.stop, theirs.stop)):
            target = tensor[start - rows.start : stop - rows.start]
            if saved.order == sorted(saved.order):
                saved.read_part_into(target, (start - theirs.start) * tensor[0].numel())
            else:
                target.copy_(saved.read()[start - theirs.start : stop - theirs.start])
    return tensor
