"""Turning each kind of source into this rank's batches."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from paceline.errors import ConfigError, PacelineError
from paceline.settings import AUTO
from paceline.sync.replica import digest
from paceline.training.config import DataConfig
from paceline.training.dealing import Batches, Deal, count_rounds
from paceline.training.feeds import DealtFeed, Feed, State, StreamFeed, set_generators
from paceline.training.kinds import (
    Collate,
    batch_size_of,
    check_source,
    count_source,
    holds_examples,
    is_stream,
)
from paceline.training.leftovers import Leftovers
from paceline.training.loaders import (
    Counted,
    Relay,
    Seeded,
    batches_ahead,
    counted,
    generators_of,
    index_sampler,
    listed_indices,
    plain_batching,
    sharding_sampler,
    state_holder,
)
from paceline.training.randomness import derive_seed
from paceline.world.agreement import require_same
from paceline.world.world import World

log = logging.getLogger(__name__)

Meet = Callable[[Any], list[Any]]
# From the number of batches in a pass, and of those loaded ahead, to the indices of this rank's.
OpenQueue = Callable[[int, int], Iterable[int]]


class Sources:
    """`meet` shows every rank's value to all; all ranks call it equally often, whatever their sources are."""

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
        self._config, self._seed, self._rank, self._ranks = config, seed, world.rank, world.size
        self._world, self._open_queue = world, open_queue
        # The ranks among which batches are evened out. Those that draw from a queue need no equal shares.
        self._shares = 1 if asynchronous else world.size
        self._relays: WeakKeyDictionary[DataLoader[Any], dict[str, Relay]] = WeakKeyDictionary()
        self._counted: WeakSet[DataLoader[Any]] = WeakSet()
        self._sharded: WeakSet[DataLoader[Any]] = WeakSet()
        self._warm: WeakSet[DataLoader[Any]] = WeakSet()
        # The size of the batches that Paceline makes, and of the latest pass's, which may be a DataLoader's.
        self.dealt_size = self.batch_size = batch_size
        self.deals_batches = False
        self._scored_size = min(batch_size, micro_batch_size or batch_size)

    def steps(self, source: Any) -> int | None:
        """How many batches a pass gives this rank, if that can be known."""
        config = self._config
        try:
            if isinstance(source, DataLoader):
                if is_stream(source) or self._ranks == 1 or source in self._sharded:
                    return len(source)
                self._counted.add(source)
                if (plain := plain_batching(source)) is None:
                    return -(-len(source) // self._ranks)
                return self._rounds(len(_sized(plain.sampler)), plain.batch_size, plain.drop_last)
            if isinstance(source, IterableDataset):
                return count_rounds(len(_sized(source)), self.dealt_size, 1, config.drop_last)
            if holds_examples(source):
                return self._rounds(len(source), self.dealt_size, config.drop_last)
            return len(source)
        except TypeError:
            return None

    def for_training(
        self, source: Any, collate: Collate, epoch: int, meet: Meet, saved: Leftovers | None
    ) -> Feed:
        check_source(source, collate)
        config = self._config
        self.batch_size = batch_size_of(source) or self.dealt_size
        self.deals_batches = isinstance(source, IterableDataset) or holds_examples(source)
        if config.batch_size == AUTO and self.batch_size != self.dealt_size:
            raise ConfigError(
                f"data.batch_size=auto cannot change this DataLoader's batch_size={self.batch_size}. "
                "Make it with batch_size=run.batch_size."
            )
        deal = self._deal(source, epoch, meet)
        is_indexed = isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset)
        examples = source.dataset if is_indexed else source if holds_examples(source) else None
        shape = {
            "length": len(examples) if isinstance(examples, Sized) and not is_stream(examples) else None,
            "batch size": batch_size_of(source),
        }
        if saved is None:
            return (
                self._dealt(source, shape, deal, collate, epoch)
                if deal
                else self._own_feed(source, shape, collate, epoch)
            )
        saved.require_same(shape)
        left, taken = saved.deal(source, deal, self._shares)
        feed: Feed
        if left:
            is_derived = deal is not None and left.order is deal.order
            feed = self._dealt(source, shape, left, collate, epoch, taken, is_derived)
        else:
            feed = self._own_feed(
                source, shape, collate, epoch, taken, saved.own if saved.ranks == self._ranks else None
            )
        set_generators(source, saved.own["generators"])
        return feed

    def carried_by(self, source: Any) -> list[Any]:
        """The parts of a source whose state outlasts a pass."""
        holder = self._holder_of(source)
        parts = [holder] * (holder is not None) + generators_of(source)
        return parts + [source] * (getattr(source, "persistent_workers", False) and source is not holder)

    def warm_up(self, source: Any) -> None:
        """Persistent workers draw a seed only when they start, which a resumed run must not repeat."""
        if isinstance(source, DataLoader) and source.persistent_workers and source not in self._warm:
            self._warm.add(source)
            if self._ranks == 1 or is_stream(source):
                iter(source)
            else:
                self._relay(source, "training").load(())

    def for_evaluation(self, source: Any, collate: Collate, meet: Meet) -> Iterator[Counted]:
        """Each example goes to exactly one rank: none is dropped, and none repeated to even things out."""
        check_source(source, collate)
        is_own = self._is_own(source, meet)
        if isinstance(source, DataLoader) and type(sharding_sampler(source)) is DistributedSampler:
            # It pads its shards with repeats, so its data set is dealt afresh.
            _agree(meet, examples := len(_sized(source.dataset)))
            size = batch_size_of(source)
            batches: Sequence[Any] = Batches(range(examples), size, 1, False) if size else range(examples)
        elif is_own:
            _agree(meet, None)
            return self._stream(source, collate, drop_last=False, epoch=0)
        elif isinstance(source, DataLoader):
            order, plain = self._draw(source, meet), plain_batching(source)
            batches = Batches(order, plain.batch_size, 1, False) if plain is not None else order
        else:
            _agree(meet, len(source))
            batches = Batches(range(len(source)), self._scored_size, 1, False)
            return self._fetch(source, self._own(batches), collate, epoch=0)
        return self._relay(source, "evaluation").load(self._own(batches))

    def _is_own(self, source: Any, meet: Meet) -> bool:
        """Whether the source gives this rank's own data. Samplers that list different examples do."""
        may_list = self._ranks > 1 and isinstance(source, DataLoader) and not is_stream(source)
        if len(set(meet(digest(listed_indices(source) if may_list else None)))) == 1 or not may_list:
            return is_stream(source)
        if source in self._counted and source not in self._sharded:
            log.warning(
                "This loader's sampler already shards, so a pass has len(loader)=%d steps, and not what "
                "run.steps_per_epoch said before the ranks had compared their samplers.",
                len(source),
            )
        self._sharded.add(source)
        return True

    def _rounds(self, examples: int, size: int, drop_last: bool) -> int:
        return -(-count_rounds(examples, size, self._shares, drop_last) * self._shares // self._ranks)

    def _own(self, batches: Sequence[Any]) -> Iterator[Any]:
        return (batches[index] for index in range(self._rank, len(batches), self._ranks))

    def _stream(self, source: Any, collate: Collate, drop_last: bool, epoch: int) -> Iterator[Counted]:
        if isinstance(source, IterableDataset):
            source = self._loader(source, collate, epoch, batch_size=self.dealt_size, drop_last=drop_last)
        return counted(source)

    def _deal(self, source: Any, epoch: int, meet: Meet) -> Deal | None:
        """None for a source that makes this rank's batches itself."""
        if self._is_own(source, meet):
            _agree(meet, None)
            if isinstance(source, DataLoader) and hasattr(sampler := sharding_sampler(source), "set_epoch"):
                sampler.set_epoch(epoch)
            return None
        if not isinstance(source, DataLoader):
            _agree(meet, count := len(source))
            shuffles = self._config.shuffle
            order: Any = (
                np.random.default_rng([self._seed, epoch]).permutation(count) if shuffles else range(count)
            )
            deal = Deal(order, self.dealt_size, self._shares, self._config.drop_last)
        elif (steps := self.steps(source)) is None or self._ranks == 1:
            # A sampler with no length may never end, so it cannot be drawn in advance.
            _agree(meet, None)
            if steps == 0:
                self._require_batches([], count_source(source) or 0)
            return None
        elif (plain := plain_batching(source)) is not None:
            deal = Deal(self._draw(source, meet), plain.batch_size, self._shares, plain.drop_last)
        else:
            deal = Deal(
                self._draw(source, meet), None, self._shares, can_split=source.batch_sampler is not None
            )
        self._require_batches(deal.batches, len(deal.order))
        return deal

    def _dealt(
        self,
        source: Any,
        shape: State,
        deal: Deal,
        collate: Collate,
        epoch: int,
        taken: int = 0,
        is_derived: bool = True,
    ) -> Feed:
        """An order that `is_derived` from the seed need not be stored."""
        is_loader = isinstance(source, DataLoader)
        workers = source.num_workers if is_loader else self._config.num_workers

        def load(numbered: Iterator[tuple[int, Any]]) -> Iterator[Counted]:
            batches: Iterator[Any] = (
                Seeded(batch, derive_seed(self._seed, epoch, number)) if workers else batch
                for number, batch in numbered
            )
            if is_loader:
                return self._relay(source, "training").load(batches)
            return self._fetch(source, batches, collate, epoch)

        feed = DealtFeed(source, shape, deal, stores_order=self._rank == 0 and (is_loader or not is_derived))
        # A DataLoader gives each worker two batches ahead.
        ahead = batches_ahead(source) if is_loader else 2 * workers
        feed.start(self._open_queue(len(deal.batches), ahead), taken, load)
        return feed

    def _own_feed(
        self,
        source: Any,
        shape: State,
        collate: Collate,
        epoch: int,
        taken: int = 0,
        saved: State | None = None,
    ) -> Feed:
        is_loader, holder = isinstance(source, DataLoader), self._holder_of(source)
        if saved and saved["first_draw"]["is_warm"]:
            self.warm_up(source)
        feed = StreamFeed(
            source, shape, self._world.device, holder, self.steps(source), is_loader and source in self._warm
        )
        if is_loader and source.persistent_workers:
            self._warm.add(source)
        if saved:
            feed.go_back_to(saved)
        is_indexed = is_loader and not isinstance(source.dataset, IterableDataset)
        is_shared = is_indexed and not (is_stream(source) or source in self._sharded)
        # Workers must load what they skip, since their generators run on from batch to batch.
        skips_by_index = (
            is_indexed and type(source) is DataLoader and not source.num_workers and taken > feed.taken
        )
        if skips_by_index or (is_shared and self._ranks > 1):
            first, stride = (self._rank, self._ranks) if is_shared else (0, 1)
            indices = itertools.islice(_lazily(index_sampler(source)), first, None, stride)
            feed.batches = self._relay(source, "training").load(indices)
            if skips_by_index:
                feed.taken = sum(1 for _ in itertools.islice(indices, taken))
        else:
            feed.batches = self._stream(source, collate, self._config.drop_last, epoch)
        feed.skip_to(taken, self._world.stay_alive)
        return feed

    def _holder_of(self, source: Any) -> Any:
        if holds_examples(source) and not isinstance(source, IterableDataset):
            return None
        is_loader = isinstance(source, DataLoader)
        if is_loader and self._ranks > 1 and not (is_stream(source) or source in self._sharded):
            return None  # Its copy is iterated, and not the loader itself.
        return state_holder(source, bool(source.num_workers if is_loader else self._config.num_workers))

    def _draw(self, loader: DataLoader[Any], meet: Meet) -> list[Any]:
        """Rank 0 alone runs the sampler, since the ranks' generators differ and a sampler may use any."""
        plain = plain_batching(loader)
        sampler = plain.sampler if plain is not None else index_sampler(loader)
        examples = len(loader.dataset) if isinstance(loader.dataset, Sized) else None
        drawn: list[Any] = _agree(
            meet, examples, list(sampler) if self._rank == 0 else None, batch_size_of(loader)
        )
        return drawn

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
        if self._config.num_workers:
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
        workers = self._config.num_workers
        return DataLoader(dataset, collate_fn=collate, num_workers=workers, generator=generator, **batching)

    def _require_batches(self, batches: Sized, examples: int) -> None:
        if not examples:
            raise PacelineError(
                "The data set is empty. Check its path, and any filter or split applied to it."
            )
        if not len(batches):
            raise PacelineError(
                f"The data set's {examples} examples do not fill one batch of {self.batch_size} on each of "
                f"{self._ranks} ranks, so drop_last drops them all. Lower the batch size, or turn it off."
            )


def _agree(meet: Meet, examples: int | None, order: Any = None, batch_size: int | None = None) -> Any:
    """Check that the ranks deal out the same data, and return rank 0's order."""
    source = "the rank's own stream" if examples is None else f"{examples} examples"
    values = meet((source, batch_size, order))
    require_same(
        [{"the source": source, "the batch size": size} for source, size, _ in values],
        "data",
        "Give every rank the whole data set, and Paceline shards it. "
        "For a rank's own batches, pass iter(batches).",
    )
    return values[0][2]


def _lazily(sampler: Iterable[Any]) -> Iterator[Any]:
    """A sampler may draw its order as soon as it is iterated, which comes after the loader's own draw."""
    yield from sampler


def _sized(value: Any) -> Any:
    """torch types data sets and samplers as having no length, though most have one."""
    return value
