"""Partitions tensors' elements among the ranks that own them, and cuts them into chunks.

Everything here is a view. No tensor is moved or re-pointed.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from paceline._torch import add_each, copy_each, lerp_each, max_norm_each
from paceline.tensors import bytes_of

_LEAST_CUT_NUMEL = 2**14


def summing_dtype(dtype: torch.dtype, exact: bool) -> torch.dtype:
    """Return fp32 for half precision. With `exact`, return fp64 for fp32, so equal values stay equal."""
    if not dtype.is_floating_point:
        return dtype
    if dtype.itemsize < 4:
        return torch.float32
    return torch.float64 if exact else dtype


@dataclass
class Chunk:
    """Views of elements of one dtype, packed end to end. Of its `ranks` equal slices, rank r owns the r-th.

    A partition is a chunk of all elements of a dtype. `split` cuts it into chunks that fit the staging.
    """

    dtype: torch.dtype
    summed_as: torch.dtype
    ranks: int
    pieces: list[Tensor] = field(default_factory=list)
    numel: int = 0
    # The last slices can be shorter.
    slice_numel: int = 0
    # The index of its partition in a plan, and where its slices begin within the partition's.
    partition: int = 0
    start: int = 0
    # A view keeps memory alive, so none is kept of borrowed staging, nor as bytes of pieces that change.
    keeps_views: bool = True
    keeps_pieces: bool = True
    _staged_views: dict[tuple[int, torch.dtype], "_StagedViews"] = field(default_factory=dict)

    def owned(self, rank: int) -> slice:
        """Return the span of the packed elements that this rank owns."""
        step = self.slice_numel
        return slice(min(rank * step, self.numel), min((rank + 1) * step, self.numel))

    @cached_property
    def slices(self) -> list["Chunk"]:
        queue = deque(self.pieces)
        return [self._slice_of(_take(queue, self.slice_numel)) for _ in range(self.ranks)]

    @cached_property
    def slice_sizes(self) -> tuple[int, ...]:
        return tuple(each.numel for each in self.slices)

    def split(self, slice_numel: int, keeps_views: bool = True) -> list["Chunk"]:
        """Cut every rank's slice at the same places, so that each element keeps its owner."""
        queues, chunks = [deque(own.pieces) for own in self.slices], []
        for start in range(0, self.slice_numel, slice_numel):
            width = min(slice_numel, self.slice_numel - start)
            pieces = [piece for queue in queues for piece in _take(queue, width)]
            chunk = Chunk(self.dtype, self.summed_as, self.ranks, pieces, _numel(pieces), width)
            chunk.partition, chunk.start, chunk.keeps_views = self.partition, self.start + start, keeps_views
            chunks.append(chunk)
        return chunks

    def rows_in(self, staging: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the start of a buffer of bytes as this chunk's padded elements, with a row for each rank."""
        return staging.view(dtype)[: self.ranks * self.slice_numel].view(self.ranks, -1)

    def columns_of(self, flat: Tensor) -> Tensor:
        """Return this chunk's part of a padded copy of its partition, with a row for each rank."""
        return flat.view(self.ranks, -1)[:, self.start : self.start + self.slice_numel]

    @property
    def in_place(self) -> Tensor | None:
        """The elements as one flat host tensor, if that needs no packing."""
        if len(self.pieces) == 1 and _is_raw(self.pieces[0]):
            return self.pieces[0]
        return None

    def inbox(self, pull: float) -> Tensor | None:
        """Return where a goal can be received with no `unpack` to follow, if there is such a place."""
        return self.in_place if pull == 1.0 else None

    def pack(self, staging: Tensor) -> None:
        """Copy the pieces into `staging`, end to end."""
        staged_views = self._views_of(staging)
        if staged_views.raw is None:
            copy_each(staged_views.views, self.pieces)
        else:
            for staged, piece in staged_views.raw:
                staged[:] = piece

    def pack_once(self, target: Tensor) -> None:
        """Like `pack`, but it keeps no views of the target."""
        copy_each(self._split(target), self.pieces)

    def unpack(self, staging: Tensor, pull: float = 1.0) -> None:
        """Move the pieces the share `pull` of the way to the staged values."""
        if pull != 1.0 and self.pieces:
            lerp_each(self.pieces, self._views_beside(staging), pull)
        elif (staged_views := self._views_of(staging)).raw is None:
            copy_each(self.pieces, staged_views.views)
        else:
            for staged, piece in staged_views.raw:
                piece[:] = staged

    def unpack_rows(self, rows: Tensor, pull: float) -> None:
        """Like `unpack`, from a row for each slice. The rows need not be adjacent."""
        pieces = [piece for own in self.slices for piece in own.pieces]
        goals = [view for own, row in zip(self.slices, rows, strict=True) for view in own._split(row)]
        if pull == 1.0:
            copy_each(pieces, goals)
        else:
            lerp_each(pieces, goals, pull)

    def add(self, staging: Tensor, factor: float) -> None:
        add_each(self.pieces, self._views_beside(staging), factor)

    def views_in(self, staging: Tensor) -> list[Tensor]:
        """Return where `pack` puts each piece."""
        return self._views_of(staging).views

    def _slice_of(self, pieces: list[Tensor]) -> "Chunk":
        numel = _numel(pieces)
        return Chunk(self.dtype, self.summed_as, 1, pieces, numel, numel, self.partition, self.start)

    def _views_beside(self, staging: Tensor) -> list[Tensor]:
        device = self.pieces[0].device
        return self.views_in(staging) if staging.device == device else self._split(staging.to(device))

    def _views_of(self, staging: Tensor) -> "_StagedViews":
        if not self.keeps_views:
            return _StagedViews(self._split(staging))
        # Staging buffers last as long as the run, and making 600 views costs more than filling them.
        key = (staging.data_ptr(), staging.dtype)
        staged_views = self._staged_views.get(key)
        if staged_views is None:
            staged_views = self._staged_views[key] = _StagedViews(self._split(staging))
        # A third use shows that the chunk serves more than one sync, so that raw views pay for themselves.
        staged_views.uses += self.keeps_pieces
        if (
            staged_views.uses == 3
            and staging.dtype == self.dtype
            and all(map(_is_raw, [staging, *self.pieces]))
        ):
            staged_views.raw = [
                (bytes_of(view), bytes_of(piece))
                for view, piece in zip(staged_views.views, self.pieces, strict=True)
            ]
        return staged_views

    def _split(self, staging: Tensor) -> list[Tensor]:
        parts = staging[: self.numel].split_with_sizes([piece.numel() for piece in self.pieces])
        return [
            part if piece.dim() == 1 else part.view(piece.shape)
            for part, piece in zip(parts, self.pieces, strict=True)
        ]


@dataclass
class _StagedViews:
    """Where each piece of a chunk lies in one staging buffer."""

    views: list[Tensor]
    # The same pairs as plain bytes. For small host tensors, memcpy is a third quicker than torch's copy.
    raw: list[tuple[memoryview, memoryview]] | None = None
    uses: int = 0


def _is_raw(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.stride() == (1,)


def partition_by_dtype(views: Iterable[Tensor], ranks: int, exact: bool, granule_numel: int) -> list[Chunk]:
    """Make a partition of each dtype. Ranks whose tensors have the same shapes and strides get the same.

    Each rank's slice starts with whole granules of large tensors, so that most of its chunks are one piece.
    """
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for view in views:
        by_dtype.setdefault(view.dtype, []).append(view)
    partitions = []
    for dtype, alike in by_dtype.items():
        granules: deque[Tensor] = deque()
        rest: deque[Tensor] = deque()
        for view in alike:
            edge = view.numel() - view.numel() % granule_numel
            granules.extend(_elements(view, 0, edge))
            rest.extend(_elements(view, edge, view.numel()))
        numel, aligned_numel = _numel(alike), _numel(granules) // granule_numel // ranks * granule_numel
        slice_numel = -(-numel // ranks)
        heads = [_take(granules, aligned_numel) for _ in range(ranks)]
        rest.extendleft(reversed(granules))
        if _numel(rest) < (ranks - 1) * (slice_numel - aligned_numel):
            # Too little is left to fill all slices but the last.
            pieces = [piece for head in heads for piece in head] + list(rest)
        else:
            pieces = [piece for head in heads for piece in head + _take(rest, slice_numel - aligned_numel)]
        partitions.append(Chunk(dtype, summing_dtype(dtype, exact), ranks, pieces, numel, slice_numel))
    return partitions


def cut(views: Iterable[Tensor], chunk_bytes: int, ranks: int, exact: bool) -> list[Chunk]:
    """Make chunks of at most `chunk_bytes` as they are summed, for elements that need no lasting owner."""
    partitions = partition_by_dtype(views, ranks, exact, granule_numel=max(chunk_bytes // 4 // ranks, 1))
    return [
        chunk for each in partitions for chunk in each.split(chunk_bytes // each.summed_as.itemsize // ranks)
    ]


def divide(views: list[Tensor], count: int, bounds: list[int] | None = None) -> list[list[Tensor]]:
    """Return views of `count` consecutive spans of about equally many elements.

    With `bounds`, they are spans of a whole that ends at the last bound. Each view begins at its own.
    """
    *starts, total = bounds or [0, *itertools.accumulate(view.numel() for view in views)]
    parts: list[list[Tensor]] = [[] for _ in range(count)]
    for view, start in zip(views, starts, strict=True):
        for number, part in enumerate(parts):
            first, stop = (total * edge // count - start for edge in (number, number + 1))
            if (first := max(first, 0)) < (stop := min(stop, view.numel())):
                part.extend(_elements(view, first, stop))
    return parts


def span_of(view: Tensor, key: int, owner: int, ranks: int) -> range:
    """Return the elements of a view that one of an island's ranks carries to the other islands.

    A view that is small or has gaps is not worth cutting, so `key` chooses its one owner.
    """
    numel = view.numel()
    if numel < _LEAST_CUT_NUMEL or view.dim() > 1:
        return range(numel if key % ranks == owner else 0)
    return range(numel * owner // ranks, numel * (owner + 1) // ranks)


def slice_of(view: Tensor, span: range) -> Tensor:
    """Return the elements that `span_of` has chosen."""
    return view if len(span) == view.numel() else view[span.start : span.stop]


def windows(views: list[Tensor], count: int, width: int) -> list[Tensor]:
    """Return views of `count` evenly spaced spans of up to `width` elements, or all if there are no more."""
    total = sum(view.numel() for view in views)
    if total <= count * width:
        return views
    pieces: list[Tensor] = []
    start, spacing = 0, total // count
    for view in views:
        while start < view.numel():
            pieces.extend(_elements(view, start, min(start + width, view.numel())))
            start += spacing
        start -= view.numel()
    return pieces


def by_owner(views: list[list[Tensor]], slice_bytes: int) -> list[Chunk]:
    """Cut each rank's own views into chunks. The r-th slice of each is rank r's, and may have any length."""
    chunks = []
    for dtype in dict.fromkeys(view.dtype for own in views for view in own):
        queues = [deque(view for view in own if view.dtype == dtype) for own in views]
        while any(queues):
            taken = [_take(queue, slice_bytes // dtype.itemsize) for queue in queues]
            chunks.append(chunk := Chunk(dtype, dtype, len(views)))
            chunk.slices = [chunk._slice_of(pieces) for pieces in taken]
    return chunks


def _take(queue: deque[Tensor], numel: int) -> list[Tensor]:
    """Remove views of the first `numel` elements from the queue, or of all if it has fewer."""
    pieces: list[Tensor] = []
    while numel and queue:
        view = queue.popleft()
        count = min(view.numel(), numel)
        pieces.extend(_elements(view, 0, count))
        queue.extendleft(reversed(list(_elements(view, count, view.numel()))))
        numel -= count
    return pieces


def _numel(views: Iterable[Tensor]) -> int:
    return sum(view.numel() for view in views)


def _elements(view: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Yield views that cover elements start to stop of a tensor that may have gaps."""
    if start == stop:
        return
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


def largest_magnitudes(tensors: list[Tensor]) -> Tensor:
    """Return one value for each tensor, which is finite exactly when it is.

    On CUDA it takes a few launches.
    """
    if tensors[0].device.type == "cpu":
        # The norm is ten times slower there.
        ends = torch.stack([end for tensor in tensors for end in tensor.aminmax()])
        return ends.abs_().view(-1, 2).amax(1)
    return torch.stack(max_norm_each(tensors))
