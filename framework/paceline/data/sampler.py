"""Orders an epoch's examples, cuts them into batches, and gives each shard its batches or its share."""

import bisect
import copy
import itertools
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import RandomSampler, SequentialSampler

from paceline.data.comparison import AllGather
from paceline.state import State

# From this step of an epoch on, the shares. With None, each rank keeps the batch that the sampler gives it.
Change = tuple[int, Sequence[float] | None]


@dataclass
class SamplerOrder:
    """All that is needed to draw the order of a SequentialSampler or a RandomSampler again.

    Any other sampler depends on weights, indices or code that a resumed script may not have as they were.
    """

    sampler: Any
    # The state of rank 0's generator before the draw.
    generator: bytes

    def draw(self) -> tuple[Any, torch.Tensor]:
        """Return the order, and the state in which the sampler would have left its generator."""
        sampler, outer = copy.copy(self.sampler), torch.Generator()
        outer.set_state(torch.frombuffer(bytearray(self.generator), dtype=torch.uint8))
        if type(sampler) is SequentialSampler:
            return range(len(sampler)), outer.get_state()
        generator, examples = outer, len(sampler.data_source)
        dtype = torch.int32 if examples < 2**31 else torch.int64
        if sampler.generator is None:
            seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=outer)
            generator = torch.Generator().manual_seed(int(seed))
        if sampler.replacement or len(sampler) != examples:
            sampler.generator = generator
            return np.fromiter(sampler, np.int32 if dtype is torch.int32 else np.int64), outer.get_state()
        # The sampler's own list would take ten times the memory. It ends by drawing once more.
        order = torch.randperm(examples, generator=generator, dtype=dtype, device="cpu").numpy()
        if generator is outer:
            torch.randperm(examples, generator=generator, dtype=dtype, device="cpu")
        return order, outer.get_state()

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self.generator, "settings": _settings_of(self.sampler)}

    @classmethod
    def from_state_dict(cls, sampler: Any, state: State) -> "SamplerOrder | None":
        """Return None if this is not the sampler that was saved."""
        return cls(sampler, state["generator"]) if _settings_of(sampler) == state["settings"] else None


def draw_order(sampler: Any, is_first_shard: bool, all_gather: AllGather) -> tuple[Any, SamplerOrder | None]:
    """Return the order that rank 0's sampler draws, and any recipe. All ranks call it together."""
    settings = _settings_of(sampler)
    generator = getattr(sampler, "generator", None) or torch.default_generator
    own = settings, settings and generator.get_state().numpy().tobytes()
    all_settings, (state, *_) = zip(*all_gather(own), strict=True)
    if settings is None or len(set(all_settings)) > 1:
        return all_gather(compacted(sampler) if is_first_shard else None)[0], None
    order, after = (recipe := SamplerOrder(sampler, state)).draw()
    if is_first_shard:
        generator.set_state(after)
    return order, recipe


def compacted(items: Iterable[Any]) -> Any:
    """Return indices as an array of the narrowest type that holds them, and anything else as a list."""
    items = items if isinstance(items, np.ndarray) else list(items)
    if not len(items) or not (isinstance(items, np.ndarray) or all(map(_is_index, set(map(type, items))))):
        return items
    if (array := np.asarray(items)).dtype.kind not in "iu":
        return list(items)
    return array.astype(np.int32, copy=False) if max(array.max(), -int(array.min())) < 2**31 else array


def _is_index(kind: type) -> bool:
    return kind is int or issubclass(kind, np.integer)


def _settings_of(sampler: Any) -> tuple[object, ...] | None:
    """Return all but the generator's state that decides the order, or None if there can be no recipe."""
    if type(sampler) not in (SequentialSampler, RandomSampler) or not isinstance(sampler.data_source, Sized):
        return None
    if (generator := getattr(sampler, "generator", None)) and generator.device.type != "cpu":
        return None
    return len(sampler), len(sampler.data_source), getattr(sampler, "replacement", None), generator is None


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


def cut(examples: int, shares: Sequence[float], least: int) -> list[int]:
    """Return whole numbers near the shares that add up to `examples`, and are each at least `least`."""
    exact = [examples * share / sum(shares) for share in shares]
    sizes = [max(int(each), least) for each in exact]
    while (missing := examples - sum(sizes)) != 0:
        step = 1 if missing > 0 else -1
        free = [rank for rank, size in enumerate(sizes) if size + step >= least]
        sizes[max(free, key=lambda rank: step * (exact[rank] - sizes[rank]))] += step
    return sizes


class Shares:
    """Gives each rank its share of the examples that all ranks would have had in a step with equal batches.

    A loader's workers take batches ahead of the loop. So a change holds from a step that no rank has drawn.
    """

    def __init__(self, first: Sequence[float]) -> None:
        self.latest = list(first)
        self.changes: list[Change] = []
        # The steps of this epoch whose batches have been drawn, and those that have ended.
        self._drawn = self._ended = 0
        # The steps since an optimizer last stepped, and how many its gradients then came from.
        self._accumulated = self._accumulation = 0
        # A whole step's examples, and the fewest that a rank may get.
        self.examples, self.least = 0, 1

    def begin_epoch(self, sampler: DistributedBatchSampler, taken: int, changes: Sequence[Change]) -> None:
        """Begin after `taken` steps. A resumed epoch has `changes` of its own."""
        assert sampler.size is not None
        self._drawn, self._ended, self.examples = taken, taken, sampler.size * len(self.latest)
        self.least = min(1 + sampler.needs_pairs, sampler.size)
        self.changes = [*changes] or [(0, self.latest)]

    def sizes(self) -> list[int]:
        """Return each rank's examples in a whole step, under the latest shares."""
        return cut(self.examples, self.latest, self.least)

    def end_step(self, has_trained: bool) -> None:
        self._ended, self._accumulated = self._ended + 1, self._accumulated + 1
        if has_trained:
            self._accumulation, self._accumulated = self._accumulated, 0

    def first_free_step(self) -> int | None:
        """Return the first step not yet drawn that begins an accumulation of gradients, if that is known."""
        if not self._accumulation:
            return None
        return self._drawn + (self._ended - self._accumulated - self._drawn) % self._accumulation

    def change(self, step: int, shares: Sequence[float]) -> None:
        self.latest = list(shares)
        self.changes = [*self.changes, (step, self.latest)]

    def batch(self, batches: Sequence[Any], number: int) -> Any:
        """Return the examples that take the place of the sampler's batch of that number."""
        step, rank = divmod(number, ranks := len(self.latest))
        self._drawn = step + 1
        shares = next(shares for first, shares in reversed(self.changes) if first <= step)
        numbers = range(step * ranks, min((step + 1) * ranks, len(batches)))
        examples = [index for each in numbers for index in batches[each]]
        if shares is None or len(numbers) < ranks or len(examples) < self.least * ranks:
            return batches[number]
        sizes = cut(len(examples), shares, self.least)
        return examples[sum(sizes[:rank]) : sum(sizes[: rank + 1])]
