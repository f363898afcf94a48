"""Passes a chunk at a time through one staging buffer on the device, for NCCL and for a lone rank."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from paceline._torch import scale_each
from paceline.settings import MiB
from paceline.sync.layout import Chunk
from paceline.sync.transports.base import TransferPlan, Transport, Update, Wait


class StagedTransport(Transport):
    """Packs a chunk, reduce-scatters it, updates this rank's slice, all-gathers it and unpacks it.

    A chunk takes the same launches whatever its size, so a sync is quicker with a larger, borrowed buffer.
    """

    packs_whole_chunks = True

    def __init__(self, rank: int, ranks: int, device: torch.device) -> None:
        super().__init__(rank, ranks, device)
        self._borrowed: Tensor | None = None

    @property
    def staging(self) -> Tensor:
        return super().staging if self._borrowed is None else self._borrowed

    @contextlib.contextmanager
    def staging_in(self, buffer: Tensor | None) -> Iterator[None]:
        """Use `buffer` in place of the transport's own. It must have the same size on every rank."""
        self._borrowed = buffer
        try:
            yield
        finally:
            self._borrowed = None

    def _pipeline(
        self, plan: TransferPlan, rank_weights: Sequence[float], update: Update | None, pull: float
    ) -> None:
        for chunk in plan.chunks_for(len(self.staging)):
            mean = self._reduce(chunk, rank_weights[self.rank] / sum(rank_weights))
            chunk.unpack(self._gather_result(chunk, update(chunk, mean) if update else mean), pull)

    def _padded(self, chunk: Chunk, dtype: torch.dtype, offset_bytes: int = 0) -> Tensor:
        """Return a chunk's place in the staging, padded to the equal slices that NCCL needs."""
        return self.staging[offset_bytes:].view(dtype)[: chunk.slice_numel * self.ranks]

    def _reduce(self, chunk: Chunk, share: float) -> Tensor:
        packed = self._padded(chunk, chunk.summed_as)
        chunk.pack(packed)
        weigh([packed], share)
        self._reduce_scatter(packed.chunk(self.ranks)[self.rank], packed)
        self._count(packed.nbytes)
        return packed[chunk.owned(self.rank)]

    def _gather_result(self, chunk: Chunk, result: Tensor) -> Tensor:
        whole = self._padded(chunk, chunk.summed_as)
        if chunk.dtype != chunk.summed_as:
            whole = self._padded(chunk, chunk.dtype, offset_bytes=whole.nbytes)
        whole[chunk.owned(self.rank)].copy_(result)
        self._all_gather(whole, whole.chunk(self.ranks)[self.rank])
        self._count(whole.nbytes)
        return whole

    def _count(self, nbytes: int) -> None:
        """Add to `sent_bytes` what a collective over a buffer of that size sends from this rank."""
        self.sent_bytes += nbytes * (self.ranks - 1) // self.ranks

    @abstractmethod
    def _reduce_scatter(self, own: Tensor, whole: Tensor) -> None:
        """Sum `whole`, which is weighted already, over the ranks into `own`, this rank's view of it."""

    @abstractmethod
    def _all_gather(self, whole: Tensor, own: Tensor) -> None:
        """Fill `whole` with every rank's `own`, which is that rank's view of it."""


def weigh(tensors: list[Tensor], share: float) -> None:
    """Scale the tensors by this rank's share of a mean."""
    if not share:
        for tensor in tensors:
            tensor.zero_()  # Multiplying by zero would keep a NaN.
    elif share != 1:
        scale_each(tensors, share)


class LocalTransport(StagedTransport):
    """Sends nothing, for a group of one. So every rule runs unchanged on a single device."""

    name = "none"
    chunk_bytes = 2 * MiB
    is_local = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(rank=0, ranks=1, device=device)

    def all_to_all(self, outgoing: Tensor, incoming: Tensor) -> Wait:
        incoming.copy_(outgoing)
        return lambda: None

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
        if update is not None:
            self._pipeline(plan, [1.0], update, pull)

    def _reduce_scatter(self, own: Tensor, whole: Tensor) -> None:
        """The one slice is its own sum."""

    def _all_gather(self, whole: Tensor, own: Tensor) -> None:
        """The one slice is the whole chunk."""
