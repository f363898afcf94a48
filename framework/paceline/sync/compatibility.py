"""Refusing, or warning of, torch's own distributed wrappers where they do not go with a sync rule."""

import sys
from collections.abc import Sequence

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from paceline._torch import is_zero_redundancy
from paceline.distributed.group import Group
from paceline.errors import PacelineError
from paceline.sync.rules import Gradient, NoSync, SyncRule


def check_compatible(model: nn.Module, optimizers: Sequence[Optimizer], rule: SyncRule, group: Group) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if _is_instance(tensor, "torch.distributed.tensor", "DTensor"):
            raise PacelineError(
                f"{name} is a DTensor, but Paceline syncs whole copies of a model, and cannot train a "
                "sharded one. Leave out fully_shard or parallelize_module. To save memory, set "
                "memory.shard, memory.offload_optimizer or memory.budget."
            )
    if isinstance(rule, NoSync):
        return
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        group.worker.findings.warn(
            "ddp_wrapper",
            "The model is still wrapped in DistributedDataParallel, which all-reduces the gradients at every "
            f"step on top of sync={rule.name}, and holds a second copy of them. Remove the wrapper, and give "
            "run.attach the model itself. sync=gradient does what the wrapper did.",
            on_all_ranks=True,
        )
    elif group.size > 1 and not isinstance(rule, Gradient) and any(map(is_zero_redundancy, optimizers)):
        raise PacelineError(
            f"ZeroRedundancyOptimizer needs the same gradients on all ranks, but under sync={rule.name} each "
            "has its own, so every weight would learn from one rank's data. Set sync=gradient, or use a "
            "plain optimizer."
        )


def _is_instance(value: object, module: str, name: str) -> bool:
    """Test for a class without importing its module, which is slow."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
