"""Refuses, or warns of, torch's own distributed wrappers where they do not go with a run's settings."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer

from paceline._torch import is_zero_redundancy
from paceline.distributed.topology import Topology
from paceline.errors import ConfigError, PacelineError
from paceline.fsdp import NOT_SHARDED, fsdp_modules_in, reshard_modules
from paceline.sync.rules import SyncRule, never_syncs, sends_gradients, sums_gradients
from paceline.tensors import is_sharded, local_tensor

_USE_THE_MESH = (
    "Call fully_shard(module, mesh=run.island_mesh), and set sync.island_size to the ranks of a mesh."
)


def check_compatible(
    model: nn.Module, optimizers: Sequence[Optimizer], rule: SyncRule, topology: Topology
) -> None:
    """Check the wrappers that keep whole copies of a model."""
    world = topology.world
    if topology.island.size > 1 and fsdp_modules_in(model) and any(isinstance(o, LBFGS) for o in optimizers):
        raise PacelineError("LBFGS takes all parameters as one vector, but FSDP shards them. Use another.")
    if topology.island.size > 1 and any(map(is_zero_redundancy, optimizers)):
        raise PacelineError(
            "ZeroRedundancyOptimizer cannot work with islands. Use a plain optimizer, and set "
            "memory.shard=optimizer, which shards it inside each island."
        )
    if never_syncs(rule):
        return
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        world.worker.findings.warn(
            "ddp_wrapper",
            "The model is still wrapped in DistributedDataParallel, which all-reduces the gradients at every "
            f"step on top of sync={rule.name}, and holds a second copy of them. Remove the wrapper, and give "
            "run.attach the model itself. sync=gradient does what the wrapper did.",
            on_all_ranks=True,
        )
    elif world.size > 1 and not sends_gradients(rule) and any(map(is_zero_redundancy, optimizers)):
        raise PacelineError(
            f"ZeroRedundancyOptimizer needs the same gradients on all ranks, but under sync={rule.name} each "
            "has its own, so every weight would learn from one rank's data. Set sync=gradient, or use a "
            "plain optimizer."
        )


def fsdp_ranks(model: nn.Module) -> list[int] | None:
    """Return the ranks over which FSDP has sharded the model, if it has. Raise for any other sharding."""
    reshard_modules(modules := fsdp_modules_in(model))
    meshes: dict[tuple[int, ...], str] = {}
    tensor: Any
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not is_sharded(tensor):
            if modules and tensor.requires_grad:
                raise PacelineError(NOT_SHARDED.format(name))
        elif not modules or [str(each) for each in tensor.placements] != ["S(0)"]:
            raise PacelineError(
                f"{name} is a DTensor with the placements {tensor.placements}, but Paceline trains only "
                f"those that FSDP has sharded by rows over a mesh of one dimension. {_USE_THE_MESH}"
            )
        elif local_tensor(tensor).device.type != tensor.device_mesh.device_type:
            raise PacelineError(
                f"{name} is on {local_tensor(tensor).device}, but its mesh is not. Leave out "
                "CPUOffloadPolicy, and call model.to_empty for a model on the meta device."
            )
        else:
            meshes.setdefault(tuple(tensor.device_mesh.mesh.tolist()), name)
    if len(meshes) > 1:
        raise PacelineError(
            f"{' and '.join(meshes.values())} are sharded over different ranks. {_USE_THE_MESH}"
        )
    return list(next(iter(meshes))) if meshes else None


def fit_islands_to(ranks: list[int], rule: SyncRule, topology: Topology) -> None:
    """Check that FSDP's ranks are an island. In a run with no islands, all ranks may be, and become one."""
    world, island = topology.world, topology.island
    if rule.asynchronous or sums_gradients(rule):
        setting = f"sync={rule.name}" if rule.asynchronous else "sync.reduce=sum"
        raise ConfigError(
            f"{setting} cannot work with FSDP, whose ranks take a mean together. Set sync=gradient."
        )
    if island.size == 1 < world.size and ranks == list(world.global_ranks):
        topology.form_one_island()
    elif world.size > 1 and ranks != list(island.global_ranks):
        raise ConfigError(
            f"FSDP has sharded the model over ranks {ranks}, but with sync.island_size={rule.island_size} "
            f"this rank's island is {list(island.global_ranks)}. {_USE_THE_MESH}"
        )
