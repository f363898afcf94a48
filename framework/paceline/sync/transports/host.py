"""Pipelines chunks through host memory, for the gloo and shared-memory transports."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor

from paceline.distributed.host_group import FOREVER
from paceline.sync.layout import Chunk
from paceline.sync.transports.base import GatherPlan, NotFinite, TransferPlan, Transport, Update, Wait

Rows = list[tuple[int, Tensor]]


class Slots:
    """Staging memory as bytes, by lane. The n-th slot of a lane holds a slice that `owners[n]` owns."""

    def __init__(self, lanes: list[list[Tensor]], owners: list[int]) -> None:
        self._lanes, self._owners = lanes, owners
        self._views: dict[tuple[int, torch.dtype, tuple[int, ...]], list[Tensor]] = {}

    def of(self, index: int, chunk: Chunk) -> list[Tensor]:
        """Return the slots of a chunk's lane, cut to its slices.

        They are kept, since views are slow to make.
        """
        key = (index % len(self._lanes), chunk.dtype, chunk.slice_sizes)
        if key not in self._views:
            if len(self._views) > 256:
                self._views.clear()
            self._views[key] = [
                slot.view(chunk.dtype)[: chunk.slices[owner].numel]
                for slot, owner in zip(self._lanes[key[0]], self._owners, strict=True)
            ]
        return self._views[key]


class HostTransport(Transport):
    """Pipelines each chunk through a scatter, a reduction by each slice's owner, and a gather.

    Successive chunks are in different stages at once, each in its own lane of the staging memory. A chunk is
    small enough to stay in the cache from stage to stage. Up to `depth + 1` scatters and two gathers are
    unfinished at a time, and each kind is finished in the order in which it was started.
    """

    # Whether a result can be sent straight from the tensor, without staging.
    _reduces_in_place = False

    def __init__(self, rank: int, ranks: int) -> None:
        super().__init__(rank, ranks, torch.device("cpu"))
        # Each rank starts with its neighbour, so that no rank gets everyone's data at once.
        self.peers = [(rank + offset) % ranks for offset in range(1, ranks)]

    def reduce_update_gather(
        self,
        plan: TransferPlan,
        rank_weights: Sequence[float],
        update: Update | None = None,
        pull: float = 1.0,
        check_finite: bool = False,
    ) -> None:
        chunks, depth = plan.chunks, self.depth
        for index in range(len(chunks) + depth + 1 if chunks else 0):
            if index < len(chunks):
                self._start_scatter(index, chunks[index], rank_weights)
            self._barrier()
            if 0 <= (due := index - depth) < len(chunks):
                self._update_slice(due, plan, rank_weights, update, pull, check_finite)
            if due >= 1:
                self._finish_gather(due - 1, chunks[due - 1], pull)
        if chunks:
            self._barrier()  # The next call starts at the first lane, which another rank may still read.

    def all_gather_owned(self, plan: GatherPlan) -> None:
        for index in range(len(chunks := plan.chunks) + 1):
            if index < len(chunks):
                own = chunks[index].slices[self.rank]
                if not self._reduces_in_place or (result := own.in_place) is None:
                    own.pack(result := self._buffers(index, chunks[index])[1])
                self._start_gather(index, chunks[index], result, 1.0)
                self.sent_bytes += result.nbytes * len(self.peers)
            if index:
                self._finish_gather(index - 1, chunks[index - 1], 1.0)
            self._barrier()

    def all_to_all(self, outgoing: Tensor, incoming: Tensor) -> Wait:
        if (own := incoming[self.rank]).data_ptr() != outgoing[self.rank].data_ptr():
            own.copy_(outgoing[self.rank])
        self.sent_bytes += own.nbytes * len(self.peers)
        return self._all_to_all(self._of_peers(outgoing), self._of_peers(incoming), None)

    def all_gather_untimed(self, rows: Tensor) -> Wait:
        outgoing = [(peer, rows[self.rank]) for peer in self.peers]
        # The heartbeat ends a wait for a stuck rank.
        return self._all_to_all(outgoing, self._of_peers(rows), FOREVER)

    def _of_peers(self, rows: Tensor) -> Rows:
        return [(peer, rows[peer]) for peer in self.peers]

    @abstractmethod
    def _all_to_all(self, outgoing: Rows, incoming: Rows, timeout: timedelta | None) -> Wait:
        """Start to send each peer its outgoing row and to receive its incoming one.

        Return the wait, which must allow the peers `timeout`, or with None the run's `timeout_s`.
        """

    def _update_slice(
        self,
        index: int,
        plan: TransferPlan,
        rank_weights: Sequence[float],
        update: Update | None,
        pull: float,
        check: bool,
    ) -> None:
        """Take the mean of this rank's slice of a chunk, apply `update`, and start to send the result."""
        chunk = plan.chunks[index]
        own, (scratch, result) = chunk.slices[self.rank], self._buffers(index, chunk)
        # Gradients may be overwritten even if a peer has sent NaN, so they are reduced in place.
        if self._reduces_in_place and plan.divide_first and own.in_place is not None:
            result = own.in_place
        rows = self._finish_scatter(index, chunk, rank_weights)
        if own.numel:
            if rank_weights[self.rank]:
                if own.in_place is None:
                    own.pack(scratch)
                rows = [(self.rank, scratch if own.in_place is None else own.in_place), *rows]
            mean = _combine(rows, rank_weights, chunk.summed_as, plan.divide_first, out=result)
            # A dot product is the quickest pass, but large finite values can overflow it.
            if check and not math.isfinite(mean.dot(mean)):
                self._raise_for_source(own, sorted(rows, key=lambda row: row[1] is result))
            if (goal := update(chunk, mean) if update else mean) is not result:
                result.copy_(goal)
        self._start_gather(index, chunk, result, pull)
        if result is not own.in_place:
            own.unpack(result, pull)
        self.sent_bytes += chunk.dtype.itemsize * own.numel * len(self.peers)
        if rank_weights[self.rank]:
            self.sent_bytes += chunk.dtype.itemsize * (chunk.numel - own.numel)

    def _raise_for_source(self, own: Chunk, rows: Rows) -> None:
        """Raise for the first row that is not finite. The caller puts a row that the mean overwrote last."""
        for rank, row in rows:
            values = own.pieces if rank == self.rank else row.split([piece.numel() for piece in own.pieces])
            for piece, value in zip(own.pieces, values, strict=True):
                if not value.isfinite().all():
                    raise NotFinite(rank, piece)

    @abstractmethod
    def _start_scatter(self, index: int, chunk: Chunk, rank_weights: Sequence[float]) -> None:
        """Start this rank's copy of each slice on its way to the owner, unless this rank's weight is zero."""

    def _barrier(self) -> None:
        """Order the ranks' writes before their reads, where the transport needs that."""

    @abstractmethod
    def _finish_scatter(self, index: int, chunk: Chunk, rank_weights: Sequence[float]) -> Rows:
        """Return the other ranks' copies of this rank's slice, but for those of weight zero."""

    @abstractmethod
    def _buffers(self, index: int, chunk: Chunk) -> tuple[Tensor, Tensor]:
        """Return where to pack this rank's own slice, and where to put its result.

        Gloo uses one buffer for both. Shared memory writes the result over the first peer's copy, which is
        already in the cache.
        """

    @abstractmethod
    def _start_gather(self, index: int, chunk: Chunk, result: Tensor, pull: float) -> None:
        """Start this rank's result on its way to the others."""

    @abstractmethod
    def _finish_gather(self, index: int, chunk: Chunk, pull: float) -> None:
        """Wait for the other owners' results, and give each to its slice's `unpack`, with `pull`."""


def _combine(
    rows: Rows, rank_weights: Sequence[float], dtype: torch.dtype, divide_first: bool, out: Tensor
) -> Tensor:
    """Return the rows' weighted mean. It goes into `out` if that has the dtype for it."""
    if dtype != out.dtype or divide_first:
        (first, mean), *others = sorted(rows, key=lambda row: row[1] is not out)
        total = sum(rank_weights)
        share = rank_weights[first] / total
        mean = torch.mul(mean, share, out=out) if dtype == out.dtype else mean.to(dtype).mul_(share)
        for rank, row in others:
            mean.add_(row, alpha=rank_weights[rank] / total)
        return mean
    (first, mean), *others = rows
    if not others:
        return out.copy_(mean)
    # A running mean leaves values on which the ranks agree exactly as they are.
    so_far = rank_weights[first]
    for rank, row in others:
        so_far += rank_weights[rank]
        mean = torch.lerp(mean, row, rank_weights[rank] / so_far, out=out)
    return out
