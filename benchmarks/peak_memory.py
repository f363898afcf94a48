"""Worker: one variant's peak allocated bytes, by torch's own counters and not by Paceline's meter."""

import contextlib
import os
import sys
from functools import partial

import psutil
import torch
import torch.distributed as dist
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel

import models
import paceline
import torchft_peer
from measuring import hand_back, peak_of, scratch_run

STEPS, PERIOD = 5, 2


def train(model, optimizer, batches, after_step=lambda: None) -> None:
    for batch in batches:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
        after_step()


def join(device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)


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
    with torchft_peer.diloco(model, optimizer, PERIOD):
        train(model, optimizer, models.batches(STEPS, device))


def with_paceline(model, optimizer, device, rule, **settings) -> int:
    """Returns the shared memory in use, which torch's allocator does not see."""
    # The simulated GPU's kernels compute nothing here, so its values mean nothing.
    sync = rule(every=PERIOD, check_finite=device.type == "cpu", **settings)
    with scratch_run(device=device.type, sync=sync) as run:
        run.attach(model, optimizer)
        for batch in run.batches(models.batches(STEPS)):
            run.step(model, batch)
        return sum(area.rss for area in psutil.Process().memory_maps() if area.path.startswith("/dev/shm/#"))


VARIANTS = {
    "One device": single,
    "DistributedDataParallel": ddp,
    "DistributedDataParallel, bucket views": lambda *given: ddp(*given, gradient_as_bucket_view=True),
    "PeriodicModelAverager": averager,
    "Accelerate LocalSGD": accelerate_local_sgd,
    "torchft DiLoCo": torchft_diloco,
    "Paceline average": partial(with_paceline, rule=paceline.Average),
    "Paceline average, collective": partial(with_paceline, rule=paceline.Average, transport="collective"),
    "Paceline gradient": partial(with_paceline, rule=paceline.Gradient),
    "Paceline easgd": partial(with_paceline, rule=paceline.Easgd),
    "Paceline downpour": partial(with_paceline, rule=paceline.Downpour),
    "Paceline diloco": partial(with_paceline, rule=paceline.Diloco),
    "Paceline diloco, offload": partial(with_paceline, rule=paceline.Diloco, offload=True),
    "Paceline async_easgd": partial(with_paceline, rule=paceline.AsyncEasgd),
}


def main(variant: str, model_name: str, device_type: str) -> None:
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
    with profiler if device_type == "cpu" else contextlib.nullcontext():
        model = models.build(model_name, device)
        unseen = VARIANTS[variant](model, torch.optim.AdamW(model.parameters(), fused=True), device) or 0
    peak = peak_of(profiler) if device_type == "cpu" else torch.cuda.max_memory_allocated()
    hand_back({"peak_bytes": peak + unseen, "parameter_bytes": models.size_bytes(model)})


if __name__ == "__main__":
    main(*sys.argv[1:])
