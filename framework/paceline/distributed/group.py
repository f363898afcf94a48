"""A group of ranks, and its collectives on the host."""

import contextlib
import io
import pickle
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.distributed.host_group import HostGroup, WhileWaiting
from paceline.distributed.worker import Worker

T = TypeVar("T")


class Group:
    """Some of the job's ranks, numbered from 0, with a process group on the host and perhaps one for NCCL.

    All of them construct it together. A group of one has no process group, and every method is local.
    """

    host: HostGroup
    # Set by `Topology.open_device_group`, if the backend is NCCL.
    nccl: Any

    def __init__(self, worker: Worker, name: str, global_ranks: Sequence[int]) -> None:
        self.worker, self.global_ranks, self.name = worker, global_ranks, name
        self.rank, self.size = global_ranks.index(worker.rank), len(global_ranks)
        self._host_groups = 0
        if self.size > 1:
            self.host = self.new_host_group()

    @property
    def device(self) -> torch.device:
        return self.worker.device

    @property
    def gathers(self) -> int:
        """The all-gathers that this rank has entered in this group."""
        return self.worker.heartbeat.gathers[self.name]

    @property
    def is_on_one_node(self) -> bool:
        return len({self.worker.nodes[rank] for rank in self.global_ranks}) == 1

    def store(self, name: str) -> dist.Store:
        """Return a part of the rendezvous store that only this group uses."""
        return dist.PrefixStore(f"{self.name}/{name}", self.worker.heartbeat.store)

    def new_host_group(self) -> HostGroup:
        """Connect the ranks once more, for traffic that must not queue behind `host`'s."""
        self._host_groups += 1
        store = self.store(f"host{self._host_groups}")
        return HostGroup(store, self.name, self.rank, self.size, self.worker.heartbeat)

    def all_gather(self, value: T, while_waiting: WhileWaiting = None) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        return [value] if self.size == 1 else self.host.all_gather(value, while_waiting)

    def all_gather_tensors(self, value: T) -> list[T]:
        """Return every rank's value, which may hold tensors. GPU tensors arrive on this rank's own GPU."""
        return (
            [value] if self.size == 1 else [pickle.loads(data) for data in self.all_gather(_pickled(value))]
        )

    def broadcast(self, value: T) -> T:
        """Return rank 0's value."""
        return self.all_gather(value)[0]

    def barrier(self) -> None:
        self.all_gather(None)

    def close(self) -> None:
        with contextlib.suppress(AttributeError):
            del self.host


def _pickled(value: object) -> bytes:
    """Pickle tensors by way of the host. Plain pickling would open a CUDA context on the sender's GPU."""
    file = io.BytesIO()
    _TensorPickler(file).dump(value)
    return file.getvalue()


class _TensorPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        # A copy leaves behind the graph, and the rest of a larger storage.
        return _unpickle_tensor, (pickle.dumps(value.detach().to("cpu", copy=True)), value.is_cuda)


def _unpickle_tensor(data: bytes, was_on_gpu: bool) -> Tensor:
    tensor: Tensor = pickle.loads(data)
    return tensor.to(torch.device("cuda")) if was_on_gpu else tensor
