"""Gives an optimizer its shard, refuses what cannot be sharded, and guards the shard outside a run."""

import itertools
import logging
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline.errors import ConfigError, PacelineError
from paceline.memory.config import MemoryConfig
from paceline.optimizer.partition import partition
from paceline.optimizer.shard import SHARDS, OptimizerShard
from paceline.optimizer.traits import Traits, traits_of
from paceline.sync.rules import SyncRule, sends_gradients, sums_gradients
from paceline.tensors import address_of, parameters_of
from paceline.train.step.gradient_sync import needs_closure

log = logging.getLogger(__name__)

STATE_IS_A_SHARD = (
    "Under memory.shard, optimizer.state_dict() has only this rank's shard of the state, so a file that one "
    "rank saves cannot restore the optimizer. Set checkpoint.every or call run.save(), which save all shards."
)
_LEFT_SHARDED = (
    "This optimizer has only one rank's shard of its state, from a run under memory.shard on {} ranks. Make "
    "a new optimizer, or attach it to a run with the same ranks and memory settings."
)


def check_sharding(memory: MemoryConfig, rule: SyncRule, ranks: int, has_trainer: bool) -> None:
    """Refuse, at the start, the settings that `memory.shard` cannot work with."""
    if memory.shard == "none":
        return
    if has_trainer:
        problem = "a trainer's checkpoint has only rank 0's optimizer. Use memory.offload_optimizer=true"
    elif ranks == 1:
        return
    elif not sends_gradients(rule) and rule.island_size == 1:
        problem = (
            f"under sync={rule.name} each rank has gradients of its own, and so needs all of the optimizer. "
            "Set sync=gradient or sync.island_size, or use memory.offload_optimizer=true"
        )
    elif memory.shard == "gradients" and memory.budget is not None:
        problem = "memory.budget sends gradients only after backward. Set memory.shard=optimizer"
    elif memory.shard == "gradients" and sums_gradients(rule):
        problem = "sync.reduce=sum has no weights for its micro-batches. Set memory.shard=optimizer"
    else:
        return
    raise ConfigError(f"memory.shard={memory.shard} cannot work here, because {problem}.")


def check_fsdp(memory: MemoryConfig) -> None:
    """Refuse the settings that cannot work with a model under FSDP."""
    if memory.shard != "none":
        setting, fix = f"memory.shard={memory.shard}", "It shards the gradients and the optimizer itself."
    elif memory.offload_optimizer:
        setting, fix = (
            "memory.offload_optimizer=true",
            "Use larger islands, which divide the state among them.",
        )
    elif memory.budget is not None:
        setting, fix = f"memory.budget={memory.budget}", "Recompute with torch.utils.checkpoint."
    else:
        return
    raise ConfigError(f"{setting} cannot work with a model under FSDP, so leave it out. {fix}")


def prepare(optimizer: Optimizer, rank: int | None, ranks: int, device: torch.device, offloads: bool) -> None:
    """Give the optimizer that rank's shard, or the largest, unless it has it already or needs none."""
    _take_over(optimizer, ranks, offloads)
    if ranks == 1 and not offloads:
        return
    if optimizer not in SHARDS:
        traits = _require_traits(optimizer, ranks > 1, device, offloads)
        if rank is None:
            trained = [each for each in parameters_of(optimizer) if each.requires_grad]
            partition(trained, loads := [0] * ranks, traits.separates_rows)
            rank = loads.index(max(loads))
        SHARDS[optimizer] = OptimizerShard(rank, ranks, traits, device if offloads else None)
        SHARDS[optimizer].refresh(optimizer)
        optimizer.register_step_pre_hook(_before_step_outside_runs)
        optimizer.register_state_dict_pre_hook(_before_state_dict_outside_runs)
    SHARDS[optimizer].is_attached = True


class StateLoading:
    """Loads only this rank's shard in `optimizer.load_state_dict`, which would put all on the device."""

    _states: dict[Tensor, dict[str, Any]]

    def before(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        # torch itself refuses groups of other sizes.
        parameters = dict(zip(indices, SHARDS[optimizer].refresh(optimizer), strict=False))
        self._states = {parameters[key]: own for key, own in saved["state"].items() if key in parameters}
        return saved | {"state": {key: own for key, own in saved["state"].items() if key not in parameters}}

    def after(self, optimizer: Optimizer) -> None:
        states, self._states = self._states, {}
        SHARDS[optimizer].adopt_state(optimizer, states)
        for parameter in states.keys() & optimizer.state.keys():
            own = optimizer.state[parameter]
            # As torch has it.
            for key, value in own.items() if parameter.is_floating_point() else ():
                if isinstance(value, Tensor) and key != "step":
                    own[key] = value.to(parameter.dtype)


def _require_traits(optimizer: Optimizer, shards: bool, device: torch.device, offloads: bool) -> Traits:
    if needs_closure(optimizer):
        traits = Traits(obstacle="it calls a closure between its changes to the weights")
    elif offloads and any(group.get("capturable") for group in optimizer.param_groups):
        traits = Traits(obstacle="capturable=True needs the GPU")
    elif shards and hasattr(optimizer, "eval"):
        traits = Traits(obstacle="its eval() would move only this rank's shard of the weights")
    elif _have_common_memory(parameters_of(optimizer)):
        traits = Traits(obstacle="two of its parameters share memory")
    else:
        traits = traits_of(optimizer, torch.device("cpu") if offloads else device)
    if traits.obstacle or (shards and not traits.separates_tensors):
        keys = " and ".join(["memory.shard"] * shards + ["memory.offload_optimizer"] * offloads)
        cause = traits.obstacle or "its step on one tensor depends on the others, or on chance"
        raise ConfigError(
            f"{type(optimizer).__name__} cannot work with {keys}, because {cause}. Choose another optimizer, "
            "or leave that setting out."
        )
    return traits


def _take_over(optimizer: Optimizer, ranks: int, offloads: bool) -> None:
    """Undo an earlier run's offload, unless this run has the same settings."""
    if (shard := SHARDS.get(optimizer)) and (shard.ranks, shard.offloads) != (ranks, offloads):
        if shard.ranks > 1:
            raise PacelineError(_LEFT_SHARDED.format(shard.ranks))
        del SHARDS[optimizer]
        optimizer.load_state_dict(optimizer.state_dict())


def _before_step_outside_runs(optimizer: Optimizer, *_: object) -> None:
    if (shard := SHARDS.get(optimizer)) and not shard.is_attached:
        _take_over(optimizer, 1, offloads=False)


def _before_state_dict_outside_runs(optimizer: Optimizer) -> None:
    if (shard := SHARDS.get(optimizer)) and shard.ranks > 1 and not shard.is_attached:
        log.warning("%s", STATE_IS_A_SHARD)


def _have_common_memory(parameters: list[Tensor]) -> bool:
    dense = sorted(
        (each for each in set(parameters) if each.is_contiguous() and each.numel()), key=address_of
    )
    return any(address_of(one) + one.nbytes > address_of(other) for one, other in itertools.pairwise(dense))
