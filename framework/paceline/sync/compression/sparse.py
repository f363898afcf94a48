"""The sync of `sync=sparse_link`: one byte for each block's largest change, with error feedback."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from paceline.sync.layout import Chunk
from paceline.sync.outer_state import FragmentPart
from paceline.sync.rules import SparseLink
from paceline.sync.transports.base import Transport

# The ranks' weights are rounded to whole parts of this, so that their sums are exact.
_WEIGHT_PARTS = 2**20

# So many blocks share a scale, which follows their codes as a bf16.
_GROUP, _SCALE_BYTES = 64, 2
_NOTHING = 255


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


def sent_share(block: int) -> float:
    """Return a message's size, as a share of the values' in fp32."""
    return (_GROUP + _SCALE_BYTES) / (4 * _GROUP * block)


class SparseCodec:
    """Codes a place and a level in each byte. The smaller the block, the more of the byte is the level's.

    The levels are whole multiples of a scale, on both sides of zero. At zero a block sends nothing.
    """

    def __init__(self, block: int, device: torch.device) -> None:
        self._block, self._top = block, _NOTHING // 2 // block
        levels = [level for level in range(-self._top, self._top + 1) if level]
        pairs = [(place, level) for place in range(block) for level in levels]
        codes = {pair: code for code, pair in enumerate(pairs)}
        by_pair = [
            [codes.get((place, level), _NOTHING) for level in range(-self._top, self._top + 1)]
            for place in range(block)
        ]
        self._codes = torch.tensor(by_pair, dtype=torch.uint8, device=device)
        places, levels_of_codes = zip(*pairs, *[(0, 0)] * (256 - len(pairs)), strict=True)
        self._places = torch.tensor(places, device=device)
        self._levels = torch.tensor(levels_of_codes, dtype=torch.float32, device=device)
        # The top level lies this far above the values' typical size. More levels can afford to reach further.
        self._reach = 1.2 * (self._top / 2) ** 0.4

    def row_bytes(self, numel: int) -> int:
        return self._groups(numel) * (_GROUP + _SCALE_BYTES)

    def take(self, values: Tensor, message: Tensor) -> None:
        """Write the message for flat `values`, and subtract from them what it holds."""
        numel, groups = len(values), self._groups(len(values))
        sizes = values.new_empty(groups * _GROUP * self._block)
        torch.abs(values, out=sizes[:numel])
        sizes[numel:].zero_()
        sizes, places = sizes.view(groups, _GROUP, self._block).max(2)
        # Weighted by the sizes themselves, so that blocks which have not changed do not lower it.
        typical = sizes.square().sum(1, keepdim=True).div_(sizes.sum(1, keepdim=True).clamp_(min=1e-30))
        top = torch.minimum(typical.mul_(self._reach), sizes.amax(1, keepdim=True))
        codes, scales = _parts(message)
        scales.copy_(top.div_(self._top))
        indices = self._indices(places, numel)
        # A block beyond the last value has size 0, whichever value its index points at.
        levels = (
            sizes.div_(scales).nan_to_num_(0, 0).round_().clamp_(max=self._top).copysign_(values[indices])
        )
        codes.copy_(self._codes[places, levels.add(self._top).long()])
        values.scatter_add_(0, indices.view(-1), levels.mul_(scales).neg_().view(-1))

    def mean_of(self, messages: Tensor, rank_weights: Tensor, out: Tensor) -> None:
        """Fill flat `out` with each value's weighted mean over the ranks that have sent it, or with 0.

        Sums of `rank_weights` must be exact. Then all ranks get the same bits, whatever their devices.
        """
        codes, scales = _parts(messages)
        codes = codes.long()
        indices = self._indices(self._places[codes], len(out)).flatten(1)
        values = self._levels[codes].to(out.dtype).mul_(scales).flatten(1)
        weights = (values != 0) * rank_weights.to(out.dtype)[:, None]
        totals = out.zero_().scatter_add_(0, indices.view(-1), weights.view(-1))[indices]
        values.mul_(weights.div_(totals).nan_to_num_())
        out.zero_()
        for own_indices, own_values in zip(indices, values, strict=True):
            out.scatter_add_(0, own_indices, own_values)

    def _groups(self, numel: int) -> int:
        return -(-numel // (_GROUP * self._block))

    def _indices(self, places: Tensor, numel: int) -> Tensor:
        end = places.shape[-2] * _GROUP * self._block
        starts = torch.arange(0, end, self._block, device=places.device).view(-1, _GROUP)
        return (places + starts).clamp_(max=numel - 1)


def _parts(messages: Tensor) -> tuple[Tensor, Tensor]:
    groups = messages.unflatten(-1, (-1, _GROUP + _SCALE_BYTES))
    return groups[..., :_GROUP], groups[..., _GROUP:].view(torch.bfloat16)
