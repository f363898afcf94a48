"""The transport over NCCL."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline._torch import as_one_launch
from paceline.distributed.group import Group
from paceline.settings import MiB
from paceline.sync.transports.base import GatherPlan, TransferPlan, Update, Wait
from paceline.sync.transports.staged import StagedTransport, weigh

# A bound on what NCCL has to plan for one launch.
_TENSORS_PER_LAUNCH = 1024
# torch 2.13 renamed these two, and later versions warn about the old names.
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class NcclTransport(StagedTransport):
    """Runs NCCL's ring collectives after the current stream. Only `check_finite` makes the host wait.

    Sends and receives cost device memory for every pair of ranks, so only compression's all-to-all uses them.
    """

    name = "nccl"
    chunk_bytes = 4 * MiB
    frees_processor = sums_in_place = True

    def __init__(self, group: Group, transport_count: int = 1) -> None:
        super().__init__(group.rank, group.size, group.device)
        self.chunk_bytes //= transport_count
        self._nccl = group.nccl
        self._sum, self._mean = dist.AllreduceCoalescedOptions(), dist.AllreduceCoalescedOptions()
        self._mean.reduceOp = dist.ReduceOp(dist.ReduceOp.AVG)
        self._from = [dist.BroadcastOptions() for _ in range(group.size)]
        for rank, options in enumerate(self._from):
            options.rootRank = rank
        self._connect()

    def _connect(self) -> None:
        """Run each collective once.

        NCCL allocates on first use, which must come before memory is measured.
        """
        for numel in (self.ranks, self.chunk_bytes // 4 // self.ranks * self.ranks):
            whole = self.staging.view(torch.float32)[:numel]
            own = whole.chunk(self.ranks)[self.rank]
            for options in (self._sum, self._mean):
                self._nccl.allreduce_coalesced(list(whole.chunk(2)), options).wait()
            dist.broadcast(whole, group_src=0, group=self._nccl)
            self._reduce_scatter(own, whole)
            self._all_gather(whole, own)
        torch.cuda.synchronize()

    def reduce_update_gather(
        self,
        plan: TransferPlan,
        rank_weights: Sequence[float],
        update: Update | None = None,
        pull: float = 1.0,
        check_finite: bool = False,
    ) -> None:
        if check_finite:
            self.require_finite(plan.views)
        if update is None and pull == 1.0:
            dense, plan = plan.dense_and_rest
            self._average_in_place(dense, rank_weights)
        self._pipeline(plan, rank_weights, update, pull)

    def start_sum(self, tensors: list[Tensor], nbytes: int) -> list[Any]:
        """Start the sum on the process group's own stream."""
        return self._start_all_reduce(tensors, nbytes, self._sum)

    def all_to_all(self, outgoing: Tensor, incoming: Tensor) -> Wait:
        dist.all_to_all_single(incoming, outgoing, group=self._nccl)
        self._count(outgoing.nbytes)
        return lambda: None

    def all_gather(self, rows: Tensor) -> Wait:
        self._all_gather(rows.view(-1), rows[self.rank])
        self._count(rows.nbytes)
        return lambda: None

    def connect_all_to_all(self, outgoing: Tensor, incoming: Tensor) -> None:
        self.all_to_all(outgoing, incoming)
        torch.cuda.synchronize()

    def broadcast(self, plan: TransferPlan, source: int) -> None:
        for chunk in plan.chunks_for(len(self.staging)):
            packed = self.staging.view(chunk.dtype)[: chunk.numel]
            if self.rank == source:
                chunk.pack(packed)
                self.sent_bytes += packed.nbytes
            dist.broadcast(packed.view(torch.uint8), group_src=source, group=self._nccl)
            if self.rank != source:
                chunk.unpack(packed)

    def all_gather_owned(self, plan: GatherPlan) -> None:
        """Broadcast dense views where they lie, many in one launch."""
        dense = [(owner, view) for owner, own in enumerate(plan.views) for view in own if _is_dense(view)]
        for start in range(0, len(dense), _TENSORS_PER_LAUNCH):
            with as_one_launch(self._nccl, self.device):
                for owner, view in dense[start : start + _TENSORS_PER_LAUNCH]:
                    self._nccl.broadcast([view], self._from[owner])
        self._count(sum(view.nbytes for _, view in dense))
        others = [[view for view in own if not _is_dense(view)] for own in plan.views]
        super().all_gather_owned(GatherPlan(others, plan.chunk_bytes))

    def _average_in_place(self, tensors: list[Tensor], rank_weights: Sequence[float]) -> None:
        options = self._mean
        if len(set(rank_weights)) > 1:
            options = self._sum
            weigh(tensors, rank_weights[self.rank] / sum(rank_weights))
        for work in self._start_all_reduce(tensors, sum(tensor.nbytes for tensor in tensors), options):
            work.wait()

    def _start_all_reduce(self, tensors: list[Tensor], nbytes: int, options: Any) -> list[Any]:
        self._count(2 * nbytes)
        return [
            self._nccl.allreduce_coalesced(tensors[start : start + _TENSORS_PER_LAUNCH], options)
            for start in range(0, len(tensors), _TENSORS_PER_LAUNCH)
        ]

    def _reduce_scatter(self, own: Tensor, whole: Tensor) -> None:
        reduce_scatter(own, whole, group=self._nccl)

    def _all_gather(self, whole: Tensor, own: Tensor) -> None:
        _all_gather(whole, own, group=self._nccl)


def _is_dense(view: Tensor) -> bool:
    return view.is_cuda and view.is_contiguous()
