"""Loads batches: through the user's DataLoader, one of its own, or directly."""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    default_collate,
    get_worker_info,
)

from paceline import _torch
from paceline._torch import forget_workers
from paceline.data.batch import Guessed, count_examples, pin, tensors_of
from paceline.data.inspection import Collate, is_bar
from paceline.data.randomness import derive_seed, seed_host

TRAINING, EVALUATION = "training", "evaluation"

# DataLoader's default.
_BATCHES_AHEAD_PER_WORKER = 2

# A batch, and its number of examples.
Counted = tuple[Any, int]


class BatchLoader:
    """Loads batches by their indices, or a stream's in its own order, with or without workers."""

    def __init__(self, workers: int, seed: int, shard: int) -> None:
        self._workers, self._seed, self._shard = workers, seed, shard
        self._copies: WeakKeyDictionary[DataLoader[Any], dict[str, LoaderCopy]] = WeakKeyDictionary()
        self._warm: WeakSet[DataLoader[Any]] = WeakSet()

    def workers_of(self, source: Any) -> int:
        return source.num_workers if isinstance(source, DataLoader) else self._workers

    def batches_ahead(self, source: Any) -> int:
        """Return how many batches the workers are given before they are needed."""
        each = source.prefetch_factor if isinstance(source, DataLoader) else _BATCHES_AHEAD_PER_WORKER
        return self.workers_of(source) * (each or 0)

    def load(
        self, source: Any, batches: Iterable[Any], collate: Collate, epoch: int, purpose: str = TRAINING
    ) -> Iterator[Counted]:
        """Load `batches`, which hold indices into a data set, or into a loader's."""
        if isinstance(source, DataLoader):
            return self._copy_of(source, purpose).load(batches)
        return self._fetch(source, batches, collate, epoch)

    def stream(
        self, source: Any, collate: Collate, epoch: int, size: int, drop_last: bool
    ) -> Iterator[Counted]:
        """Load the source's batches in its own order."""
        if isinstance(source, IterableDataset):
            source = self._data_loader(source, collate, epoch, batch_size=size, drop_last=drop_last)
        return counted(source)

    def note_start(self, source: Any) -> bool:
        """Note that a loader starts, and say whether its workers persist from an earlier epoch."""
        if not (isinstance(source, DataLoader) and source.persistent_workers):
            return False
        was_warm = source in self._warm
        self._warm.add(source)
        return was_warm

    def warm_up(self, loader: DataLoader[Any], is_copied: bool) -> None:
        """Start persistent workers, which draw a seed only then, as the epochs before a resume did."""
        if loader.persistent_workers and not self.note_start(loader):
            if is_copied:
                self._copy_of(loader, TRAINING).load(())
            else:
                iter(loader)

    def _copy_of(self, loader: DataLoader[Any], purpose: str) -> "LoaderCopy":
        """Return a copy of the loader.

        Persistent workers have one iterator, so each purpose keeps its own.
        """
        if not loader.persistent_workers:
            return LoaderCopy(loader)
        copies = self._copies.setdefault(loader, {})
        if purpose not in copies:
            copies[purpose] = LoaderCopy(loader)
        return copies[purpose]

    def _fetch(
        self, dataset: Any, batches: Iterable[list[int]], collate: Collate, epoch: int
    ) -> Iterator[Counted]:
        if self._workers:
            yield from LoaderCopy(self._data_loader(dataset, collate, epoch, batch_sampler=[])).load(batches)
            return
        # Without workers, a DataLoader would only add its cost to each step.
        for indices in batches:
            yield (collate or default_collate)(_examples(dataset, indices)), len(indices)

    def _data_loader(self, dataset: Any, collate: Collate, epoch: int, **batching: Any) -> DataLoader[Any]:
        generator = torch.Generator().manual_seed(derive_seed(self._seed, self._shard, epoch))
        # A run on the CPU never starts CUDA.
        if pins := self._workers > 0 and torch.cuda.is_initialized():
            collate = partial(collate_for_pinning, collate or default_collate)
        return DataLoader(
            dataset,
            collate_fn=collate,
            num_workers=self._workers,
            pin_memory=pins,
            generator=generator,
            **batching,
        )


def counted(batches: Iterable[Any]) -> Iterator[Counted]:
    """Pair each batch with its examples. A plain DataLoader counts as it collates; others go by the shape."""
    if type(batches) is DataLoader and batches.batch_sampler is not None and not batches.persistent_workers:
        twin = copy.copy(batches)
        twin.collate_fn = partial(_collate_and_count, batches.collate_fn)
        return ((batch, examples) for batch, examples in twin)
    sizes = itertools.chain(_sizes_ahead(batches), itertools.repeat(None))
    return (_with_count(batch, next(sizes)) for batch in batches)


def _sizes_ahead(batches: Any) -> Iterator[int]:
    """Return the sizes that a loader's sampler will give, also from inside tqdm, enumerate or zip."""
    while is_bar(batches) or type(batches) in (enumerate, zip):
        batches = batches.iterable if is_bar(batches) else next(iter(batches.__reduce__()[1]), None)
    is_loader = isinstance(batches, DataLoader)
    sampler, done = (batches.batch_sampler, 0) if is_loader else _torch.place_of_loader_iterator(batches)
    if type(sampler) is not BatchSampler or not isinstance(sampler.sampler, Sized):
        return iter(())
    try:
        examples, size = len(sampler.sampler), sampler.batch_size
    except (TypeError, NotImplementedError):
        return iter(())
    return (min(size, examples - start) for start in range(done * size, examples, size))


def _with_count(batch: Any, size: int | None) -> Counted:
    """Take the sampler's `size` if the batch shows it, since a collator or a subclass may drop examples."""
    guess = count_examples(batch) or Guessed(1)
    if size is None:
        return batch, guess
    shapes = (tensor.shape[:2] for tensor in tensors_of(batch) if not tensor.is_nested)
    return batch, size if size == guess or any(size in shape for shape in shapes) else guess


def _collate_and_count(collate: Callable[[Any], Any], examples: Any) -> Counted:
    batch = collate(examples)
    unwrapped = batch.batch if isinstance(batch, Pinnable) else batch
    # A data set's __getitems__ may have collated already, or its one item may be a batch.
    if not isinstance(examples, list) or (len(examples) == 1 and unwrapped is examples[0]):
        return batch, count_examples(unwrapped) or Guessed(1)
    # A collator drops the examples that a data set could not load.
    return batch, sum(each is not None for each in examples) or 1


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
    """A batch's indices, and the seed with which a worker loads it."""

    indices: Any
    seed: int

    def __len__(self) -> int:
        return len(self.indices)


class _SeedingDataset:
    """Wraps a data set in a loader's workers, and seeds the worker before it loads each `Seeded` batch.

    So what a batch draws depends on neither the worker nor its earlier batches, which a resume skips.
    """

    _dataset: Any
    _init_worker: Callable[[int], None] | None

    def __init__(self, dataset: Any, init_worker: Callable[[int], None] | None) -> None:
        vars(self).update(_dataset=dataset, _init_worker=init_worker)

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[_seed_for(index)]

    def __getitems__(self, indices: Any) -> Any:
        return _examples(self._dataset, _seed_for(indices))

    def __len__(self) -> int:
        return len(self._dataset)

    # A DataLoader's subclass may read, set and inspect the data set that it was made with.
    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._dataset.__class__

    def __reduce__(self) -> tuple[Any, ...]:
        return _SeedingDataset, (self._dataset, self._init_worker)

    def init_worker(self, worker_id: int) -> None:
        """Show the script its own data set in `get_worker_info()`, and call its `worker_init_fn`."""
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._init_worker is not None:
            self._init_worker(worker_id)


def _seed_for(indices: Any) -> Any:
    if not isinstance(indices, Seeded):
        return indices
    seed_host(indices.seed)
    return indices.indices


def _examples(dataset: Any, indices: Any) -> Any:
    get_many = getattr(dataset, "__getitems__", None)
    return get_many(indices) if get_many else [dataset[index] for index in indices]


class LoaderCopy:
    """A copy of a loader, with all its settings, whose sampler is replaced for each epoch."""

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
    """Yields the indices that it was last given, and notes each batch's size."""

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
    """Copy a loader, which keeps a subclass's behaviour and every setting, as a new one would not."""
    twin = copy.copy(loader)
    slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(twin)[slot] = sampler
    forget_workers(twin)
    if loader.num_workers:
        dataset = _SeedingDataset(loader.dataset, loader.worker_init_fn)
        vars(twin).update(dataset=dataset, worker_init_fn=dataset.init_worker)
    return twin
