"""Turning each kind of source into this rank's batches, from the start of a pass or from a checkpoint."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from paceline.data.config import DataConfig
from paceline.data.dealing import Deal
from paceline.data.feeds import DealtFeed, Feed, State, StreamFeed, set_generators
from paceline.data.fetching import EVALUATION, Fetcher
from paceline.data.kinds import (
    Collate,
    batch_size_of,
    check_source,
    holds_examples,
    is_indexed_loader,
    is_stream,
)
from paceline.data.leftovers import Leftovers
from paceline.data.loaders import Counted, Seeded, generators_of, index_sampler, state_holder
from paceline.data.randomness import derive_seed
from paceline.data.sharding import Meet, Sharder
from paceline.distributed.world import World
from paceline.errors import ConfigError
from paceline.settings import AUTO

# From the number of batches in a pass, and of those loaded ahead, to the indices of this rank's.
OpenQueue = Callable[[int, int], Iterable[int]]


class Sources:
    def __init__(
        self,
        config: DataConfig,
        batch_size: int,
        micro_batch_size: int | None,
        seed: int,
        world: World,
        open_queue: OpenQueue,
        asynchronous: bool,
    ) -> None:
        self._config, self._seed, self._world, self._open_queue = config, seed, world, open_queue
        self._sharder = Sharder(config, seed, world, asynchronous)
        self._fetcher = Fetcher(config.num_workers, seed, world.rank)
        # The size of the batches that Paceline makes, and of the latest pass's, which may be a DataLoader's.
        self.dealt_size = self.batch_size = batch_size
        self.deals_batches = False
        self._scored_size = min(batch_size, micro_batch_size or batch_size)

    def attach(self, model: nn.Module, is_trial: bool) -> None:
        self._sharder.attach(model, is_trial)

    def steps(self, source: Any) -> int | None:
        return self._sharder.steps(source, self.dealt_size)

    def for_training(
        self, source: Any, collate: Collate, epoch: int, meet: Meet, saved: Leftovers | None
    ) -> Feed:
        self.batch_size = batch_size_of(source) or self.dealt_size
        self.deals_batches = isinstance(source, IterableDataset) or holds_examples(source)
        if self._config.batch_size == AUTO and self.batch_size != self.dealt_size:
            raise ConfigError(
                f"data.batch_size=auto cannot change this DataLoader's batch_size={self.batch_size}. "
                "Make it with batch_size=run.batch_size."
            )
        deal = self._sharder.deal(source, self.dealt_size, epoch, meet)
        if saved is None:
            return self._dealt(source, deal, collate, epoch) if deal else self._own(source, collate, epoch)
        saved.require_same(_shape_of(source))
        left, taken = saved.deal(source, deal, self._sharder.shares)
        if left:
            is_derived = deal is not None and left.order is deal.order
            feed = self._dealt(source, left, collate, epoch, taken, is_derived)
        else:
            feed = self._own(
                source, collate, epoch, taken, saved.own if saved.ranks == self._world.size else None
            )
        set_generators(source, saved.own["generators"])
        return feed

    def for_evaluation(self, source: Any, collate: Collate, meet: Meet) -> Iterator[Counted]:
        """Each example goes to exactly one rank: none is dropped, and none repeated to even things out."""
        check_source(source, collate)
        if (batches := self._sharder.each_once(source, self._scored_size, meet)) is None:
            return self._fetcher.stream(source, collate, 0, self.dealt_size, drop_last=False)
        own = (batches[index] for index in range(self._world.rank, len(batches), self._world.size))
        return self._fetcher.load(source, own, collate, 0, EVALUATION)

    def carried_by(self, source: Any) -> list[Any]:
        """The parts of a source whose state outlasts a pass."""
        holder = self._holder_of(source)
        parts = [holder] * (holder is not None) + generators_of(source)
        return parts + [source] * (getattr(source, "persistent_workers", False) and source is not holder)

    def warm_up(self, source: Any) -> None:
        if isinstance(source, DataLoader):
            self._fetcher.warm_up(source, is_relayed=self._sharder.shards(source))

    def _dealt(
        self, source: Any, deal: Deal, collate: Collate, epoch: int, taken: int = 0, is_derived: bool = True
    ) -> Feed:
        """An order that `is_derived` from the seed need not be stored."""
        has_workers = self._fetcher.workers_of(source) > 0

        def load(numbered: Iterator[tuple[int, Any]]) -> Iterator[Counted]:
            batches = (
                Seeded(batch, derive_seed(self._seed, epoch, number)) if has_workers else batch
                for number, batch in numbered
            )
            return self._fetcher.load(source, batches, collate, epoch)

        stores_order = self._world.rank == 0 and (isinstance(source, DataLoader) or not is_derived)
        feed = DealtFeed(source, _shape_of(source), deal, stores_order)
        feed.start(self._open_queue(len(deal.batches), self._fetcher.batches_ahead(source)), taken, load)
        return feed

    def _own(
        self, source: Any, collate: Collate, epoch: int, taken: int = 0, saved: State | None = None
    ) -> Feed:
        world, fetcher = self._world, self._fetcher
        if saved and saved["first_draw"]["is_warm"]:
            self.warm_up(source)
        holder, is_warm = self._holder_of(source), fetcher.note_start(source)
        feed = StreamFeed(source, _shape_of(source), world.device, holder, self.steps(source), is_warm)
        if saved:
            feed.go_back_to(saved)
        is_indexed = is_indexed_loader(source)
        is_shared = is_indexed and self._sharder.shards(source)
        # Workers must load what they skip, since their generators run on from batch to batch.
        skips_by_index = (
            is_indexed and type(source) is DataLoader and not source.num_workers and taken > feed.taken
        )
        if skips_by_index or is_shared:
            first, stride = (world.rank, world.size) if is_shared else (0, 1)
            indices = itertools.islice(_lazily(index_sampler(source)), first, None, stride)
            feed.batches = fetcher.load(source, indices, collate, epoch)
            if skips_by_index:
                feed.taken = sum(1 for _ in itertools.islice(indices, taken))
        else:
            feed.batches = fetcher.stream(source, collate, epoch, self.dealt_size, self._config.drop_last)
        feed.skip_to(taken, world.stay_alive)
        return feed

    def _holder_of(self, source: Any) -> Any:
        """A source whose batches Paceline chooses is not iterated itself, so it has no position."""
        if holds_examples(source) and not isinstance(source, IterableDataset):
            return None
        if isinstance(source, DataLoader) and self._sharder.shards(source):
            return None
        return state_holder(source, has_workers=self._fetcher.workers_of(source) > 0)


def _shape_of(source: Any) -> State:
    examples = source.dataset if is_indexed_loader(source) else source
    has_length = isinstance(examples, Sized) and not is_stream(examples)
    return {"length": len(examples) if has_length else None, "batch size": batch_size_of(source)}


def _lazily(sampler: Iterable[Any]) -> Iterator[Any]:
    """A sampler may draw its order as soon as it is iterated, which comes after the loader's own draw."""
    yield from sampler
