"""Worker: a step's time and a rank's memory with a sharded optimizer, beside ZeroRedundancyOptimizer."""

import sys
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import paceline
from benchlib import models
from benchlib.drifting import require_close
from benchlib.measuring import interleaved_ms, own_gpu, scratch_run, write_result
from benchlib.workloads import Gpt
from workers.gradient_step import OwnBatches, alone

DDP, ZERO = "DistributedDataParallel", "With ZeroRedundancyOptimizer"
OPTIMIZER, GRADIENTS, OFFLOADED = "optimizer", "gradients", "gradients, offloaded"
WARM_UPS, REPEATS, LENGTH = 3, 21, 16


def with_ddp(model: nn.Module, batches: list, shards: bool = False) -> Iterator[None]:
    """Take one step at each `next` after the first. The gradients lie in the buckets, which saves a copy."""
    if shards:
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, fused=True
        )
    else:
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    # Where memory is measured, this keeps it from building its buckets again, and holding both sets at once.
    options = {"gradient_as_bucket_view": True, "find_unused_parameters": batches[0].is_cuda}
    return alone(DistributedDataParallel(model, **options), optimizer, batches)


def with_paceline(
    model: nn.Module, batches: list, shard: str, offloads: bool = False, transport: str = "auto"
) -> Iterator[None]:
    memory = paceline.MemoryConfig(shard=shard, offload_optimizer=offloads)
    rule = paceline.Gradient(transport=transport, check_finite=batches[0].is_cpu)
    with scratch_run(device=batches[0].device.type, sync=rule, memory=memory) as run:
        run.attach(model, torch.optim.AdamW(model.parameters(), fused=True))
        for batch in run.batches(OwnBatches(batches)):
            # Paceline watches every module's calls until its own model's next, which would slow the peers.
            run._runtime.memory._phases.evals.disarm()
            yield
            run.step(model, batch)


VARIANTS = {
    DDP: with_ddp,
    ZERO: partial(with_ddp, shards=True),
    OPTIMIZER: partial(with_paceline, shard="optimizer"),
    f"{OPTIMIZER}, over gloo": partial(with_paceline, shard="optimizer", transport="collective"),
    GRADIENTS: partial(with_paceline, shard="gradients"),
    f"{GRADIENTS}, over gloo": partial(with_paceline, shard="gradients", transport="collective"),
    OFFLOADED: partial(with_paceline, shard="gradients", offloads=True),
}


def step_ms() -> dict[str, float]:
    """Check that all variants reach the same weights, and return the median time of each one's step."""
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    batches, steps, weights = list(models.batches(WARM_UPS + REPEATS + 1)), {}, []
    for name in [ZERO, *(each for each in VARIANTS if each not in (DDP, ZERO, OFFLOADED))]:
        (model := models.build("large")).tokens.weight.data.mul_(0.02)
        steps[name] = VARIANTS[name](model, batches)
        for _ in range(1 + WARM_UPS):
            next(steps[name])
        weights.append(model.tokens.weight.detach().clone())
        require_close(name, weights[-1:], weights[:1], 1e-6)
    times = interleaved_ms({name: partial(next, step) for name, step in steps.items()}, REPEATS, warm_ups=0)
    for step in reversed(steps.values()):
        next(step, None)
    return times


class Scored(Gpt):
    def forward(self, text: torch.Tensor) -> torch.Tensor:
        return super().forward(text).mean()


def peak(name: str, layers: str, width: str, vocabulary: str) -> dict[str, int] | None:
    """Return the parameters' bytes, and the peak above cuBLAS's workspaces, or None if memory ran out."""
    dist.init_process_group("nccl", device_id=(device := own_gpu()))
    try:
        with device:
            model, batches = (
                Scored(LENGTH, int(layers), int(width), int(vocabulary)),
                [torch.zeros(1, LENGTH).long()] * 3,
            )
            nn.Linear(8, 8)(torch.zeros(2, 8, requires_grad=True)).sum().backward()
        workspace_bytes = torch.cuda.memory_allocated() - models.size_bytes(model)
        for _ in VARIANTS[name](model, batches):
            pass
    except (torch.OutOfMemoryError, paceline.PeerError):
        return None
    return {"size": models.size_bytes(model), "peak": torch.cuda.max_memory_allocated() - workspace_bytes}


if __name__ == "__main__":
    write_result(step_ms() if sys.argv[1] == "time" else peak(*sys.argv[2:]))
