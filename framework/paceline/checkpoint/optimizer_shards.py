"""Saving each rank's shard of an optimizer's state, and reading any shard or the whole from those."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline._torch import is_zero_redundancy, state_dict_without_hooks
from paceline.checkpoint.tree import StoredTensor
from paceline.optimizer.offload import laid_out_as
from paceline.optimizer.shard import SHARDS, device_for, moved
from paceline.tensors import parameters_of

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
    return "rows" in saved or optimizer in SHARDS or is_zero_redundancy(optimizer)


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
        shard.follow(optimizer)
    groups = [(group, parameter) for group in optimizer.param_groups for parameter in group["params"]]
    for index, (group, parameter) in enumerate(groups):
        parts = [
            (saved.get("rows", {}).get(index), saved["state"]["state"][index])
            for saved in by_rank
            if index in saved["state"]["state"]
        ]
        if not parts or parameter not in (shard.own if shard else held):
            continue
        rows = shard.own[parameter].rows if shard else None
        state = {}
        for key, value in parts[0][1].items():
            device = device_for(key, parameter, group, is_on_host)
            if isinstance(value, StoredTensor) and value.shape and (rows or parts[0][0]):
                stored = [(range(*span or value.shape[:1]), own[key]) for span, own in parts]
                state[key] = _read_rows(stored, rows or range(len(parameter)), device)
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


def _read_rows(stored: Sequence[tuple[range, StoredTensor]], rows: range, device: torch.device) -> Tensor:
    _, first = stored[0]
    tensor = torch.empty(len(rows), *first.shape[1:], dtype=first.dtype, device=device)
    for theirs, saved in stored:
        if (start := max(rows.start, theirs.start)) < (stop := min(rows.stop, theirs.stop)):
            target = tensor[start - rows.start : stop - rows.start]
            if saved.order == sorted(saved.order):
                saved.read_part_into(target, (start - theirs.start) * tensor[0].numel())
            else:
                target.copy_(saved.read()[start - theirs.start : stop - theirs.start])
    return tensor
