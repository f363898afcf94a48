"""Cuts an epoch's examples into batches. Batch i goes to shard i modulo the number of shards."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from paceline.data.order import SamplerOrder, compacted
from paceline.state import State


class Finished(NamedTuple):
    """The numbers of an epoch's finished batches: all below `first_left`, and some `others`."""

    first_left: int
    others: list[int]

    @classmethod
    def of(cls, numbers_by_rank: Sequence[Any]) -> "Finished":
        """Join the ranks' numbers. Ranges are taken in turn, and are not read item by item."""
        if all(isinstance(own, range) for own in numbers_by_rank):
            first_left = min(own.start + len(own) * own.step for own in numbers_by_rank)
            later = (own[bisect.bisect(own, first_left) :] for own in numbers_by_rank)
            return cls(first_left, sorted(itertools.chain(*later)))
        numbers = {int(number) for own in numbers_by_rank for number in own}
        first_left = next(number for number in itertools.count() if number not in numbers)
        return cls(first_left, sorted(number for number in numbers if number > first_left))


class BatchList(Sequence[list[Any]]):
    """The batches of consecutive items of `order`, each cut only when it is asked for."""

    def __init__(
        self, order: Sequence[Any], size: int, ranks: int, drop_last: bool, needs_pairs: bool = False
    ) -> None:
        self._order, self._size = order, size
        self._full, self._tail = batch_bounds(len(order), size, ranks, drop_last, needs_pairs)

    def __len__(self) -> int:
        return self._full + len(self._tail) - 1

    def __getitem__(self, index: Any) -> Any:
        start, stop = self._start_of(index), self._start_of(index + 1)
        if start >= len(self._order):
            start, stop = start % len(self._order), start % len(self._order) + 1
        batch = self._order[start:stop]
        return batch.tolist() if isinstance(batch, np.ndarray) else list(batch)

    def without(self, finished: Finished) -> Any:
        """Return the items that are in none of those batches."""
        first = self._start_of(min(finished.first_left, len(self)))
        rest: Any = self._order[first:]
        if not finished.others:
            return rest
        is_left = np.ones(len(rest), bool)
        for number in finished.others:
            is_left[self._start_of(number) - first : self._start_of(number + 1) - first] = False
        if isinstance(rest, range):
            rest = np.arange(rest.start, rest.stop)
        return rest[is_left] if isinstance(rest, np.ndarray) else list(itertools.compress(rest, is_left))

    def _start_of(self, number: int) -> int:
        return number * self._size if number < self._full else self._tail[number - self._full]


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
    # Where the order comes from, if it need not be stored: the run's seed, or a sampler's recipe.
    is_seeded: bool = False
    recipe: SamplerOrder | None = None
    # For each resharding in this epoch: `shards` and `needs_pairs` before it, and the finished batches.
    reshardings: tuple[tuple[int, bool, Finished], ...] = ()

    @cached_property
    def batches(self) -> Sequence[Any]:
        if self.size is None:
            return even_out(self.order, self.shards, self.can_split, self.may_repeat)
        return BatchList(self.order, self.size, self.shards, self.drop_last, self.needs_pairs)

    def without(self, finished: Finished, ranks: int) -> "DistributedBatchSampler":
        """Return a sampler for what the finished batches leave. A rank goes without, and repeats nothing."""
        reshardings = (*self.reshardings, (self.shards, self.needs_pairs, finished))
        rest = replace(self, reshardings=reshardings, shards=ranks)
        if isinstance(self.batches, BatchList):
            left = self.batches.without(finished)
            shards = 1 if self.size == 1 else min(ranks, max(len(left) // 2, 1))
            return replace(rest, order=left, shards=ranks if self.drop_last else shards)
        batches, others = even_out(self.order, self.shards, self.can_split, False), set(finished.others)
        numbers = range(finished.first_left, len(batches))
        return replace(rest, order=[batches[at] for at in numbers if at not in others], may_repeat=False)

    def state_dict(self, with_order: bool) -> dict[str, Any]:
        """Return the sampler's state. That has an order only if a resume cannot derive it."""
        recipe = self.recipe.state_dict() if self.recipe and with_order else None
        is_stored = with_order and not (self.is_seeded or recipe)
        order, lengths = self._compact_order if is_stored else (None, None)
        return {
            "order": order,
            "lengths": lengths,
            "recipe": recipe,
            "reshardings": () if is_stored else self.reshardings,
            "size": self.size,
            "shares": self.shards,
            "drop_last": self.drop_last,
            "can_split": self.can_split,
            "may_repeat": self.may_repeat,
            "needs_pairs": self.needs_pairs,
        }

    @classmethod
    def from_state_dict(
        cls, state: State, derived: Any, recipe: SamplerOrder | None
    ) -> "DistributedBatchSampler":
        """Restore a sampler. If no order was stored, `derived` is the whole epoch's, from seed or recipe."""
        order, is_derived = state["order"], state["order"] is None
        if (lengths := state.get("lengths")) is not None:
            order = [batch.tolist() for batch in np.split(order, np.cumsum(lengths)[:-1])]
        sampler = cls(
            derived if is_derived else order,
            state["size"],
            state["shares"],
            state["drop_last"],
            state["can_split"],
            is_seeded=is_derived and recipe is None,
            recipe=recipe,
        )
        for shards, needs_pairs, finished in state.get("reshardings", ()):
            sampler = replace(sampler, shards=shards, needs_pairs=needs_pairs).without(Finished(*finished), 1)
        needs_pairs = state.get("needs_pairs", False)  # The earliest checkpoints lack it.
        return replace(
            sampler, shards=state["shares"], may_repeat=state["may_repeat"], needs_pairs=needs_pairs
        )

    @cached_property
    def _compact_order(self) -> tuple[Any, Any]:
        """The order as an array if it can be one, and the batches' lengths if it had been a list of those."""
        are_lists = self.size is None and all(type(batch) is list for batch in self.order)
        if are_lists and isinstance(flat := compacted(itertools.chain.from_iterable(self.order)), np.ndarray):
            return flat, compacted(map(len, self.order))
        return compacted(self.order), None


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


def batch_bounds(
    examples: int, size: int, ranks: int, drop_last: bool, needs_pairs: bool
) -> tuple[int, list[int]]:
    """Return the number of full batches, and the bounds of the others, so that all ranks get equally many.

    The last round shares out what is left. If that is under two examples per rank, which BatchNorm needs,
    the last two rounds do; a lone rank's do so only if it `needs_pairs`. Where a rank would still get none,
    the bounds run past the end, and the first examples are used again.
    """
    rounds = count_rounds(examples, size, ranks, drop_last)
    if drop_last or not rounds:
        return rounds * ranks, [rounds * ranks * size]
    full_rounds = rounds - 1
    is_short = examples - full_rounds * size * ranks < min(2, size - 1) * ranks
    if full_rounds and is_short and (ranks > 1 or needs_pairs):
        full_rounds -= 1
    start, tail = full_rounds * size * ranks, (rounds - full_rounds) * ranks
    small, larger = divmod(max(examples - start, tail), tail)
    tail_sizes = [small + 1] * larger + [small] * (tail - larger)
    return full_rounds * ranks, list(itertools.accumulate(tail_sizes, initial=start))


def even_out(batches: Any, ranks: int, can_split: bool, may_repeat: bool = True) -> list[Any]:
    """Make a sampler's own batches a multiple of `ranks` by halving the largest, or else repeating."""
    batches = batches.tolist() if isinstance(batches, np.ndarray) else list(batches)
    while can_split and len(batches) % ranks and max(map(len, batches)) > 1:
        index = max(reversed(range(len(batches))), key=lambda index: len(batches[index]))
        batch, half = batches[index], len(batches[index]) // 2
        batches[index : index + 1] = [batch[:half], batch[half:]]
    return [*batches, *(batches[at % len(batches)] for at in range(-len(batches) % ranks * may_repeat))]
