"""Deciding, with the other ranks, which of a source's examples make up which batch."""

import logging
from collections.abc import Callable, Sequence, Sized
from typing import Any, cast
from weakref import WeakSet

import numpy as np
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from paceline.data.config import DataConfig
from paceline.data.dealing import Batches, Deal, count_rounds, has_batch_norm, leaves_one
from paceline.data.kinds import batch_size_of, count_source, holds_examples, is_stream
from paceline.data.loaders import index_sampler, listed_indices, plain_batching, sharding_sampler
from paceline.distributed.agreement import require_same
from paceline.distributed.world import World
from paceline.errors import PacelineError
from paceline.settings import AUTO
from paceline.sync.replica import digest

log = logging.getLogger(__name__)

Meet = Callable[[Any], list[Any]]


class Sharder:
    """`meet` shows every rank's value to all; all ranks call it equally often, whatever their sources are.

    `size` is that of the batches that Paceline makes. A DataLoader has its own.
    """

    def __init__(self, config: DataConfig, seed: int, world: World, asynchronous: bool) -> None:
        self._config, self._seed, self._rank, self._ranks = config, seed, world.rank, world.size
        # The ranks among which batches are evened out. Those that draw from a queue need no equal shares.
        self.shares = 1 if asynchronous else world.size
        self._counted: WeakSet[DataLoader[Any]] = WeakSet()
        self._sharded: WeakSet[DataLoader[Any]] = WeakSet()
        self._needs_pairs = self._evens_loaders = False

    def attach(self, model: nn.Module, is_trial: bool) -> None:
        """One device follows a DataLoader as a plain loop does, except in a trial or at a found size."""
        self._needs_pairs = has_batch_norm(model)
        self._evens_loaders = self._needs_pairs and (is_trial or self._config.batch_size == AUTO)

    def shards(self, loader: DataLoader[Any]) -> bool:
        """Whether Paceline chooses the loader's batches, and so iterates a copy of it."""
        if is_stream(loader) or loader in self._sharded:
            return False
        if self._ranks > 1:
            return True
        plain = plain_batching(loader) if self._evens_loaders else None
        return bool(
            plain is not None
            and not plain.drop_last
            and leaves_one(count_source(loader) or 0, plain.batch_size)
        )

    def steps(self, source: Any, size: int) -> int | None:
        """How many batches a pass gives this rank, if that can be known."""
        try:
            if isinstance(source, DataLoader):
                if not self.shards(source):
                    return len(source)
                self._counted.add(source)
                if (plain := plain_batching(source)) is None:
                    return -(-len(source) // self._ranks)
                return self._rounds(len(cast(Sized, plain.sampler)), plain.batch_size, plain.drop_last)
            if isinstance(source, IterableDataset):
                return count_rounds(len(cast(Sized, source)), size, 1, self._config.drop_last)
            if holds_examples(source):
                return self._rounds(len(source), size, self._config.drop_last)
            return len(source)
        except TypeError:
            return None

    def deal(self, source: Any, size: int, epoch: int, meet: Meet) -> Deal | None:
        """None for a source that makes this rank's batches itself."""
        if self._is_own(source, meet):
            _agree(meet, None)
            if isinstance(source, DataLoader) and hasattr(sampler := sharding_sampler(source), "set_epoch"):
                sampler.set_epoch(epoch)
            return None
        size = batch_size_of(source) or size
        if not isinstance(source, DataLoader):
            _agree(meet, count := len(source))
            shuffles = self._config.shuffle
            order: Any = (
                np.random.default_rng([self._seed, epoch]).permutation(count) if shuffles else range(count)
            )
            deal = Deal(order, size, self.shares, self._config.drop_last, needs_pairs=self._needs_pairs)
        elif (steps := self.steps(source, size)) is None or not self.shards(source):
            # A sampler with no length may never end, so it cannot be drawn in advance.
            _agree(meet, None)
            if steps == 0:
                raise self._no_batches(count_source(source) or 0, size)
            return None
        elif (plain := plain_batching(source)) is not None:
            deal = Deal(
                self._draw(source, meet), size, self.shares, plain.drop_last, needs_pairs=self._needs_pairs
            )
        else:
            deal = Deal(
                self._draw(source, meet), None, self.shares, can_split=source.batch_sampler is not None
            )
        if not len(deal.batches):
            raise self._no_batches(len(deal.order), size)
        return deal

    def each_once(self, source: Any, size: int, meet: Meet) -> Sequence[Any] | None:
        """All ranks' batches, with no example dropped or repeated. None for this rank's own source."""
        is_own = self._is_own(source, meet)
        if isinstance(source, DataLoader) and type(sharding_sampler(source)) is DistributedSampler:
            # It pads its shards with repeats, so its data set is dealt afresh.
            _agree(meet, examples := len(cast(Sized, source.dataset)))
            own_size = batch_size_of(source)
            return Batches(range(examples), own_size, 1, False) if own_size else range(examples)
        if is_own:
            _agree(meet, None)
            return None
        if isinstance(source, DataLoader):
            order, plain = self._draw(source, meet), plain_batching(source)
            return order if plain is None else Batches(order, plain.batch_size, 1, False)
        _agree(meet, len(source))
        return Batches(range(len(source)), size, 1, False)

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
        return -(-count_rounds(examples, size, self.shares, drop_last) * self.shares // self._ranks)

    def _draw(self, loader: DataLoader[Any], meet: Meet) -> list[Any]:
        """Rank 0 alone runs the sampler, since the ranks' generators differ and a sampler may use any."""
        plain = plain_batching(loader)
        sampler = plain.sampler if plain is not None else index_sampler(loader)
        examples = len(loader.dataset) if isinstance(loader.dataset, Sized) else None
        drawn: list[Any] = _agree(
            meet, examples, list(sampler) if self._rank == 0 else None, batch_size_of(loader)
        )
        return drawn

    def _no_batches(self, examples: int, size: int) -> PacelineError:
        if not examples:
            return PacelineError(
                "The data set is empty. Check its path, and any filter or split applied to it."
            )
        return PacelineError(
            f"The data set's {examples} examples do not fill one batch of {size} on each of "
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
