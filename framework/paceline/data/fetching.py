"""Loading a source's batches: through its own DataLoader, through one of Paceline's, or directly."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from paceline.data.kinds import Collate
from paceline.data.loaders import Counted, Relay, collate_for_pinning, counted
from paceline.data.randomness import derive_seed

TRAINING, EVALUATION = "training", "evaluation"

# DataLoader's default.
_BATCHES_AHEAD_PER_WORKER = 2


class Fetcher:
    def __init__(self, workers: int, seed: int, rank: int) -> None:
        self._workers, self._seed, self._rank = workers, seed, rank
        self._relays: WeakKeyDictionary[DataLoader[Any], dict[str, Relay]] = WeakKeyDictionary()
        self._warm: WeakSet[DataLoader[Any]] = WeakSet()

    def workers_of(self, source: Any) -> int:
        return source.num_workers if isinstance(source, DataLoader) else self._workers

    def batches_ahead(self, source: Any) -> int:
        """How many batches the workers are given before they are needed."""
        each = source.prefetch_factor if isinstance(source, DataLoader) else _BATCHES_AHEAD_PER_WORKER
        return self.workers_of(source) * (each or 0)

    def load(
        self, source: Any, batches: Iterable[Any], collate: Collate, epoch: int, purpose: str = TRAINING
    ) -> Iterator[Counted]:
        """`batches` hold indices into a data set, or into a loader's."""
        if isinstance(source, DataLoader):
            return self._relay(source, purpose).load(batches)
        return self._fetch(source, batches, collate, epoch)

    def stream(
        self, source: Any, collate: Collate, epoch: int, size: int, drop_last: bool
    ) -> Iterator[Counted]:
        """The source's batches in its own order."""
        if isinstance(source, IterableDataset):
            source = self._loader(source, collate, epoch, batch_size=size, drop_last=drop_last)
        return counted(source)

    def note_start(self, source: Any) -> bool:
        """Whether its workers were running already, because they persist from an earlier pass."""
        if not (isinstance(source, DataLoader) and source.persistent_workers):
            return False
        was_warm = source in self._warm
        self._warm.add(source)
        return was_warm

    def warm_up(self, loader: DataLoader[Any], is_relayed: bool) -> None:
        """Persistent workers draw a seed only when they start, which a resumed run must not repeat."""
        if loader.persistent_workers and not self.note_start(loader):
            if is_relayed:
                self._relay(loader, TRAINING).load(())
            else:
                iter(loader)

    def _relay(self, loader: DataLoader[Any], purpose: str) -> Relay:
        """Persistent workers have one iterator, which an evaluation inside a pass must not take over."""
        if not loader.persistent_workers:
            return Relay(loader)
        relays = self._relays.setdefault(loader, {})
        if purpose not in relays:
            relays[purpose] = Relay(loader)
        return relays[purpose]

    def _fetch(
        self, dataset: Any, batches: Iterable[list[int]], collate: Collate, epoch: int
    ) -> Iterator[Counted]:
        if self._workers:
            yield from Relay(self._loader(dataset, collate, epoch, batch_sampler=[])).load(batches)
            return
        # Without workers, a DataLoader would only add its cost to each step.
        collate, get_many = collate or default_collate, getattr(dataset, "__getitems__", None)
        for indices in batches:
            yield (
                collate(get_many(indices) if get_many else [dataset[index] for index in indices]),
                len(indices),
            )

    def _loader(self, dataset: Any, collate: Collate, epoch: int, **batching: Any) -> DataLoader[Any]:
        generator = torch.Generator().manual_seed(derive_seed(self._seed, self._rank, epoch))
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
