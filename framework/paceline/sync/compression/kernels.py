"""Triton kernels for the int8 and int3 codecs. Importing this module imports Triton.

They repeat the arithmetic of `codecs` op for op, and so must be compiled with `enable_fp_fusion=False`.
`scales` and `wire` point to the same bytes: `scales` as the integers that hold a scale's bits.
A grid has a program for each tile of a row, and for each row. `TILE` is any power of two from 128.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from paceline.sync.compression import codecs

_ALONG_BLOCK = tl.constexpr(codecs.ALONG_BLOCK)
_MARGIN = tl.constexpr(codecs.MARGIN)
_DITHER_RANGE = tl.constexpr(1 - 2 * codecs.MARGIN)
_BF16_HEADROOM = tl.constexpr(codecs.BF16_HEADROOM)
_INT8_BLOCK = tl.constexpr(codecs.Int8.block)
_INT3_BLOCK = tl.constexpr(codecs.Int3.block)

# Magnitudes are compared as the integers that hold their bits. That keeps their order and puts NaN above
# infinity, where Triton's maximum of floats would drop it.
_MAGNITUDE_MASK = tl.constexpr(0x7FFFFFFF)
_NAN_BITS = tl.constexpr(0x7FC00000)
_SMALLEST_SCALE_BITS = tl.constexpr(0x00800000)


def _kernel(function: Callable[..., None]) -> Any:
    """Make a kernel that compiles once, whatever the sizes and the alignment of its arguments."""
    parameters = inspect.signature(function).parameters
    return triton.jit(function, do_not_specialize=[name for name in parameters if name.islower()])


def _inline(function: Callable[..., Any]) -> Any:
    """Make a function that kernels can call."""
    return triton.jit(function)


@_inline
def _bits(floats: tl.tensor) -> tl.tensor:
    return floats.to(tl.int32, bitcast=True)


@_inline
def _floats(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@_inline
def _levels(values: tl.tensor, inverse_scales: tl.tensor, columns: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """Round values to levels, each at the threshold of its column in its block."""
    turns = columns.to(tl.float32) * _ALONG_BLOCK + offset
    dither = (turns - tl.floor(turns)) * _DITHER_RANGE + _MARGIN
    values, dither = tl.broadcast(values, dither)
    inverse_scales, dither = tl.broadcast(inverse_scales, dither)
    levels = tl.floor(tl.fma(values, inverse_scales, dither))
    # NaN has no integer. Its block's scale is not finite, and carries it.
    return tl.where(levels == levels, levels, 0.0).to(tl.int32)


@_kernel
def encode_int8(
    values: tl.tensor,
    scales: tl.tensor,
    wire: tl.tensor,
    wire_stride: tl.tensor,
    numel: tl.tensor,
    values_stride: tl.tensor,
    offset: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Encode `TILE` values."""
    row = tl.program_id(1).to(tl.int64)
    block_count = tl.cdiv(numel, _INT8_BLOCK)
    blocks = tl.program_id(0) * (TILE // _INT8_BLOCK) + tl.arange(0, TILE // _INT8_BLOCK)
    columns = tl.arange(0, _INT8_BLOCK)[None, :]
    index = blocks[:, None] * _INT8_BLOCK + columns
    tile = tl.load(values + row * values_stride + index, index < numel, other=0.0)
    peaks = _floats(tl.max(_bits(tile) & _MAGNITUDE_MASK, axis=1))
    sizes = tl.maximum(_bits(tl.div_rn(peaks, 127.0)), _SMALLEST_SCALE_BITS)
    tl.store(scales + row * (wire_stride // 4) + blocks, sizes, blocks < block_count)
    levels = _levels(tile, tl.div_rn(1.0, _floats(sizes))[:, None], columns, offset)
    tl.store(wire + row * wire_stride + 4 * block_count + index, levels.to(tl.uint8), index < numel)


@_inline
def _int3_scales(values: tl.tensor, blocks: tl.tensor, numel: tl.tensor) -> tl.tensor:
    """Return the bf16 bits of the scales of these blocks of a row."""
    columns = tl.arange(0, 64)[None, :]
    index = blocks[:, None] * _INT3_BLOCK + columns
    bits = _bits(tl.load(values + index, (columns < _INT3_BLOCK) & (index < numel), other=0.0))
    above = tl.max(tl.maximum(bits, 0), axis=1)
    below = tl.max(tl.where(bits < 0, bits & _MAGNITUDE_MASK, 0), axis=1)
    for_longer = tl.div_rn(_floats(tl.maximum(above, below)), 3.0)
    for_shorter = _floats(tl.minimum(above, below)) * 0.5
    sizes = _bits(_floats(tl.maximum(_bits(for_longer), _bits(for_shorter))) * _BF16_HEADROOM)
    # A NaN with more bits set would overflow as it is rounded.
    sizes = tl.minimum(tl.maximum(sizes, _SMALLEST_SCALE_BITS), _NAN_BITS)
    to_nearest_even = (sizes + 0x7FFF + ((sizes >> 16) & 1)) >> 16
    return tl.where(below > above, to_nearest_even | 0x8000, to_nearest_even)


@_inline
def _third_start(third: tl.tensor, numel: tl.tensor) -> tl.tensor:
    """Return where `tensor_split(3)` starts that third of a row."""
    return third * (numel // 3) + tl.minimum(third, numel % 3)


@_kernel
def encode_int3(
    values: tl.tensor,
    scales: tl.tensor,
    wire: tl.tensor,
    wire_stride: tl.tensor,
    numel: tl.tensor,
    values_stride: tl.tensor,
    offset: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Write `TILE // 64` groups of 36 bytes, and the scales of the blocks that they take values from.

    A third may start inside a block, so a group takes its values from two blocks. It computes both scales
    for itself, and no program reads what another writes.
    """
    row = tl.program_id(1).to(tl.int64)
    values += row * values_stride
    scales += row * (wire_stride // 2)
    groups = tl.program_id(0) * (TILE // 64) + tl.arange(0, TILE // 64)
    lanes = tl.arange(0, 64)[None, :]
    places = groups[:, None] * _INT3_BLOCK + lanes
    packed = tl.full((TILE // 64, 64), 0, tl.int32)
    for third in tl.static_range(2, -1, -1):
        start, end = _third_start(third, numel), _third_start(third + 1, numel)
        blocks = start // _INT3_BLOCK + groups
        columns = start % _INT3_BLOCK + lanes
        first = _int3_scales(values, blocks, numel)
        inverses = tl.div_rn(1.0, _floats(first << 16))[:, None]
        # Each scale is stored once, with the third in which its block starts.
        if third == 0:
            tl.store(scales + blocks, first.to(tl.int16), blocks * _INT3_BLOCK < end)
        else:
            second = _int3_scales(values, blocks + 1, numel)
            is_aligned = start % _INT3_BLOCK == 0
            owned = tl.where(is_aligned, blocks, blocks + 1)
            tl.store(
                scales + owned, tl.where(is_aligned, first, second).to(tl.int16), owned * _INT3_BLOCK < end
            )
            inverses = tl.where(
                columns < _INT3_BLOCK, inverses, tl.div_rn(1.0, _floats(second << 16))[:, None]
            )
        inside = (lanes < _INT3_BLOCK) & (start + places < end)
        tile = tl.load(values + start + places, inside, other=0.0)
        packed = 6 * packed + tl.where(inside, _levels(tile, inverses, columns % _INT3_BLOCK, offset) + 2, 0)
    digits = wire + row * wire_stride + 2 * tl.cdiv(numel, _INT3_BLOCK)
    tl.store(digits + places, packed.to(tl.uint8), (lanes < _INT3_BLOCK) & (places < tl.cdiv(numel, 3)))


@_inline
def _decoded(
    scales: tl.tensor,
    wire: tl.tensor,
    row_start: tl.tensor,
    index: tl.tensor,
    numel: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the values at `index` in the row that starts at byte `row_start`. `BLOCK` tells the codec."""
    inside = index < numel
    if BLOCK == _INT8_BLOCK:
        scale_bits = tl.load(scales + row_start // 4 + index // BLOCK, inside)
        levels = tl.load(wire + row_start + 4 * tl.cdiv(numel, BLOCK) + index, inside).to(tl.int8)
    else:
        scale_bits = tl.load(scales + row_start // 2 + index // BLOCK, inside).to(tl.int32) << 16
        second, last = _third_start(1, numel), _third_start(2, numel)
        places = index - tl.where(index < second, 0, tl.where(index < last, second, last))
        packed = tl.load(wire + row_start + 2 * tl.cdiv(numel, BLOCK) + places, inside).to(tl.int32)
        levels = (
            tl.where(index < second, packed % 6, tl.where(index < last, packed // 6 % 6, packed // 36)) - 2
        )
    return levels.to(tl.float32) * _floats(scale_bits)


@_kernel
def decode(
    values: tl.tensor,
    scales: tl.tensor,
    wire: tl.tensor,
    wire_stride: tl.tensor,
    numel: tl.tensor,
    values_stride: tl.tensor,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Decode `TILE` values."""
    row = tl.program_id(1).to(tl.int64)
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tile = _decoded(scales, wire, row * wire_stride, index, numel, BLOCK)
    tl.store(values + row * values_stride + index, tile, index < numel)


@_kernel
def decode_sum(
    total: tl.tensor,
    scales: tl.tensor,
    wire: tl.tensor,
    wire_stride: tl.tensor,
    numel: tl.tensor,
    rows: tl.tensor,
    shares: tl.tuple,
    MOST_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Add up `TILE` columns. `shares` is a tuple of `MOST_ROWS` numbers, so it travels with the launch."""
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    sums = tl.full((TILE,), 0.0, tl.float32)
    row = tl.full((), 0, tl.int32)
    while row < rows:
        # Only a constant can index a tuple.
        share = shares[0]
        for candidate in tl.static_range(1, MOST_ROWS):
            if row == candidate:
                share = shares[candidate]
        if share != 0:
            tile = _decoded(scales, wire, row.to(tl.int64) * wire_stride, index, numel, BLOCK)
            sums = tl.fma(tile, tl.broadcast_to(share, (TILE,)), sums)
        row += 1
    tl.store(total + index, sums, index < numel)
