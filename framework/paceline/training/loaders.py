"""Making a DataLoader load the batches that Paceline chose."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from paceline.training.batch import count_examples

Counted = tuple[Any, int]


def index_sampler(loader: DataLoader[Any]) -> Any:
    """What yields one item for each batch: a list of indices, or one index if batch_size is None."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def sharding_sampler(loader: DataLoader[Any]) -> Any:
    """The loader's sampler that already shards, if there is one."""
    outer = index_sampler(loader)
    for sampler in (outer, getattr(outer, "sampler", None), getattr(outer, "batch_sampler", None)):
        knows_ranks = any(hasattr(sampler, name) for name in ("num_replicas", "world_size", "num_processes"))
        if isinstance(sampler, DistributedSampler) or knows_ranks:
            return sampler
    return None


def counted(batches: Iterable[Any]) -> Iterator[Counted]:
    for batch in batches:
        yield batch, count_examples(batch) or 1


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
