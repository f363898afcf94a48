"""A group of ranks: its collectives on the host, and the checks that its ranks agree."""

import contextlib
import hashlib
import io
import pickle
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.distributed.heartbeat import AwakeClock, Heartbeat, lost_error
from paceline.distributed.host_group import HostGroup, WhileWaiting
from paceline.distributed.launch import name_ranks
from paceline.distributed.worker import Worker
from paceline.errors import PacelineError, PeerError

T = TypeVar("T")

# A preempted job has seconds left, so it gives up on a silent rank this soon.
_URGENT_SILENCE_S = 10.0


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


def require_same(descriptions: Sequence[Mapping[str, object]], what: str, fix: str) -> None:
    """Raise an error that names the first difference between the ranks' descriptions of `what`."""
    first = descriptions[0]
    for rank, other in enumerate(descriptions):
        for key in {**first, **other}:
            ours, theirs = first.get(key, "missing"), other.get(key, "missing")
            if repr(ours) != repr(theirs):
                raise PacelineError(
                    f"The ranks have different {what}: {key} is {ours} on rank 0, "
                    f"but {theirs} on rank {rank}. {fix}"
                )
        if list(first) != list(other):
            raise PacelineError(f"The ranks have different {what}: rank {rank} has another order. {fix}")


def digest(value: object) -> bytes:
    """Return eight bytes that stand for a value, which then has to travel only when digests differ."""
    return hashlib.blake2b(repr(value).encode(), digest_size=8).digest()


class StepVote:
    """Agrees on the step at which all ranks stop or save, whichever of them has asked.

    Each rank votes for the furthest step that it may already have begun, and all train up to the largest
    vote. A busy rank's heartbeat thread votes for it. So no rank halts short of a collective in which
    another is already waiting.
    """

    def __init__(self, heartbeat: Heartbeat, topic: str) -> None:
        self._heartbeat, self._topic = heartbeat, topic
        self._voting = threading.Lock()
        self._round = self._own_vote = 0
        self.begin_round()

    def begin_round(self) -> None:
        """Forget the last vote. All ranks call it together."""
        with self._voting:
            self._round += 1
            self.has_voted = False
            self._result: int | None = None

    @property
    def is_called(self) -> bool:
        return self._heartbeat.flags.get(self._topic) == self._round

    def call(self) -> None:
        """Ask every rank to vote."""
        self._heartbeat.post(self._topic, self._round)

    def vote(self, furthest_step: Callable[[], int]) -> None:
        """Cast this rank's vote, unless it has. Any thread may call it."""
        with self._voting:
            if not self.has_voted:
                # From here on, this rank begins no step without the result. Only then is its step read.
                self.has_voted = True
                self._own_vote = furthest_step()
                self._heartbeat.post(f"{self._topic}/{self._heartbeat.rank}", (self._round, self._own_vote))

    def result(self, is_urgent: bool = False) -> int:
        """Wait for every rank's vote, and return the largest."""
        if self._result is None:
            self._result = self._count(is_urgent) if self._heartbeat.is_running else self._own_vote
        return self._result

    def _count(self, is_urgent: bool) -> int:
        heartbeat, clock = self._heartbeat, AwakeClock()
        timeout_s = min(heartbeat.timeout_s, _URGENT_SILENCE_S) if is_urgent else heartbeat.timeout_s
        while True:
            heartbeat.check()
            votes = heartbeat.read_all(self._topic)
            if not (absent := [rank for rank, vote in enumerate(votes) if vote[0] != self._round]):
                return int(max(step for _, step in votes))
            if dead := [rank for rank in absent if heartbeat.is_dead(rank)]:
                raise lost_error(dead)
            if clock.now() > timeout_s:
                raise PeerError(
                    f"Waited {timeout_s:g} s for {name_ranks(absent)} to answer a request to {self._topic}. "
                    "Look at its log."
                )
            time.sleep(0.005)
