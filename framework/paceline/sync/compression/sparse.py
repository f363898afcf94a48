"""A transport's `reduce_update_gather` for `sync=sparse_link`: sparse changes, with error feedback."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from paceline.sync.compression.sparse_codec import SparseCodec
from paceline.sync.layout import Chunk
from paceline.sync.outer_state import FragmentPart
from paceline.sync.rules import SparseLink
from paceline.sync.transports.base import Transport

# The ranks' weights are rounded to whole parts of this, so that their sums are exact.
_WEIGHT_PARTS = 2**20


class SparseCompressor:
    """All-gathers the largest values of each rank's change from the base, and adds their mean to the base.

    What a rank leaves out stays in its error, which joins its next change. The ranks choose different values,
    so there is nothing to reduce on the way, and every rank decodes every message.
    """

    def __init__(self, rule: SparseLink, transport: Transport) -> None:
        self._rule, self._transport = rule, transport
        self._codec = SparseCodec(rule.block, transport.device)
        transport.staging.zero_()  # It is made now, before the run's memory is measured.

    def overhead(self) -> float:
        """Return what is allocated for a chunk, as a multiple of the staging."""
        # The values' sizes, or later some ten words for each of every rank's blocks. And then the messages.
        ranks, block = self._transport.ranks, self._rule.block
        return max(1 + 4 / block, 10 * ranks / block) + ranks / block + self._rule.offload

    def sync(self, part: FragmentPart, rank_weights: Sequence[float], check_finite: bool) -> None:
        """Set the part's tensors to the new base, which is the same on all ranks."""
        transport, has_worked = self._transport, bool(rank_weights[self._transport.rank])
        staging = transport.staging
        if check_finite and has_worked:
            transport.require_finite([piece for chunk in part.plan.chunks for piece in chunk.pieces])
        shares = [float(round(_WEIGHT_PARTS * each / sum(rank_weights))) for each in rank_weights]
        weights = torch.tensor(shares, device="cpu").to(transport.device, non_blocking=True)
        for chunks, sizes in self._batches(part.plan.chunks_for(len(staging), is_staged_twice=False)):
            # A message of zeros has the scale 0, and so holds nothing.
            wire = staging.new_zeros(transport.ranks, sum(sizes))
            for chunk, messages in zip(chunks, wire.split(sizes, 1), strict=True) if has_worked else ():
                self._encode(chunk, part, _flat(staging, chunk), messages[transport.rank])
            for rows in (wire,) if wire.is_cuda else wire.split(transport.chunk_bytes // transport.ranks, 1):
                transport.all_gather(rows)()
            for chunk, messages in zip(chunks, wire.split(sizes, 1), strict=True):
                self._codec.mean_of(messages, weights, change := _flat(staging, chunk))
                self._apply(chunk, chunk.columns_of(part.bases[chunk.partition]), change, staging)

    def _batches(self, chunks: list[Chunk]) -> Iterator[tuple[list[Chunk], list[int]]]:
        """Yield chunks whose messages go together, since a slow link's latency is high, and their sizes."""
        most_bytes, batch, sizes = self._transport.chunk_bytes // self._transport.ranks // 4, [], []
        for chunk in chunks:
            batch.append(chunk)
            sizes.append(self._codec.row_bytes(chunk.ranks * chunk.slice_numel))
            if sum(sizes) >= most_bytes or chunk is chunks[-1]:
                yield batch, sizes
                batch, sizes = [], []

    def _encode(self, chunk: Chunk, part: FragmentPart, values: Tensor, message: Tensor) -> None:
        base, error = (chunk.columns_of(each[chunk.partition]) for each in (part.bases, part.errors))
        chunk.pack(values)
        values[chunk.numel :].zero_()
        rows = values.view(chunk.ranks, -1)
        rows.sub_(base.to(rows.device)).add_(error.to(rows.device), alpha=self._rule.error_decay)
        self._codec.take(values, message)
        error.copy_(rows)

    def _apply(self, chunk: Chunk, base: Tensor, change: Tensor, staging: Tensor) -> None:
        # Some processors would fuse an add with a factor, and round it otherwise.
        base.add_(change.mul_(self._rule.outer_lr).view(chunk.ranks, -1).to(base.device))
        if base.is_cuda:
            chunk.unpack_rows(base, 1.0)
        else:
            chunk.unpack(chunk.rows_in(staging, chunk.dtype).copy_(base).view(-1))


def _flat(staging: Tensor, chunk: Chunk) -> Tensor:
    return chunk.rows_in(staging, chunk.summed_as).view(-1)
