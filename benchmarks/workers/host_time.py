"""Worker: the processor time that syncing gradients adds to a step on the simulated device.

Its kernels do nothing, so all that is left is what the host spends on launching them. The simulator's NCCL
would count its copies and its waits as such time. So no variant's collectives reach another rank.
"""

import statistics
import time
import types
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import paceline
from benchlib.measuring import own_gpu, scratch_run, write_result

ALONE, DDP, OURS = "No sync", "DistributedDataParallel, bucket views", "sync=gradient"
# Both sides cut the model's 7 MiB into buckets of this size.
WIDTH, BLOCKS, BUCKET_MIB = 192, 12, 3.5
WARM_UP, REPEATS = 10, 300


def build(dtype: torch.dtype) -> nn.Module:
    """Return a model of 144 tensors."""
    kinds = (nn.LayerNorm, partial(nn.Linear, WIDTH), partial(nn.Linear, WIDTH)) * 2 * BLOCKS
    return nn.Sequential(*(kind(WIDTH) for kind in kinds)).to(own_gpu(), dtype)


def keep_bucket(_, bucket):
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def steps_of(name: str, dtype: torch.dtype, alone: dist.ProcessGroup, calls_nccl: bool) -> Iterator[float]:
    """Take a step at each `next`, and yield its processor seconds. Every variant is inside a run."""
    rule = paceline.Gradient(every=10**6) if name == OURS else paceline.NoSync()
    with scratch_run(device="cuda", sync=rule) as run:
        forward = model = build(dtype)
        run.attach(model, torch.optim.AdamW(model.parameters(), fused=True))
        if name == DDP:
            forward = DistributedDataParallel(
                model, process_group=alone, gradient_as_bucket_view=True, bucket_cap_mb=BUCKET_MIB
            )
            if not calls_nccl:
                forward.register_comm_hook(None, keep_bucket)
        transport, done = run._runtime.sync.transport, types.SimpleNamespace(wait=lambda: None)
        if calls_nccl:
            transport._nccl = alone
            transport._all_gather = lambda _, own: dist.all_reduce(own, group=alone)
        else:
            transport._nccl = types.SimpleNamespace(allreduce_coalesced=lambda *_: done)
            transport._all_gather = lambda *_: None
        transport._reduce_scatter = lambda *_: None
        inputs = torch.zeros(2 * (WARM_UP + REPEATS) * 32, WIDTH, dtype=dtype)
        for batch in run.batches(inputs):
            started = time.process_time()
            run.step(lambda batch: forward(batch).square().mean(), batch)
            yield time.process_time() - started


def step_ms(dtype: torch.dtype, alone: dist.ProcessGroup, calls_nccl: bool) -> dict[str, float]:
    steps = {name: steps_of(name, dtype, alone, calls_nccl) for name in (ALONE, DDP, OURS)}
    for each in steps.values():
        for _ in range(WARM_UP):
            next(each)
    rounds = [[next(each) for each in steps.values()] for _ in range(REPEATS)]
    for each in reversed(steps.values()):
        assert next(each, None) is None
    return {
        name: 1000 * statistics.median(times)
        for name, times in zip(steps, zip(*rounds, strict=True), strict=True)
    }


def main() -> None:
    dist.init_process_group("nccl", device_id=own_gpu())
    alone, _ = dist.new_subgroups(1)
    write_result(
        {
            f"{label}, {calls}": step_ms(dtype, alone, calls_nccl)
            for calls, calls_nccl in (("no collectives", False), ("collectives of one rank", True))
            for label, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16))
        }
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
