"""Dealing examples out to ranks. Batch i of a pass goes to rank i modulo the world size."""

from collections.abc import Sequence
from typing import Any

import numpy as np


class Batches(Sequence[list[Any]]):
    """Runs of consecutive items of `order`, cut only when asked for."""

    def __init__(self, order: Sequence[Any], size: int, ranks: int, drop_last: bool) -> None:
        self._order = order
        self._bounds = batch_bounds(len(order), size, ranks, drop_last)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        start, stop = int(self._bounds[index]), int(self._bounds[index + 1])
        if start >= len(self._order):
            start, stop = start % len(self._order), start % len(self._order) + 1
        batch = self._order[start:stop]
        return batch.tolist() if isinstance(batch, np.ndarray) else list(batch)


def count_rounds(examples: int, size: int, ranks: int, drop_last: bool) -> int:
    """How many batches each rank gets."""
    return examples // (size * ranks) if drop_last else -(-examples // (size * ranks))


def batch_bounds(examples: int, size: int, ranks: int, drop_last: bool) -> Any:
    """Where each batch starts, and the last one ends, so that all ranks get equally many.

    The last round shares out what is left. If that is under two examples per rank, which BatchNorm needs,
    the last two rounds do. Where a rank would still get none, the bounds run past the end, and the first
    examples are used again.
    """
    rounds = count_rounds(examples, size, ranks, drop_last)
    if drop_last or not rounds:
        return np.arange(rounds * ranks + 1) * size
    full_rounds = rounds - 1
    if full_rounds and ranks > 1 and examples - full_rounds * size * ranks < min(2, size - 1) * ranks:
        full_rounds -= 1
    start, tail = full_rounds * size * ranks, (rounds - full_rounds) * ranks
    small, larger = divmod(max(examples - start, tail), tail)
    tail_sizes = [small + 1] * larger + [small] * (tail - larger)
    return np.concatenate([np.arange(0, start + 1, size), start + np.cumsum(tail_sizes)])


def even_out(batches: list[Any], ranks: int, can_split: bool) -> list[Any]:
    """Make a sampler's own batches a multiple of `ranks` by halving the largest, or else repeating."""
    batches = list(batches)
    while can_split and len(batches) % ranks and max(map(len, batches)) > 1:
        index = max(reversed(range(len(batches))), key=lambda index: len(batches[index]))
        batch, half = batches[index], len(batches[index]) // 2
        batches[index : index + 1] = [batch[:half], batch[half:]]
    return batches + [batches[extra % len(batches)] for extra in range(-len(batches) % ranks)]
