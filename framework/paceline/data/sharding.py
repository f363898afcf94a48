"""Deciding, with the other ranks, which of a source's examples make up which batch."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from paceline.data.comparison import AllGather, Comparer
from paceline.data.inspection import (
    batch_size_of,
    count_source,
    holds_examples,
    is_indexed,
    is_stream,
    ordering_sampler,
    plain_batching,
    reference,
    sharding_sampler,
)
from paceline.data.sampler import (
    BatchList,
    DistributedBatchSampler,
    SamplerOrder,
    count_rounds,
    draw_order,
    even_out,
    has_batch_norm,
    leaves_one,
)
from paceline.distributed.agreement import require_same
from paceline.distributed.topology import DataShard
from paceline.errors import ConfigError, PacelineError
from paceline.records.findings import Findings
from paceline.settings import AUTO, check_flag, check_integer, check_integer_or_auto

_MOST_SOURCES = 8


@dataclass(kw_only=True)
class DataConfig:
    """How examples become batches. A DataLoader keeps its own settings instead."""

    batch_size: int | str = 32
    micro_batch_size: int | str | None = None
    shuffle: bool = True
    drop_last: bool = False
    num_workers: int = 0

    def __post_init__(self) -> None:
        self.batch_size = check_integer_or_auto("data.batch_size", self.batch_size)
        if self.micro_batch_size is not None:
            self.micro_batch_size = check_integer_or_auto("data.micro_batch_size", self.micro_batch_size)
        if self.batch_size == AUTO and isinstance(self.micro_batch_size, int):
            raise ConfigError(
                f"With data.micro_batch_size={self.micro_batch_size} any batch fits, so data.batch_size=auto "
                "has no answer. Give the batch size that you want."
            )
        self.shuffle = check_flag("data.shuffle", self.shuffle)
        self.drop_last = check_flag("data.drop_last", self.drop_last)
        self.num_workers = check_integer("data.num_workers", self.num_workers, least=0)


class Sharder:
    """Decides whether Paceline shards a source, and makes the sampler that does it.

    `size` is that of the batches that Paceline makes. A DataLoader has its own.
    """

    def __init__(
        self, config: DataConfig, seed: int, shard: DataShard, asynchronous: bool, findings: Findings
    ) -> None:
        self._config, self._seed, (self._shard, self._shards) = config, seed, shard
        # The shards among which batches are evened out. Ranks that draw from a queue need no equal shares.
        self.even_shards = 1 if asynchronous else shard.shards
        self._findings, self._comparer = findings, Comparer(findings)
        # By a source's id: a reference to it, and whether the ranks found that it is each one's own.
        self._verdicts: dict[int, tuple[Any, bool]] = {}
        # By their ids, references to the sources whose steps the script has asked for.
        self._counted: dict[int, Any] = {}
        self._needs_pairs = self._evens_loaders = False

    def attach(self, model: nn.Module, is_trial: bool) -> None:
        """Note whether the model has BatchNorm, and so needs two examples in a batch.

        One device follows a DataLoader as a plain loop does, except in a trial or at a found size.
        """
        self._needs_pairs = has_batch_norm(model)
        self._evens_loaders = self._needs_pairs and (is_trial or self._config.batch_size == AUTO)

    def compare(self, source: Any, is_wrapped: bool, all_gather: AllGather) -> None:
        """Find out whether the source gives each rank its own data. All ranks call it together."""
        if self._shards == 1:
            return
        is_own = self._comparer.is_own(source, is_wrapped, all_gather)
        counted = self._counted.pop(id(source), None)
        if counted and counted() is source and is_own != self.is_own(source):
            self._findings.warn(
                "steps_per_epoch",
                f"The ranks' sources turn out to hold {'different' if is_own else 'the same'} examples, so "
                f"an epoch has {'more' if is_own else 'fewer'} steps than run.steps_per_epoch said before "
                "they were compared. Give every rank the whole data set and no sampler that knows of ranks, "
                "or count the steps yourself.",
                on_all_ranks=True,
            )
        self.settle(source, is_own)

    def settle(self, source: Any, is_own: bool) -> None:
        # A list cannot be referred to weakly, so only those that need it are kept.
        self._verdicts.pop(id(source), None)
        if is_own != is_stream(source):
            self._verdicts = dict(list(self._verdicts.items())[-_MOST_SOURCES:])
            self._verdicts[id(source)] = reference(source), is_own

    def is_own(self, source: Any) -> bool:
        """Say whether the source gives this rank's own data, as far as that is known."""
        owner, is_own = self._verdicts.get(id(source), (None, False))
        return is_own if owner and owner() is source else is_stream(source)

    def note_counted(self, source: Any) -> None:
        if self._shards > 1 and is_indexed(source):
            self._counted = dict(list(self._counted.items())[-_MOST_SOURCES:])
            self._counted[id(source)] = reference(source)

    def is_sharded_here(self, loader: DataLoader[Any]) -> bool:
        """Say whether Paceline chooses the loader's batches, and so iterates a copy of it."""
        if self.is_own(loader):
            return False
        if self._shards > 1:
            return True
        plain = plain_batching(loader) if self._evens_loaders else None
        return bool(
            plain is not None
            and not plain.drop_last
            and leaves_one(count_source(loader) or 0, plain.batch_size)
        )

    def steps(self, source: Any, size: int) -> int | None:
        """Return how many batches an epoch gives this rank, if that can be known."""
        try:
            if isinstance(source, DataLoader):
                if not self.is_sharded_here(source):
                    return len(source)
                if (plain := plain_batching(source)) is None:
                    return -(-len(source) // self._shards)
                return self._rounds(len(cast(Sized, plain.sampler)), plain.batch_size, plain.drop_last)
            if isinstance(source, IterableDataset) or (holds_examples(source) and self.is_own(source)):
                return count_rounds(len(cast(Sized, source)), size, 1, self._config.drop_last)
            if holds_examples(source):
                return self._rounds(len(source), size, self._config.drop_last)
            return len(source)
        except TypeError:
            return None

    def sampler_for(
        self, source: Any, size: int, epoch: int, all_gather: AllGather
    ) -> DistributedBatchSampler | None:
        """Return the epoch's sampler, or None for a source that makes this rank's batches itself."""
        if self.is_own(source):
            _agree(all_gather, None)
            return None
        size = batch_size_of(source) or size
        if not isinstance(source, DataLoader):
            _agree(all_gather, count := len(source))
            order, drop_last = self._order(count, epoch), self._config.drop_last
            sampler = DistributedBatchSampler(
                order, size, self.even_shards, drop_last, needs_pairs=self._needs_pairs, is_seeded=True
            )
        elif (steps := self.steps(source, size)) is None or not self.is_sharded_here(source):
            # A sampler with no length may never end, so it cannot be drawn in advance.
            _agree(all_gather, None)
            if steps == 0:
                raise self._no_batches(count_source(source) or 0, size)
            return None
        elif (plain := plain_batching(source)) is not None:
            order, recipe = self._draw(source, all_gather)
            sampler = DistributedBatchSampler(
                order, size, self.even_shards, plain.drop_last, needs_pairs=self._needs_pairs, recipe=recipe
            )
        else:
            (order, recipe), can_split = self._draw(source, all_gather), source.batch_sampler is not None
            sampler = DistributedBatchSampler(
                order, None, self.even_shards, can_split=can_split, recipe=recipe
            )
        if not len(sampler.batches):
            raise self._no_batches(len(sampler.order), size)
        return sampler

    def each_once(self, source: Any, size: int, all_gather: AllGather) -> Sequence[Any] | None:
        """Return all shards' batches with no example dropped or repeated, or None for a rank's own source."""
        is_padded = isinstance(source, DataLoader) and type(sharding_sampler(source)) is DistributedSampler
        if is_padded and not self._comparer.has_own_data(source):
            # It pads its shards with repeats, so its data set is sharded afresh.
            _agree(all_gather, examples := len(cast(Sized, source.dataset)))
            own_size = batch_size_of(source)
            return BatchList(range(examples), own_size, 1, False) if own_size else range(examples)
        if self.is_own(source):
            _agree(all_gather, None)
            return None
        if isinstance(source, DataLoader):
            (order, _), plain = self._draw(source, all_gather), plain_batching(source)
            return (
                even_out(order, 1, False) if plain is None else BatchList(order, plain.batch_size, 1, False)
            )
        _agree(all_gather, len(source))
        return BatchList(range(len(source)), size, 1, False)

    def own_batches(self, dataset: Any, size: int, epoch: int) -> Sequence[Any]:
        """Return the batches of a data set that only this rank has."""
        order = self._order(len(dataset), epoch)
        return BatchList(order, size, 1, self._config.drop_last, self._needs_pairs)

    def _order(self, examples: int, epoch: int) -> Any:
        shuffles = self._config.shuffle
        return (
            np.random.default_rng([self._seed, epoch]).permutation(examples) if shuffles else range(examples)
        )

    def _rounds(self, examples: int, size: int, drop_last: bool) -> int:
        return -(
            -count_rounds(examples, size, self.even_shards, drop_last) * self.even_shards // self._shards
        )

    def _draw(self, loader: DataLoader[Any], all_gather: AllGather) -> tuple[Any, SamplerOrder | None]:
        examples = len(loader.dataset) if isinstance(loader.dataset, Sized) else None
        _agree(all_gather, examples, batch_size_of(loader))
        return draw_order(ordering_sampler(loader), self._shard == 0, all_gather)

    def _no_batches(self, examples: int, size: int) -> PacelineError:
        if not examples:
            return PacelineError(
                "The data set is empty. Check its path, and any filter or split applied to it."
            )
        return PacelineError(
            f"The data set's {examples} examples do not fill one batch of {size} on each of "
            f"{self._shards} ranks, so drop_last drops them all. Lower the batch size, or turn it off."
        )


def _agree(all_gather: AllGather, examples: int | None, batch_size: int | None = None) -> None:
    """Check that the ranks shard the same data."""
    source = "the rank's own stream" if examples is None else f"{examples} examples"
    require_same(
        all_gather({"the source": source, "the batch size": batch_size}),
        "data",
        "Give every rank the whole data set, and Paceline shards it. "
        "For a rank's own batches, pass iter(batches).",
    )
