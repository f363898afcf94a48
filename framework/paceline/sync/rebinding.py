"""A plan that is made once and serves new tensors of the same shapes, as gradients are at every step."""

import bisect
import contextlib
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from paceline.sync.layout import Chunk
from paceline.sync.transports.base import Plan, Transport
from paceline.tensors import in_memory_order

# A tensor's index, and which of its elements. None stands for the tensor as it is, which needs no view.
_Run = tuple[int, slice | None]


class ReusablePlan:
    """Cuts stand-ins that hold no memory, and notes which part of which tensor each piece stands for."""

    def __init__(self, transport: Transport, tensors: list[Tensor]) -> None:
        """The tensors are real, dense and not empty, and have one dtype."""
        sizes = [tensor.numel() for tensor in tensors]
        starts = [0, *itertools.accumulate(sizes)]
        stand_ins = torch.empty(starts[-1], dtype=tensors[0].dtype, device="meta").split_with_sizes(sizes)
        self._plan = transport.plan(stand_ins, divide_first=True)
        self._plan.is_staged_twice = False  # On a GPU only a compressor needs a plan, and it stages once.

        def run_of(piece: Tensor, is_alone: bool) -> _Run:
            index = bisect.bisect(starts, offset := int(piece.storage_offset())) - 1
            if piece.numel() == sizes[index] and tensors[index].is_contiguous() and not is_alone:
                return index, None
            return index, slice(offset - starts[index], offset - starts[index] + piece.numel())

        # A GPU packs whole chunks, and the host a slice at a time.
        chunks, on_gpu = self._plan.chunks, transport.device.type == "cuda"
        self._parts: list[tuple[Chunk, list[_Run]]] = [
            (part, [run_of(piece, len(part.pieces) == 1) for piece in part.pieces])
            for part in (chunks if on_gpu else [own for chunk in chunks for own in chunk.slices])
        ]
        self._cut = {index for _, runs in self._parts for index, span in runs if span is not None}
        for part, _ in self._parts:
            part.keeps_pieces = False

    @contextlib.contextmanager
    def bound_to(self, tensors: list[Tensor]) -> Iterator[Plan]:
        flats = {index: in_memory_order(tensors[index]) for index in self._cut}
        for part, runs in self._parts:
            part.pieces = [tensors[index] if span is None else flats[index][span] for index, span in runs]
        try:
            yield self._plan
        finally:
            for part, _ in self._parts:
                part.pieces = []
