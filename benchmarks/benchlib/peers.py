"""The peers that sync weights now and then.

Each is entered with a model and a period, and gives a function to call after every step.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

import torchft_peer
from measuring import private_address

AfterStep = Iterator[Callable[[], object]]


@contextlib.contextmanager
def averager(model: nn.Module, every: int) -> AfterStep:
    with warnings.catch_warnings(action="ignore"):  # It advises against a period of 1.
        periodic = PeriodicModelAverager(every, warmup_steps=every - 1)
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter)  # It skips parameters with no gradient.
    yield lambda: periodic.average_parameters(model.parameters())


@contextlib.contextmanager
def accelerate_local_sgd(model: nn.Module, every: int) -> AfterStep:
    from accelerate import Accelerator
    from accelerate.local_sgd import LocalSGD

    accelerator = Accelerator(cpu=True)
    with LocalSGD(accelerator, accelerator.prepare(model), local_sgd_steps=every) as local_sgd:
        yield local_sgd.step


@contextlib.contextmanager
def with_torchft(method: Callable, model: nn.Module, every: int, **options: int) -> AfterStep:
    inner = torch.optim.SGD(model.parameters(), lr=0.0)  # With no gradients, its step only starts the sync.
    with method(model, inner, every, **options):
        yield inner.step


def flat_all_reduce(model: nn.Module) -> Callable[[], object]:
    """What DistributedDataParallel does to its buckets, on weights that are views of one tensor."""
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    return lambda: dist.all_reduce(flat.div_(dist.get_world_size()))


def that_can_run(peers: dict[str, Callable]) -> dict[str, Callable]:
    return {name: peer for name, peer in peers.items() if private_address() or not name.startswith("torchft")}


AVERAGING = {
    "PeriodicModelAverager": averager,
    "Accelerate LocalSGD": accelerate_local_sgd,
    "torchft LocalSGD": partial(with_torchft, torchft_peer.local_sgd),
}
DILOCO = {"torchft DiLoCo": partial(with_torchft, torchft_peer.diloco)}
