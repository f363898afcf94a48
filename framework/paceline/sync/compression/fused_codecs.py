"""The int8 and int3 codecs for CUDA, which launch one Triton kernel for each call."""

import functools
import logging
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from paceline.sync.compression.codecs import BlockCodec, Codec, Int3, Int8

log = logging.getLogger(__name__)

# The shares of `decode_sum` are arguments of its kernel, which has a fixed number of them.
MOST_ROWS = 64
# Offsets within a row have 32 bits, and a tile may reach past the row's end.
_MOST_NUMEL = 2**30
# Triton supports no older card, and may abort the process on one instead of raising.
_OLDEST_CAPABILITY = (8, 0)
# With one warp to a program, the threads that reduce a block need not wait for others.
_LAUNCH_OPTIONS = {"TILE": 512, "num_warps": 1, "enable_fp_fusion": False}


class FusedCodec(Codec):
    """A codec that gives the results of an eager one, with one launch for each call.

    It hands the eager codec what the kernels do not cover: fp64, rows of over 2**30 values, and sums of
    over `MOST_ROWS` rows.
    """

    eager_type: ClassVar[type[BlockCodec]]
    _scale_bits_dtype: ClassVar[torch.dtype]

    def __init__(self, device: torch.device) -> None:
        from paceline.sync.compression import kernels as codec_kernels

        self._kernels = codec_kernels
        self._eager = self.eager_type(device)
        self._offset = self._eager_offset = 0.0

    def row_bytes(self, numel: int) -> int:
        return self._eager.row_bytes(numel)

    def shift(self, offset: float) -> None:
        self._offset = float(offset % 1)

    def encode(self, values: Tensor, wire: Tensor) -> None:
        if _kernels_cover(values, wire):
            kernel, row_lanes = self._encoder(values.shape[1])
            self._launch(kernel, (len(values), row_lanes), values, wire, values.stride(0), self._offset)
            return
        if self._eager_offset != self._offset:
            self._eager.shift(self._offset)
            self._eager_offset = self._offset
        self._eager.encode(values, wire)

    def decode(self, wire: Tensor, values: Tensor) -> None:
        if _kernels_cover(values, wire):
            self._launch(self._kernels.decode, values.shape, values, wire, values.stride(0), self.block)
        else:
            self._eager.decode(wire, values)

    def decode_sum(self, wire: Tensor, shares: Sequence[float], values: Tensor) -> Tensor:
        rows, numel = values.shape
        if rows > MOST_ROWS or rows != len(shares) or not _kernels_cover(values, wire):
            return self._eager.decode_sum(wire, shares, values)
        # An int among them would compile another kernel.
        padded = (*map(float, shares), *[0.0] * (MOST_ROWS - rows))
        self._launch(self._kernels.decode_sum, (1, numel), values, wire, rows, padded, MOST_ROWS, self.block)
        return values[0]

    @abstractmethod
    def _encoder(self, numel: int) -> tuple[Any, int]:
        """Return the kernel that encodes, and how many lanes its tiles must cover for a row of `numel`."""

    def _launch(self, kernel: Any, shape: Sequence[int], values: Tensor, wire: Tensor, *rest: object) -> None:
        """Launch enough programs for their tiles to cover `shape`."""
        rows, numel = values.shape
        # A kernel would run past the end of a short wire.
        if wire.shape != (rows, self.row_bytes(numel)):
            raise ValueError(
                f"{rows} rows of {numel} values need a wire of shape ({rows}, {self.row_bytes(numel)}), "
                f"not {tuple(wire.shape)}."
            )
        scales = wire.view(self._scale_bits_dtype)
        # Triton launches on the thread's current device, wherever the tensors are.
        with torch.cuda.device_of(values):
            kernel[lambda arguments: (-(-shape[1] // arguments["TILE"]), shape[0])](
                values, scales, wire, wire.stride(0), numel, *rest, **_LAUNCH_OPTIONS
            )


class FusedInt8(FusedCodec):
    """Runs `Int8` as Triton kernels."""

    eager_type, block, _scale_bits_dtype = Int8, Int8.block, torch.int32

    def _encoder(self, numel: int) -> tuple[Any, int]:
        return self._kernels.encode_int8, numel


class FusedInt3(FusedCodec):
    """Runs `Int3` as Triton kernels."""

    eager_type, block, _scale_bits_dtype = Int3, Int3.block, torch.int16

    def _encoder(self, numel: int) -> tuple[Any, int]:
        return self._kernels.encode_int3, 64 * -(-numel // (3 * self.block))


def open_on_cuda(name: str, device: torch.device) -> Codec:
    """Return the fused codec of that name if it works on this device, and otherwise the eager one."""
    fused = {"int8": FusedInt8, "int3": FusedInt3}[name]
    return fused(device) if _works(name, fused, device) else fused.eager_type(device)


def _kernels_cover(values: Tensor, wire: Tensor) -> bool:
    return (
        values.dtype == torch.float32
        and 0 < values.shape[1] <= _MOST_NUMEL
        and values.stride(1) == wire.stride(1) == 1
    )


@functools.cache
def _works(name: str, fused: type[FusedCodec], device: torch.device) -> bool:
    """Compile and check the codec's kernels, once in a process, and log the reason if they cannot be used."""
    try:
        if (capability := torch.cuda.get_device_capability(device)) < _OLDEST_CAPABILITY:
            raise RuntimeError(f"Triton needs compute capability {_OLDEST_CAPABILITY}, not {capability}")
        _check(fused(device), fused.eager_type(device), device)
    # Triton has no one error for a missing compiler, driver or header.
    except Exception as error:
        log.warning(
            f"sync.compress={name} runs without its Triton kernels on {device}, so syncs take more launches. "
            f"The kernels need Triton, a C compiler and Python's headers. {type(error).__name__}: {error}"
        )
        return False
    return True


def _check(fused: Codec, eager: Codec, device: torch.device) -> None:
    """Raise unless each kernel agrees with the eager codec on a few rows that have every kind of block."""
    # Several tiles, a short last block, and thirds that are unequal and start inside blocks.
    numel = 1301
    wave = torch.arange(numel, dtype=torch.float32, device="cpu").square().sin()
    sample = torch.stack([wave, wave * 3e38, wave * 1e-38, wave, wave * 3])
    sample[0, 256:512] = 0
    sample[3, 5], sample[3, 700] = torch.nan, -torch.inf
    shares = (0.25, 2e-38, 1.0, 0.0, 0.75)

    def encoded(codec: Codec) -> Tensor:
        wire = torch.zeros(len(sample), codec.row_bytes(numel), dtype=torch.uint8, device="cpu").to(device)
        codec.shift(0.3)
        codec.encode(sample.to(device, copy=True), wire)
        return wire

    def decoded(codec: Codec, wire: Tensor) -> Tensor:
        codec.decode(wire, values := torch.zeros_like(sample).to(device))
        return values.cpu()

    def summed(codec: Codec, wire: Tensor) -> Tensor:
        return codec.decode_sum(wire, shares, torch.zeros_like(sample).to(device)).cpu()

    def compare(kernel: str, got: Tensor, expected: Tensor, slack: float = 0.0) -> None:
        if not ((got - expected).abs() <= slack).logical_or_(~got.isfinite() & ~expected.isfinite()).all():
            raise RuntimeError(f"its {kernel} kernel disagrees with the eager codec")

    wire = encoded(fused)
    values, expected = decoded(eager, wire), decoded(eager, encoded(eager))
    # The eager int3 codec lets a NaN spoil the finite values that share its byte.
    expected[3] = values[3].where(expected[3].isfinite(), expected[3])
    compare("encode", values, expected)
    compare("decode", decoded(fused, wire), values)
    # Only one rank computes each sum, so its rounding is free.
    compare("decode_sum", summed(fused, wire), summed(eager, wire), slack=1e-5)
