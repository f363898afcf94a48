"""Making a DataLoader load the batches that Paceline chose."""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from paceline.data.batch import count_examples, pin
from paceline.data.randomness import seed_host

Counted = tuple[Any, int]

_SIGNS_OF_SHARDING = ("num_replicas", "world_size", "num_processes", "rank")


def index_sampler(loader: DataLoader[Any]) -> Any:
    """What yields one item for each batch: a list of indices, or one index if batch_size is None."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def plain_batching(loader: DataLoader[Any]) -> BatchSampler | None:
    return loader.batch_sampler if type(loader.batch_sampler) is BatchSampler else None


def draw_as_iterating(loader: DataLoader[Any], sampler: Iterable[Any], is_warm: bool) -> list[Any]:
    """A loader draws its workers' seed before its order, unless they persist from an earlier pass."""
    if not is_warm:
        torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)
    return list(sampler)


def _samplers(loader: DataLoader[Any]) -> list[Any]:
    outer = index_sampler(loader)
    return [outer, getattr(outer, "sampler", None), getattr(outer, "batch_sampler", None)]


def generators_of(source: Any) -> list[torch.Generator]:
    holders = [source, *_samplers(source)] if isinstance(source, DataLoader) else []
    found = [getattr(holder, "generator", None) for holder in holders]
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def state_holder(source: Any, has_workers: bool) -> Any:
    """What knows a stream's position. Workers read copies of the data set, so ours stands still."""
    dataset = source.dataset if isinstance(source, DataLoader) else source
    if isinstance(dataset, IterableDataset):
        holders = [source] * (source is not dataset) + [dataset] * (not has_workers)
    else:
        holders = [source]
    return next((h for h in holders if hasattr(h, "state_dict") and hasattr(h, "load_state_dict")), None)


def listed_indices(loader: DataLoader[Any]) -> list[int] | None:
    """The examples that a sampler such as SubsetRandomSampler was given, sorted."""
    for sampler in _samplers(loader):
        indices = getattr(sampler, "indices", sampler)
        if isinstance(indices, list | tuple | range) or hasattr(indices, "tolist"):
            with contextlib.suppress(TypeError, ValueError):
                return sorted(map(int, indices.tolist() if hasattr(indices, "tolist") else indices))
    return None


def sharding_sampler(loader: DataLoader[Any]) -> Any:
    """The loader's sampler that already shards, if there is one."""
    for sampler in _samplers(loader):
        knows_ranks = any(hasattr(sampler, name) for name in _SIGNS_OF_SHARDING)
        if isinstance(sampler, DistributedSampler) or knows_ranks:
            return sampler
    return None


def counted(batches: Iterable[Any]) -> Iterator[Counted]:
    """A plain DataLoader counts as it collates. For anything else, the count comes from the batch's shape."""
    if type(batches) is DataLoader and batches.batch_sampler is not None and not batches.persistent_workers:
        twin = copy.copy(batches)
        twin.collate_fn = partial(_collate_and_count, batches.collate_fn)
        return ((batch, examples) for batch, examples in twin)
    return ((batch, count_examples(batch) or 1) for batch in batches)


def _collate_and_count(collate: Callable[[Any], Any], examples: Any) -> Counted:
    batch = collate(examples)
    unwrapped = batch.batch if isinstance(batch, Pinnable) else batch
    # A data set's __getitems__ may have collated already.
    return batch, len(examples) if isinstance(examples, list) else count_examples(unwrapped) or 1


@dataclass
class Pinnable:
    """A worker's batch, which the loader's thread replaces with a pinned one.

    torch's own pinning fails on expanded and sparse tensors, skips dataclasses, and may change containers.
    """

    batch: Any

    def pin_memory(self) -> Any:
        return pin(self.batch)


def collate_for_pinning(collate: Callable[[Any], Any], examples: Any) -> Pinnable:
    return Pinnable(collate(examples))


@dataclass
class Seeded:
    """A batch's indices, which seed the worker that unpickles them, just before it loads the batch.

    So what a batch draws depends on neither the worker nor its earlier batches, which a resume skips.
    """

    indices: Any
    seed: int

    def __len__(self) -> int:
        return len(self.indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (self.indices, self.seed)


def _seed_worker(indices: Any, seed: int) -> Any:
    seed_host(seed)
    return indices


class Relay:
    """A copy of a loader, with all its settings, whose sampler is replaced for each pass."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._has_batches = loader.batch_sampler is not None
        self._sampler = _Sampler(self._has_batches)
        self._loader = _with_sampler(loader, self._sampler)

    def load(self, indices: Iterable[Any]) -> Iterator[Counted]:
        self._sampler.indices = indices
        batches = iter(self._loader)
        if not (self._has_batches and self._loader.in_order):
            return counted(batches)
        return ((batch, self._sampler.sizes.popleft()) for batch in batches)


class _Sampler:
    def __init__(self, notes_sizes: bool) -> None:
        self.indices: Iterable[Any] = ()
        self.sizes: deque[int] = deque()
        self._notes_sizes = notes_sizes

    def __iter__(self) -> Iterator[Any]:
        self.sizes.clear()
        for item in self.indices:
            if self._notes_sizes:
                self.sizes.append(len(item))
            yield item


def _with_sampler(loader: DataLoader[Any], sampler: _Sampler) -> DataLoader[Any]:
    """A copy keeps a subclass's behaviour and every setting, which a new loader would not."""
    twin = copy.copy(loader)
    slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(twin).update({slot: sampler, "_iterator": None})
    return twin
