"""Summaries of tensors that tell whether they have changed, or differ between ranks, at one wait for all."""

from collections.abc import Iterable

import torch
from torch import Tensor

from paceline.sync.finite import Download
from paceline.tensors import in_memory_order

# By their size in bytes.
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksums(tensors: Iterable[Tensor], is_portable: bool = False) -> list[tuple[int, ...]]:
    """Return a wrapping sum of each tensor's bits, which sees the smallest change, and its norm.

    The norm sees what that sum cancels, but unlike GPUs round it differently. So where equal tensors must
    give equal checksums on all of them, `is_portable` takes the least and the greatest bits in its place.
    """
    rows: list[tuple[Tensor, ...]] = []
    for view in map(in_memory_order, tensors):
        bits = view.view(INTEGERS[view.element_size()])
        total = bits.sum(dtype=bits.dtype)
        if is_portable or not view.is_floating_point() or view.element_size() == 1:
            rows.append((total, *bits.aminmax()))
        else:
            rows.append((total, torch.linalg.vector_norm(view).view(bits.dtype)))
    if not rows:
        return []
    values = iter(Download(torch.stack([each for row in rows for each in row])).wait().tolist())
    return [tuple(next(values) for _ in row) for row in rows]
