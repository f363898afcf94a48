"""Cutting an epoch's examples into batches. Batch i goes to shard i modulo the number of shards."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn

from paceline.state import State


class BatchList(Sequence[list[Any]]):
    """The batches of consecutive items of `order`, each cut only when it is asked for."""

    def __init__(
        self, order: Sequence[Any], size: int, ranks: int, drop_last: bool, needs_pairs: bool = False
    ) -> None:
        self._order = order
        self._bounds = batch_bounds(len(order), size, ranks, drop_last, needs_pairs)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        start, stop = int(self._bounds[index]), int(self._bounds[index + 1])
        if start >= len(self._order):
            start, stop = start % len(self._order), start % len(self._order) + 1
        batch = self._order[start:stop]
        return batch.tolist() if isinstance(batch, np.ndarray) else list(batch)

    def without(self, finished: Collection[int]) -> Any:
        """Return the items that are in none of those batches."""
        is_left = np.ones(len(self._order), bool)
        for number in finished:
            is_left[self._bounds[number] : self._bounds[number + 1]] = False
        if isinstance(self._order, np.ndarray | range):
            return np.asarray(self._order)[is_left]
        return list(itertools.compress(self._order, is_left))


@dataclass
class DistributedBatchSampler:
    """Cuts an epoch's `order` of examples into batches of `size`, equally many for each shard.

    With no size, `order` already holds a sampler's batches.
    """

    order: Any
    size: int | None
    shards: int
    drop_last: bool = False
    can_split: bool = True
    may_repeat: bool = True
    needs_pairs: bool = False

    @cached_property
    def batches(self) -> Sequence[Any]:
        if self.size is None:
            return even_out(self.order, self.shards, self.can_split, self.may_repeat)
        return BatchList(self.order, self.size, self.shards, self.drop_last, self.needs_pairs)

    def without(self, finished: Collection[int], ranks: int) -> "DistributedBatchSampler":
        """Return a sampler for what the finished batches leave. A rank goes without, and repeats nothing."""
        if isinstance(self.batches, BatchList):
            left = self.batches.without(finished)
            shards = 1 if self.size == 1 else min(ranks, max(len(left) // 2, 1))
            return replace(self, order=left, shards=ranks if self.drop_last else shards)
        batches = even_out(self.order, self.shards, self.can_split, may_repeat=False)
        left = [batch for number, batch in enumerate(batches) if number not in finished]
        return replace(self, order=left, shards=ranks, may_repeat=False)

    def state_dict(self, with_order: bool = True) -> dict[str, Any]:
        """Return the sampler's state. An order that follows from the seed need not be in it."""
        return {
            "order": self._compact_order if with_order else None,
            "size": self.size,
            "shares": self.shards,
            "drop_last": self.drop_last,
            "can_split": self.can_split,
            "may_repeat": self.may_repeat,
            "needs_pairs": self.needs_pairs,
        }

    @classmethod
    def from_state_dict(cls, state: State) -> "DistributedBatchSampler":
        order, size, shards = state["order"], state["size"], state["shares"]
        # The earliest checkpoints lack the last key.
        return cls(
            order,
            size,
            shards,
            state["drop_last"],
            state["can_split"],
            state["may_repeat"],
            state.get("needs_pairs", False),
        )

    @cached_property
    def _compact_order(self) -> Any:
        kinds = () if isinstance(self.order, np.ndarray) else set(map(type, self.order))
        are_numbers = all(issubclass(kind, int | np.integer) for kind in kinds)
        return np.asarray(self.order, np.int64) if are_numbers and self.size else self.order


def has_batch_norm(model: nn.Module) -> bool:
    """Say whether the model has BatchNorm, which often cannot train on a batch of one example."""
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    return any(isinstance(module, kinds) for module in model.modules())


def leaves_one(examples: int, size: int) -> bool:
    """Say whether batches of `size` end with a single example, which smaller ones would avoid."""
    return examples > size > 2 and examples % size == 1


def count_rounds(examples: int, size: int, ranks: int, drop_last: bool) -> int:
    """Return how many batches each rank gets."""
    return examples // (size * ranks) if drop_last else -(-examples // (size * ranks))


def batch_bounds(examples: int, size: int, ranks: int, drop_last: bool, needs_pairs: bool) -> Any:
    """Return where each batch starts, and the last one ends, so that all ranks get equally many.

    The last round shares out what is left. If that is under two examples per rank, which BatchNorm needs,
    the last two rounds do; a lone rank's do so only if it `needs_pairs`. Where a rank would still get none,
    the bounds run past the end, and the first examples are used again.
    """
    rounds = count_rounds(examples, size, ranks, drop_last)
    if drop_last or not rounds:
        return np.arange(rounds * ranks + 1) * size
    full_rounds = rounds - 1
    is_short = examples - full_rounds * size * ranks < min(2, size - 1) * ranks
    if full_rounds and is_short and (ranks > 1 or needs_pairs):
        full_rounds -= 1
    start, tail = full_rounds * size * ranks, (rounds - full_rounds) * ranks
    small, larger = divmod(max(examples - start, tail), tail)
    tail_sizes = [small + 1] * larger + [small] * (tail - larger)
    return np.concatenate([np.arange(0, start + 1, size), start + np.cumsum(tail_sizes)])


def even_out(batches: list[Any], ranks: int, can_split: bool, may_repeat: bool = True) -> list[Any]:
    """Make a sampler's own batches a multiple of `ranks` by halving the largest, or else repeating."""
    batches = list(batches)
    while can_split and len(batches) % ranks and max(map(len, batches)) > 1:
        index = max(reversed(range(len(batches))), key=lambda index: len(batches[index]))
        batch, half = batches[index], len(batches[index]) // 2
        batches[index : index + 1] = [batch[:half], batch[half:]]
    return batches + [batches[extra % len(batches)] for extra in range(-len(batches) % ranks * may_repeat)]
