"""Other libraries' ways of syncing weights periodically: torch's averager, Accelerate and torchft.

Each entry of AVERAGING and DILOCO is a context manager that takes a model and a period, and gives a function
to call after every step. torchft's servers listen on every address, so it runs only in the network namespaces
that `launch` makes.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

from benchlib.measuring import private_address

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
    """Return a function that averages the weights as one flat tensor, as DDP does with a bucket."""
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    return lambda: dist.all_reduce(flat.div_(dist.get_world_size()))


def that_can_run(peers: dict[str, Callable]) -> dict[str, Callable]:
    """Return the peers, less torchft's if this rank is not in a private network namespace."""
    return {name: peer for name, peer in peers.items() if private_address() or not name.startswith("torchft")}


@contextlib.contextmanager
def torchft_manager(model: torch.nn.Module) -> Iterator[object]:
    """Start torchft's lighthouse on rank 0, and give a manager with one replica group for each rank."""
    from torchft import Manager, ProcessGroupGloo
    from torchft.coordination import LighthouseServer

    if (host := private_address()) is None:
        raise RuntimeError("torchft listens on every address. Launch it under LOOPBACK_ONLY or SHAPED_LINK.")
    ranks, address = dist.get_world_size(), [None]
    with contextlib.ExitStack() as stack:
        if dist.get_rank() == 0:
            lighthouse = LighthouseServer(bind=f"{host}:0", min_replicas=ranks, quorum_tick_ms=10)
            stack.callback(lighthouse.shutdown)
            address = [f"http://{host}:{lighthouse.address().rpartition(':')[2]}"]
        dist.broadcast_object_list(address)
        store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
        manager = Manager(
            ProcessGroupGloo(),
            model.load_state_dict,
            model.state_dict,
            min_replica_size=ranks,
            use_async_quorum=False,
            rank=0,
            world_size=1,
            store_addr=host,
            store_port=store.port,
            lighthouse_addr=address[0],
            replica_id=f"replica{dist.get_rank()}",
            hostname=host,
            init_sync=False,
        )
        stack.callback(manager.shutdown, wait=False)
        yield manager
        dist.barrier()


@contextlib.contextmanager
def torchft_local_sgd(model: torch.nn.Module, inner: torch.optim.Optimizer, every: int) -> Iterator[None]:
    """Sync with torchft's LocalSGD at every `every`-th step of `inner`."""
    from torchft.local_sgd import LocalSGD

    with torchft_manager(model) as manager, LocalSGD(manager, model, inner, every):
        yield


@contextlib.contextmanager
def torchft_diloco(
    model: torch.nn.Module,
    inner: torch.optim.Optimizer,
    every: int,
    fragments: int = 1,
    delay: int = 0,
    outer_lr: float = 0.7,
    outer_momentum: float = 0.9,
) -> Iterator[None]:
    """Sync with torchft's DiLoCo. A fragment syncs once in `every` steps, and has `delay` steps to arrive."""
    from torchft.local_sgd import DiLoCo

    weights = list(model.parameters())
    parts = [torch.nn.ParameterList(weights[first::fragments]) for first in range(fragments)]
    outer = [torch.optim.SGD(part, outer_lr, outer_momentum, nesterov=outer_momentum > 0) for part in parts]
    with (
        torchft_manager(model) as manager,
        DiLoCo(manager, parts, inner, outer, every, pin_memory=False, fragment_sync_delay=delay),
    ):
        yield


AVERAGING = {
    "PeriodicModelAverager": averager,
    "Accelerate LocalSGD": accelerate_local_sgd,
    "torchft LocalSGD": partial(with_torchft, torchft_local_sgd),
}
DILOCO = {"torchft DiLoCo": partial(with_torchft, torchft_diloco)}
