"""NCCL's ring collectives. Sends and receives cost device memory for every pair, so only swaps use them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.distributed.world import World
from paceline.settings import MiB
from paceline.sync.transports.base import Plan, Update, Wait
from paceline.sync.transports.staged import StagedTransport, weigh

# A bound on what NCCL has to plan for one launch.
_TENSORS_PER_LAUNCH = 1024


class Nccl(StagedTransport):
    """Everything is ordered after the current stream. Only `check_finite` makes the host wait."""

    name = "nccl"
    chunk_bytes = 4 * MiB
    waits_for_wire = True

    def __init__(self, world: World) -> None:
        super().__init__(world.rank, world.size, world.device)
        self._group = world.nccl
        self._sum, self._mean = dist.AllreduceCoalescedOptions(), dist.AllreduceCoalescedOptions()
        self._mean.reduceOp = dist.ReduceOp(dist.ReduceOp.AVG)
        self._connect()

    def _connect(self) -> None:
        """NCCL allocates on first use, which has to come before memory is measured or claimed."""
        for numel in (self.ranks, self.chunk_bytes // 4 // self.ranks * self.ranks):
            whole = self.staging.view(torch.float32)[:numel]
            own = whole.chunk(self.ranks)[self.rank]
            for options in (self._sum, self._mean):
                self._group.allreduce_coalesced(list(whole.chunk(2)), options).wait()
            dist.broadcast(whole, 0, group=self._group)
            self._reduce_scatter(own, whole)
            self._all_gather(whole, own)
        torch.cuda.synchronize()

    def mix(
        self,
        plan: Plan,
        weights: Sequence[float],
        update: Update | None = None,
        pull: float = 1.0,
        check_finite: bool = False,
    ) -> None:
        if check_finite:
            self.require_finite(plan.views)
        if update is None and pull == 1.0:
            dense, plan = plan.dense_and_rest
            self._average_in_place(dense, weights)
        self._mix_chunks(plan, weights, update, pull)

    def start_sum(self, tensors: list[Tensor], nbytes: int) -> list[Any]:
        """Start summing dense tensors of one dtype where they lie, on the process group's own stream.

        `wait()` on each of the results orders the current stream after the sum.
        """
        return self._start_all_reduce(tensors, nbytes, self._sum)

    def swap(self, outgoing: Tensor, incoming: Tensor) -> Wait:
        dist.all_to_all_single(incoming, outgoing, group=self._group)
        self._count(outgoing.nbytes)
        return lambda: None

    def spread(self, rows: Tensor) -> Wait:
        self._all_gather(rows.view(-1), rows[self.rank])
        self._count(rows.nbytes)
        return lambda: None

    def connect_swaps(self, outgoing: Tensor, incoming: Tensor) -> None:
        self.swap(outgoing, incoming)
        torch.cuda.synchronize()

    def broadcast(self, plan: Plan, source: int) -> None:
        for chunk in plan.chunks_for(len(self.staging)):
            packed = self.staging.view(chunk.dtype)[: chunk.numel]
            if self.rank == source:
                chunk.pack(packed)
                self.sent_bytes += packed.nbytes
            dist.broadcast(packed.view(torch.uint8), source, group=self._group)
            if self.rank != source:
                chunk.unpack(packed)

    def _average_in_place(self, tensors: list[Tensor], weights: Sequence[float]) -> None:
        options = self._mean
        if len(set(weights)) > 1:
            options = self._sum
            weigh(tensors, weights[self.rank] / sum(weights))
        for work in self._start_all_reduce(tensors, sum(tensor.nbytes for tensor in tensors), options):
            work.wait()

    def _start_all_reduce(self, tensors: list[Tensor], nbytes: int, options: Any) -> list[Any]:
        self._count(2 * nbytes)
        return [
            self._group.allreduce_coalesced(tensors[start : start + _TENSORS_PER_LAUNCH], options)
            for start in range(0, len(tensors), _TENSORS_PER_LAUNCH)
        ]

    # torch 2.13 renamed these two, and later versions warn about the old names.
    def _reduce_scatter(self, own: Tensor, whole: Tensor) -> None:
        call = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        call(own, whole, group=self._group)

    def _all_gather(self, whole: Tensor, own: Tensor) -> None:
        call = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        call(whole, own, group=self._group)
