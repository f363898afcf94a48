"""Codecs turn rows of numbers into fewer bytes, and back.

These eager ones run on the CPU, and on CUDA wherever the kernels of `fused_codecs` cannot.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

_MOST_VIEWS = 256
# Its multiples spread evenly over [0, 1).
ALONG_BLOCK = 0.7548776662466927
# It keeps a value that is exactly on a level there, whatever the rounding of its product.
MARGIN = 1e-3
SMALLEST_SCALE = torch.finfo(torch.float32).tiny
# Rounding to bf16 must not make a scale smaller.
BF16_HEADROOM = 1 + 2**-7

# Views of values and of their scales, by row and block. All the blocks of a run are equally long.
_Run = tuple[Tensor, Tensor]


class _Views(NamedTuple):
    """The parts of one pair of buffers. `scales` and `levels` are the two parts of the wire."""

    runs: list[_Run]
    scales: Tensor
    levels: Tensor

    def by_run(self, per_block: Tensor) -> Sequence[Tensor]:
        """Split a tensor that has the shape of `scales` into each run's part."""
        return (per_block,) if len(self.runs) == 1 else per_block.tensor_split([-1], dim=1)


class Codec(ABC):
    """A codec turns each row of `values`, in fp32 or fp64, into a row of bytes in `wire`, and back.

    NaN and infinity arrive as one or the other. On CUDA, no method waits for the device or keeps a
    reference to its arguments.
    """

    # How many values in a row share a scale.
    block: ClassVar[int] = 1

    @abstractmethod
    def row_bytes(self, numel: int) -> int: ...

    def shift(self, offset: float) -> None:  # noqa: B027
        """Move the thresholds for rounding up to that place, which counts modulo 1."""

    @abstractmethod
    def encode(self, values: Tensor, wire: Tensor) -> None:
        """Write `values` to `wire`. This may overwrite `values`."""

    @abstractmethod
    def decode(self, wire: Tensor, values: Tensor) -> None: ...

    def decode_sum(self, wire: Tensor, shares: Sequence[float], values: Tensor) -> Tensor:
        """Return the sum of each decoded row times its share, added in the order of the rows.

        The result is one row of `values`, and the others may be overwritten. A row whose share is 0 is
        left out, even if it holds NaN.
        """
        terms = [(row, share) for row, share in zip(values.unbind(), shares, strict=True) if share]
        if not terms:
            return values[0].zero_()
        self.decode(wire, values)
        (total, first_share), *others = terms
        total.mul_(first_share)
        for row, share in others:
            total.add_(row, alpha=share)
        return total


class Bf16(Codec):
    """Rounds each value to bf16, which has fp32's range, and so needs no scales."""

    def row_bytes(self, numel: int) -> int:
        return 2 * numel

    def encode(self, values: Tensor, wire: Tensor) -> None:
        wire.view(torch.bfloat16).copy_(values)

    def decode(self, wire: Tensor, values: Tensor) -> None:
        values.copy_(wire.view(torch.bfloat16))


class BlockCodec(Codec):
    """Quantises each value to a whole multiple of its block's scale. A row has the scales, then the values.

    With `shift` spread evenly over the syncs, a steady change of less than one level gets through on
    average. Error feedback would need another copy of the model for that.
    """

    _top_level: ClassVar[int]
    _scale_dtype: ClassVar[torch.dtype]
    _values_per_byte: ClassVar[int]

    def __init__(self, device: torch.device) -> None:
        self._ramp = torch.arange(self.block, dtype=torch.float32, device="cpu") * ALONG_BLOCK
        self._dither = torch.empty_like(self._ramp, device=device)
        # CUDA divides by a Python number through its reciprocal, which rounds otherwise than the CPU.
        self._divisor = torch.full((), self._top_level, dtype=torch.float32, device=device)
        self._views: dict[object, _Views] = {}
        self.shift(0.0)

    def row_bytes(self, numel: int) -> int:
        """Return a row's size, padded so that the next row's scales are aligned."""
        word = self._scale_dtype.itemsize
        return word * (-(-numel // self.block) + -(-numel // (word * self._values_per_byte)))

    def shift(self, offset: float) -> None:
        on_host = self._dither
        if on_host.is_cuda:
            on_host = torch.empty_like(self._ramp, pin_memory=True)
        torch.add(self._ramp, offset % 1, out=on_host).frac_().mul_(1 - 2 * MARGIN).add_(MARGIN)
        if on_host is not self._dither:
            self._dither.copy_(on_host, non_blocking=True)

    def _round(self, values: Tensor, views: _Views, scales: Tensor) -> None:
        """Turn the values into levels. It overwrites `scales`."""
        for (blocks, _), inverses in zip(views.runs, views.by_run(scales.reciprocal_()), strict=True):
            torch.addcmul(self._dither[: blocks.shape[2]], blocks, inverses, out=blocks)
        values.floor_()

    def _cut(self, values: Tensor, wire: Tensor) -> _Views:
        """Return the views of these buffers. Those of CPU buffers are cached, since they are slow to make."""
        # CUDA buffers are borrowed, and a cached view would keep their memory from being freed.
        if values.is_cuda:
            return self._new_views(values, wire)
        key = (values.data_ptr(), wire.data_ptr(), values.shape, values.dtype)
        if key not in self._views:
            if len(self._views) > _MOST_VIEWS:
                self._views.clear()
            self._views[key] = self._new_views(values, wire)
        return self._views[key]

    def _new_views(self, values: Tensor, wire: Tensor) -> _Views:
        scale_bytes = self._scale_dtype.itemsize * -(-values.shape[1] // self.block)
        scales = wire[:, :scale_bytes].view(self._scale_dtype)[:, :, None]
        levels = wire[:, scale_bytes:][:, : -(-values.shape[1] // self._values_per_byte)]
        return _Views(list(_runs(values, scales, self.block)), scales, levels)


class Int8(BlockCodec):
    """Rounds each value to one of the levels from -127 to 127."""

    block, _top_level, _scale_dtype, _values_per_byte = 128, 127, torch.float32, 1

    def encode(self, values: Tensor, wire: Tensor) -> None:
        views = self._cut(values, wire)
        if values.is_cuda:
            peaks = values.new_empty(views.scales.shape)
            for (blocks, _), out in zip(views.runs, views.by_run(peaks), strict=True):
                torch.linalg.vector_norm(blocks, torch.inf, 2, keepdim=True, out=out)
        else:
            # The CPU's norm is far slower than these two passes.
            parts = [
                torch.maximum(run.amax(2, keepdim=True), run.amin(2, keepdim=True).neg_())
                for run, _ in views.runs
            ]
            peaks = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        views.scales.copy_(peaks.div_(self._divisor).clamp_(min=SMALLEST_SCALE))
        self._round(values, views, peaks)
        views.levels.view(torch.int8).copy_(values)

    def decode(self, wire: Tensor, values: Tensor) -> None:
        runs, all_scales, levels = self._cut(values, wire)
        levels = levels.view(torch.int8)
        # CUDA converts the levels as it multiplies them, to the scales' dtype. The CPU would make a copy.
        if values.is_cuda and values.dtype == all_scales.dtype:
            for (blocks, _), factors in zip(runs, _runs(levels, all_scales, self.block), strict=True):
                torch.mul(*factors, out=blocks)
            return
        values.copy_(levels)
        for blocks, scales in runs:
            blocks.mul_(scales)


class Int3(BlockCodec):
    """Rounds each value to one of the levels from -2 to 3.

    A scale has the sign of its block's largest value, which so gets the longer side.
    A byte has three levels as the digits of a number in base 6, one from each third of the row.
    """

    block, _top_level, _scale_dtype, _values_per_byte = 36, 3, torch.bfloat16, 3

    def encode(self, values: Tensor, wire: Tensor) -> None:
        runs, scales, digits = views = self._cut(values, wire)
        above, below = values.new_empty(scales.shape), values.new_empty(scales.shape)
        for (blocks, _), most, least in zip(runs, views.by_run(above), views.by_run(below), strict=True):
            torch.amax(blocks, 2, keepdim=True, out=most)
            torch.amin(blocks, 2, keepdim=True, out=least)
        # The wire holds the signs for now, which saves a temporary.
        signs = torch.sub(above, below.neg_(), out=scales)
        sizes = torch.maximum(above, below).div_(self._divisor)
        torch.maximum(sizes, torch.minimum(above, below, out=below).div_(2), out=sizes)
        scales.copy_(sizes.mul_(BF16_HEADROOM).clamp_(min=SMALLEST_SCALE).copysign_(signs))
        self._round(values, views, sizes.copy_(scales))
        ones, sixes, thirty_sixes = values.add_(2).tensor_split(3, dim=1)
        ones[:, : sixes.shape[1]].add_(sixes, alpha=6)
        ones[:, : thirty_sixes.shape[1]].add_(thirty_sixes, alpha=36)
        digits.copy_(ones)

    def decode(self, wire: Tensor, values: Tensor) -> None:
        runs, _, digits = self._cut(values, wire)
        ones, sixes, thirty_sixes = values.tensor_split(3, dim=1)
        ones.copy_(digits)
        for worth, levels in ((36, thirty_sixes), (6, sixes)):
            rest = ones[:, : levels.shape[1]]
            rest.sub_(torch.mul(rest, (1 + MARGIN) / worth, out=levels).floor_(), alpha=worth)
        values.sub_(2)
        for blocks, scales in runs:
            blocks.mul_(scales)


def open_codec(name: str, device: torch.device) -> Codec:
    """Return the codec of that name. On CUDA it is the fused one, if its kernels pass their check there."""
    if name == "bf16":
        return Bf16()
    if device.type == "cuda":
        from paceline.sync.compression.fused_codecs import open_on_cuda

        return open_on_cuda(name, device)
    return {"int8": Int8, "int3": Int3}[name](device)


def _runs(values: Tensor, scales: Tensor, block: int) -> Iterator[_Run]:
    """Yield the whole blocks of each row, and then the rest."""
    whole, rest = divmod(values.shape[1], block)
    for first, count, width in ((0, whole, block), (whole, 1, rest)):
        if count and width:
            span = slice(first * block, first * block + count * width)
            yield values[:, span].view(len(values), count, width), scales[:, first : first + count]
