"""Worker: each call of the NCCL transport against known values, then steps and syncs beside the peers'.

A run of one rank makes no process group. So this makes its own, and one GPU is enough to reach NCCL.
"""

import contextlib
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import paceline
from benchlib import models
from benchlib.measuring import own_gpu, scratch_run, write_result
from paceline.distributed.group import Group
from paceline.distributed.topology import Topology
from paceline.sync import levels
from paceline.sync.compression.codecs import open_codec
from paceline.sync.transports import open_transport
from paceline.sync.transports.base import Transport
from paceline.sync.transports.nccl import NcclTransport
from workers.gradient_step import OwnBatches, plain_step

# In these, Paceline meters memory, and both sides order their buckets.
_WARM_UP_STEPS = 4


def tensors_of(offset: float, device: torch.device) -> list[Tensor]:
    """Return four tensors: one reduced in place, a small one, one of several chunks, and one with gaps."""
    shapes = {(300, 100): torch.float32, (7,): torch.float64, (1_200_001,): torch.bfloat16}
    tensors = [torch.zeros(shape, dtype=dtype) for shape, dtype in shapes.items()] + [torch.zeros(50, 40)]
    *dense, whole = ((each + torch.arange(each.shape[-1]) % 8 + offset).to(device) for each in tensors)
    return [*dense, whole[:, :33]]


def check_calls(device: torch.device) -> list[str]:
    """Check each call over the default group. Return the calls' names, or raise at the first wrong value."""
    with contextlib.closing(Topology(timeout_s=60)) as topology:
        topology.connect()
        topology.worker.device, topology.world.nccl = device, dist.group.WORLD
        return _check_calls(NcclTransport(topology.world))


def _check_calls(transport: NcclTransport) -> list[str]:
    rank, ranks, device = transport.rank, transport.ranks, transport.device
    equal, rising, mean = [1.0] * ranks, [1.0 + other for other in range(ranks)], (ranks - 1) / 2
    sync = transport.reduce_update_gather
    # Rank r's tensors start at an offset of r. Each call gives the offset at which they must end.
    calls: dict[str, tuple[Callable, float]] = {
        "Mean": (partial(sync, rank_weights=equal, check_finite=True), mean),
        "Weighted mean": (partial(sync, rank_weights=rising), 2 * (ranks - 1) / 3),
        "A rule's update": (partial(sync, rank_weights=equal, update=lambda _, at: at + 4), mean + 4),
        "Half the way": (partial(sync, rank_weights=equal, pull=0.5), (rank + mean) / 2),
        "Broadcast": (partial(transport.broadcast, source=ranks - 1), ranks - 1),
    }
    for name, (call, offset) in calls.items():
        call(transport.plan(tensors := tensors_of(rank, device)))
        torch.testing.assert_close(tensors, tensors_of(offset, device), msg=f"{name}: {{}}".format)
    rows = torch.arange(ranks, dtype=torch.uint8, device=device)[:, None].repeat(1, 1000)
    transport.all_to_all(rows + 16 * rank, incoming := torch.zeros_like(rows))()
    torch.testing.assert_close(incoming, 16 * rows + rank)
    transport.all_gather(incoming.fill_(rank))()
    torch.testing.assert_close(incoming, rows)
    return [*calls, "All-to-all", "All-gather"]


def timed_ms(action: Callable[[], object], repeats: int) -> float:
    """Return the median on the slowest rank, from an idle GPU until it is idle again."""
    seconds = []
    for _ in range(repeats):
        dist.barrier()
        torch.cuda.synchronize()
        started = time.perf_counter()
        action()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    slowest = torch.tensor(1000 * statistics.median(seconds), device="cuda")
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


@contextlib.contextmanager
def run_over_nccl(rule: paceline.SyncRule) -> Iterator[paceline.Run]:
    """Enter a run that uses the NCCL transport even on a lone rank, which would skip its transfers."""

    opened = itertools.count()

    def open_nccl(choice: str, group: Group, transport_count: int) -> Transport:
        # The first is for the inside of an island.
        if not next(opened):
            return open_transport(choice, group, transport_count)
        group.nccl = dist.group.WORLD
        return NcclTransport(group)

    with (
        mock.patch.object(levels, "open_transport", open_nccl),
        scratch_run(device="cuda", sync=rule) as run,
    ):
        yield run


class Timer:
    """Times steps and syncs of one model. A step's time is a mean over `steps`, which queue freely."""

    def __init__(self, model_name: str, device: torch.device, steps: int, rounds: int) -> None:
        self._model_name, self._device, self._steps, self._rounds = model_name, device, steps, rounds

    def step_ms(self, variant: str | paceline.SyncRule) -> float:
        model, optimizer = self._build(torch.float32)
        batches = OwnBatches(models.batches(_WARM_UP_STEPS + self._rounds * self._steps, self._device))
        if isinstance(variant, str):
            if variant != "alone":
                model = DistributedDataParallel(model, gradient_as_bucket_view=variant == "views")
            return self._mean_step_ms(iter(batches), partial(plain_step, model, optimizer))
        with run_over_nccl(variant) as run:
            run.attach(model, optimizer)
            found = self._mean_step_ms(ours := run.batches(batches), partial(run.step, model))
            list(ours)
        return found

    def sync_ms(self, rule: paceline.SyncRule, dtype: torch.dtype) -> float:
        model, optimizer = self._build(dtype)
        with run_over_nccl(rule) as run:
            run.attach(model, optimizer)
            for batch in run.batches(models.batches(_WARM_UP_STEPS, self._device)):
                run.step(model, batch)
            return timed_ms(run.sync, self._rounds)

    def all_reduce_ms(self, dtype: torch.dtype) -> float:
        flat = nn.utils.parameters_to_vector(self._build(dtype)[0].parameters()).detach().zero_()
        return timed_ms(partial(dist.all_reduce, flat), self._rounds)

    def _build(self, dtype: torch.dtype) -> tuple[nn.Module, torch.optim.Optimizer]:
        model = models.build(self._model_name, self._device).to(dtype)
        return model, torch.optim.AdamW(model.parameters(), fused=True)

    def _mean_step_ms(self, batches: Iterator[Tensor], step: Callable[[Tensor], object]) -> float:
        def take(count: int) -> None:
            for batch in itertools.islice(batches, count):
                step(batch)

        take(_WARM_UP_STEPS)
        return timed_ms(partial(take, self._steps), self._rounds) / self._steps


def main(model_name: str, steps: str, rounds: str) -> None:
    device = own_gpu()
    dist.init_process_group("nccl", device_id=device)
    calls, timer = check_calls(device), Timer(model_name, device, int(steps), int(rounds))
    step_variants = {
        "No sync": "alone",
        "DistributedDataParallel": "plain",
        "DistributedDataParallel, bucket views": "views",
        "Paceline gradient": paceline.Gradient(),
        "Paceline compressed_gradient": paceline.CompressedGradient(),
        "Paceline average, every 10": paceline.Average(every=10),
    }
    step_ms = {name: timer.step_ms(variant) for name, variant in step_variants.items()}
    rules = (paceline.Average(), paceline.Diloco(), paceline.SlowLink(every=10))
    sync_ms = {
        label: {"A bare all-reduce": timer.all_reduce_ms(dtype)}
        | {f"Paceline {rule.name}": timer.sync_ms(rule, dtype) for rule in rules}
        for label, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16))
    }
    codecs = [type(open_codec(name, device)).__name__ for name in ("int8", "int3")]
    write_result({"calls": calls, "step_ms": step_ms, "sync_ms": sync_ms, "codecs": codecs})
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
