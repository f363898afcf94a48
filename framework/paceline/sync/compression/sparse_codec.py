"""The code of `sync=sparse_link`: one byte for the largest value of each block, with its place."""

import torch
from torch import Tensor

# So many blocks share a scale, which follows their codes as a bf16.
_GROUP, _SCALE_BYTES = 64, 2
_NOTHING = 255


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
