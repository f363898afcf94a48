"""Cutting tensors into chunks that fit a staging buffer, without moving or re-pointing them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor


def in_memory_order(tensor: Tensor) -> Tensor:
    """A real view of each element once, which is 1-D unless the tensor has gaps."""
    tensor = tensor.data
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if not tensor.is_contiguous():
        axes = [(stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if stride]
        axes.sort(reverse=True)
        tensor = tensor.as_strided([size for _, size in axes], [stride for stride, _ in axes])
    return tensor.view(-1) if tensor.is_contiguous() else tensor


def summing_dtype(dtype: torch.dtype, exact: bool) -> torch.dtype:
    """Half precision is summed in fp32. With `exact`, fp32 is summed in fp64, so equal values stay equal."""
    if not dtype.is_floating_point:
        return dtype
    if dtype.itemsize < 4:
        return torch.float32
    return torch.float64 if exact else dtype


@dataclass
class Chunk:
    """Views of consecutive elements of one dtype. Of its `ranks` equal slices, rank r owns the r-th."""

    dtype: torch.dtype
    summed_as: torch.dtype
    pieces: list[Tensor] = field(default_factory=list)
    numel: int = 0
    _views: dict[tuple[int, torch.dtype], list[Tensor]] = field(default_factory=dict)

    def slice_numel(self, ranks: int) -> int:
        return -(-self.numel // ranks)

    def owned(self, rank: int, ranks: int) -> slice:
        step = self.slice_numel(ranks)
        return slice(min(rank * step, self.numel), min((rank + 1) * step, self.numel))

    def pack(self, staging: Tensor) -> None:
        copy_each(self._views_of(staging), self.pieces)

    def unpack(self, staging: Tensor, pull: float = 1.0) -> None:
        """Move the pieces the share `pull` of the way to the staged values."""
        if pull == 1.0:
            copy_each(self.pieces, self._views_of(staging))
        elif staging.device == self.pieces[0].device:
            torch._foreach_lerp_(self.pieces, self._views_of(staging), pull)
        else:
            torch._foreach_lerp_(self.pieces, self._split(staging.to(self.pieces[0].device)), pull)

    def _views_of(self, staging: Tensor) -> list[Tensor]:
        # Staging buffers last as long as the run, and making 600 views costs more than filling them.
        key = (staging.data_ptr(), staging.dtype)
        if key not in self._views:
            self._views[key] = self._split(staging)
        return self._views[key]

    def _split(self, staging: Tensor) -> list[Tensor]:
        parts = staging[: self.numel].split_with_sizes([piece.numel() for piece in self.pieces])
        return [
            part if piece.dim() == 1 else part.view(piece.shape)
            for part, piece in zip(parts, self.pieces, strict=True)
        ]


def cut(views: Iterable[Tensor], chunk_bytes: int, ranks: int, exact: bool) -> list[Chunk]:
    """Ranks whose tensors have the same shapes, strides and dtypes get the same chunks."""
    chunks: list[Chunk] = []
    filling: dict[torch.dtype, Chunk] = {}
    for view in views:
        summed_as = summing_dtype(view.dtype, exact)
        capacity = chunk_bytes // summed_as.itemsize // ranks * ranks
        start, numel = 0, view.numel()
        while start < numel:
            chunk = filling.get(view.dtype)
            if chunk is None or chunk.numel == capacity:
                chunk = filling[view.dtype] = Chunk(view.dtype, summed_as)
                chunks.append(chunk)
            stop = min(numel, start + capacity - chunk.numel)
            chunk.pieces.extend(_elements(view, start, stop))
            chunk.numel += stop - start
            start = stop
    return chunks


def _elements(view: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Views that cover elements start to stop of a tensor that may have gaps."""
    if stop - start == view.numel():
        yield view
    elif view.dim() == 1:
        yield view[start:stop]
    else:
        width = view.numel() // len(view)
        while start < stop:
            row, column = divmod(start, width)
            whole_rows = 0 if column else (stop - start) // width
            count = whole_rows * width or min(width - column, stop - start)
            if whole_rows:
                yield view[row : row + whole_rows]
            else:
                yield from _elements(view[row], column, column + count)
            start += count


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def scale_each(tensors: list[Tensor], factor: float | Tensor) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)


def largest_magnitudes(tensors: list[Tensor]) -> Tensor:
    """One value per tensor, in a few launches on CUDA. It is finite exactly when the tensor is."""
    return torch.stack(torch._foreach_norm(tensors, float("inf")))
