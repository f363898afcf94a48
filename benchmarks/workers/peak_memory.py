"""Worker: each variant's peak allocated bytes, by torch's own counters and not by Paceline's meter."""

import contextlib
import gc
import os
import sys
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel

import paceline
from benchlib import models, peers
from benchlib.launching import backend_for
from benchlib.measuring import (
    allocation_profile,
    own_gpu,
    peak_of,
    scratch_run,
    shared_memory_bytes,
    write_result,
)

STEPS, PERIOD = 5, 2
# Four fragments, of which one is in flight during every step.
STREAMED = {"every": 4, "overlap_steps": 1}


def train(model, optimizer, batches, after_step=lambda: None) -> None:
    for batch in batches:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
        after_step()


def backend_on(device: torch.device) -> str:
    gpus = torch.cuda.device_count() if device.type == "cuda" else 0
    return backend_for(int(os.environ["WORLD_SIZE"]), gpus)


def join(device: torch.device) -> None:
    backend = backend_on(device)
    if not dist.is_initialized():
        dist.init_process_group(backend, device_id=device if backend == "nccl" else None)


def single(model, optimizer, device) -> None:
    train(model, optimizer, models.batches(STEPS, device))


def ddp(model, optimizer, device, **options) -> None:
    join(device)
    train(DistributedDataParallel(model, **options), optimizer, models.batches(STEPS, device))


def averager(model, optimizer, device) -> None:
    join(device)
    periodic = PeriodicModelAverager(PERIOD)
    train(
        model,
        optimizer,
        models.batches(STEPS, device),
        lambda: periodic.average_parameters(model.parameters()),
    )


def accelerate_local_sgd(model, optimizer, device) -> None:
    from accelerate import Accelerator
    from accelerate.local_sgd import LocalSGD

    accelerator = Accelerator(cpu=device.type == "cpu")
    model, optimizer = accelerator.prepare(model, optimizer)
    with LocalSGD(accelerator, model, local_sgd_steps=PERIOD) as local_sgd:
        train(model, optimizer, models.batches(STEPS, device), local_sgd.step)


def torchft_diloco(model, optimizer, device) -> None:
    join(device)
    with peers.torchft_diloco(model, optimizer, PERIOD):
        train(model, optimizer, models.batches(STEPS, device))


def with_paceline(model, optimizer, device, rule, every=PERIOD, **settings) -> int:
    """Train with Paceline, and return the shared memory in use, which torch's allocator does not see."""
    # The simulated GPU's kernels compute nothing here, so its values mean nothing.
    sync = rule(every=every, check_finite=device.type == "cpu", **settings)
    with scratch_run(device=device.type, backend=backend_on(device), sync=sync) as run:
        run.attach(model, optimizer)
        for batch in run.batches(models.batches(2 * every + 1)):
            run.step(model, batch)
        return shared_memory_bytes() if device.type == "cpu" else 0


VARIANTS = {
    "One device": single,
    "DistributedDataParallel": ddp,
    "DistributedDataParallel, bucket views": lambda *given: ddp(*given, gradient_as_bucket_view=True),
    "PeriodicModelAverager": averager,
    "Accelerate LocalSGD": accelerate_local_sgd,
    "torchft DiLoCo": torchft_diloco,
    "Paceline average": partial(with_paceline, rule=paceline.Average),
    "Paceline average, collective": partial(with_paceline, rule=paceline.Average, transport="collective"),
    "Paceline average, int8": partial(with_paceline, rule=paceline.Average, compress="int8"),
    "Paceline average, overlap": partial(with_paceline, rule=paceline.Average, **STREAMED),
    "Paceline gradient": partial(with_paceline, rule=paceline.Gradient),
    "Paceline easgd": partial(with_paceline, rule=paceline.Easgd),
    "Paceline downpour": partial(with_paceline, rule=paceline.Downpour),
    "Paceline diloco": partial(with_paceline, rule=paceline.Diloco),
    "Paceline diloco, offload": partial(with_paceline, rule=paceline.Diloco, offload=True),
    "Paceline diloco, int8, overlap": partial(
        with_paceline, rule=paceline.Diloco, compress="int8", **STREAMED
    ),
    "Paceline async_easgd": partial(with_paceline, rule=paceline.AsyncEasgd),
}


def peak_bytes(variant: str, model_name: str, device: torch.device) -> int:
    gc.collect()
    if on_gpu := device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with contextlib.nullcontext() if on_gpu else allocation_profile() as profile:
        model = models.build(model_name, device)
        unseen = VARIANTS[variant](model, torch.optim.AdamW(model.parameters(), fused=True), device) or 0
    return unseen + (torch.cuda.max_memory_allocated() if on_gpu else peak_of(profile))


def main(device_type: str, model_names: str, *variants: str) -> None:
    device = own_gpu() if device_type == "cuda" else torch.device("cpu")
    peaks = {
        model: {variant: peak_bytes(variant, model, device) for variant in variants}
        for model in model_names.split(",")
    }
    write_result(peaks)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
