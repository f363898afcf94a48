"""Writes tensors to a safetensors file and reads them back in place, with no copy of the whole.

The library's own calls want every tensor on the host at once, map the whole file, and give no checksum.
"""

import json
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from paceline.settings import MiB
from paceline.tensors import bytes_of

_LENGTH = struct.Struct("<Q")
# A host tensor's piece is still in the processor's cache when it is written, after being hashed.
_HOST_PIECE_BYTES, _GPU_PIECE_BYTES = MiB, 8 * MiB
CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def write_tensors(path: Path, tensors: Mapping[str, Tensor], state: Any, alive: Callable[[], None]) -> str:
    """Write the file, and return its checksum. `state` goes in its metadata, and odd dtypes as bytes."""
    header = header_of(tensors, {"state": json.dumps(state, separators=(",", ":"))})
    checksum = xxhash.xxh3_128(header)
    with open(path, "wb", buffering=_HOST_PIECE_BYTES // 2) as file:
        file.write(header)
        for tensor in tensors.values():
            for piece in _pieces_of(tensor, alive):
                checksum.update(piece)
                file.write(piece)
    return checksum.hexdigest()


def header_of(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str], codes: Mapping[torch.dtype, str] = CODES
) -> bytes:
    """Return the start of a file in which these tensors follow in their order."""
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, tensor in tensors.items():
        start, end, code = end, end + tensor.nbytes, codes.get(tensor.dtype)
        shape = tensor.shape if code else [tensor.nbytes]
        header[name] = {"dtype": code or "U8", "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":"), check_circular=False).encode()
    text += b" " * (-len(text) % 8)
    return _LENGTH.pack(len(text)) + text


def digest_of(name: str, tensor: Tensor, alive: Callable[[], None]) -> bytes:
    """Return a digest that is equal for tensors that would be stored alike."""
    digest = xxhash.xxh3_128(name.encode(errors="replace") + _layout_of(tensor.dtype, tensor.shape))
    for piece in _pieces_of(tensor, alive):
        digest.update(piece)
    return digest.digest()


def checksum_of(path: Path, alive: Callable[[], None]) -> str:
    checksum, buffer = xxhash.xxh3_128(), memoryview(bytearray(_HOST_PIECE_BYTES))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(buffer):
            checksum.update(buffer[:count])
            alive()
    return checksum.hexdigest()


class TensorFile:
    """Reads parts of tensors from a file whose checksum has been verified."""

    def __init__(self, path: Path, alive: Callable[[], None]) -> None:
        self._path, self._alive = path, alive

    @cached_property
    def _header(self) -> tuple[dict[str, Any], int]:
        with open(self._path, "rb") as file:
            (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
            return json.loads(file.read(length)), _LENGTH.size + length

    @property
    def state(self) -> Any:
        return json.loads(self._header[0]["__metadata__"]["state"])

    @cached_property
    def names(self) -> list[str]:
        """The tensors' names, in the order in which they were written."""
        return [name for name in self._header[0] if name != "__metadata__"]

    def describe(self, name: str) -> tuple[torch.dtype, list[int]]:
        entry = self._header[0][name]
        return next(dtype for dtype, code in CODES.items() if code == entry["dtype"]), entry["shape"]

    def read_into(self, target: Tensor, name: str, first: int = 0) -> None:
        """Fill a contiguous tensor from the stored one's elements, from number `first` on."""
        entries, data_start = self._header
        with open(self._path, "rb") as file:
            file.seek(data_start + entries[name]["data_offsets"][0] + first * target.element_size())
            for part, staged in _staged(target):
                if file.readinto(bytes_of(staged)) != staged.nbytes:
                    raise OSError(f"{self._path} has been cut short")
                if part is not staged:
                    part.copy_(staged)
                self._alive()


@lru_cache(maxsize=1024)
def _layout_of(dtype: torch.dtype, shape: torch.Size) -> bytes:
    return f" {dtype} {shape}".encode()


def _pieces_of(tensor: Tensor, alive: Callable[[], None]) -> Iterable[memoryview]:
    # Most tensors are small, and a generator would cost more than their bytes do.
    if tensor.is_cpu and 0 < tensor.nbytes <= _HOST_PIECE_BYTES and tensor.is_contiguous():
        alive()
        return (bytes_of(tensor),)
    return _many_pieces_of(tensor.contiguous(), alive)


def _many_pieces_of(tensor: Tensor, alive: Callable[[], None]) -> Iterator[memoryview]:
    if tensor.is_cpu:
        whole = bytes_of(tensor) if tensor.nbytes else memoryview(b"")
        for at in range(0, len(whole), _HOST_PIECE_BYTES):
            yield whole[at : at + _HOST_PIECE_BYTES]
            alive()
    else:
        for part, staged in _staged(tensor):
            yield bytes_of(staged.copy_(part))
            alive()


def _staged(tensor: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each part of the tensor, and the host memory through which it passes."""
    if tensor.numel() and tensor.is_cpu:
        yield tensor, tensor
    elif tensor.numel():
        flat = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        for part in flat.split(_GPU_PIECE_BYTES):
            yield part, _staging()[: len(part)]


@cache
def _staging() -> Tensor:
    return torch.empty(_GPU_PIECE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
