"""Turns each kind of source into this rank's batches, from the start of an epoch or from a checkpoint."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from functools import partial
from typing import Any, Protocol
from weakref import WeakSet

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from paceline.data.comparison import AllGather
from paceline.data.continuity import SharedIterators, check_rows
from paceline.data.counting import recounted, with_doubts
from paceline.data.duplicates import DuplicateWatch
from paceline.data.epochs import EpochSetter
from paceline.data.inspection import (
    Collate,
    Count,
    batch_size_of,
    check_source,
    generators_of,
    holds_examples,
    index_sampler,
    is_indexed,
    is_indexed_loader,
    is_stream,
    ordering_sampler,
    plain_batching,
    state_holder,
)
from paceline.data.iterators import EpochIterator, ShardedIterator, StreamIterator, set_generators
from paceline.data.loading import EVALUATION, BatchLoader, Counted, Seeded
from paceline.data.randomness import derive_seed
from paceline.data.resuming import STOCK_SAMPLERS, RemainingBatches, SourceAttributes
from paceline.data.sampler import BatchList, DistributedBatchSampler, Shares
from paceline.data.sharding import DataConfig, Sharder
from paceline.data.wrappers import (
    StreamSplitter,
    advancing,
    forget_loaded_place,
    lasting_holder,
    loses_examples,
    starts_afresh,
    without_bar,
)
from paceline.distributed.topology import DataShard
from paceline.distributed.worker import Worker
from paceline.errors import ConfigError
from paceline.records.findings import INEXACT
from paceline.settings import AUTO
from paceline.state import State


class BatchQueues(Protocol):
    """Says which batches a rank takes, where ranks draw them from a queue and not in turn."""

    def open_queue(self, batches: int, prefetched: int) -> Iterable[int] | None: ...


class Sources:
    """Opens whatever is given to `run.batches` or `run.evaluate` as the batches of one data shard."""

    def __init__(
        self,
        config: DataConfig,
        batch_size: int,
        micro_batch_size: int | None,
        seed: int,
        shard: DataShard,
        worker: Worker,
        queues: BatchQueues,
        asynchronous: bool,
        shares: Shares | None = None,
    ) -> None:
        """`micro_batch_size` is the most examples that every rank can take at once."""
        self.shares = shares
        self._config, self._seed, self._shard, self._queues = config, seed, shard, queues
        self._worker = worker
        self._sharder = Sharder(config, seed, shard, asynchronous, worker.findings)
        self._findings, self._splitter = worker.findings, StreamSplitter(shard)
        self.epochs = EpochSetter(worker.findings)
        self._shared, self.attributes = SharedIterators(), SourceAttributes()
        self._latest: EpochIterator | None = None
        self._trained = DuplicateWatch(shard, worker, "run.batches")
        self._scored = DuplicateWatch(shard, worker, "run.evaluate")
        self._loader = BatchLoader(config.num_workers, seed, shard.shard)
        # The size of the batches that Paceline makes, and of the latest epoch's, which may be a DataLoader's.
        self.own_batch_size = self.batch_size = batch_size
        self.makes_batches = False
        self._own_places: WeakSet[Any] = WeakSet()
        self._scored_size = min(batch_size, micro_batch_size or batch_size)

    def attach(self, model: nn.Module, is_trial: bool) -> None:
        self._sharder.attach(model, is_trial)

    def steps(self, source: Any) -> int | None:
        """Return how many batches an epoch gives this rank, if that can be known."""
        return self._sharder.steps(without_bar(source), self.own_batch_size)

    def promise_steps(self, source: Any) -> int | None:
        """Return `steps` for the script's schedule, and warn later if comparing the ranks proves it wrong."""
        self._sharder.note_counted(without_bar(source))
        return self.steps(source)

    def for_training(
        self,
        source: Any,
        collate: Collate,
        count: Count,
        epoch: int,
        all_gather: AllGather,
        saved: RemainingBatches | None,
    ) -> EpochIterator:
        """Open one epoch of a source, or with `saved` the rest of the one that a checkpoint interrupted."""
        self._check_for_training(source, collate)
        given, source = source, without_bar(source)
        self.epochs.begin_epoch(source, epoch, collate, saved.own.get("set_epoch", ()) if saved else ())
        self._shared.begin_epoch(source)
        self._own_places.update(
            each for each in (source, getattr(source, "dataset", None)) if starts_afresh(each)
        )
        whole, source = source, self._splitter.own_part(source, all_gather)
        self._sharder.compare(source, is_wrapped=whole is not given, all_gather=all_gather)
        # An interrupted epoch is finished as it began, which an earlier release may have done otherwise.
        if saved and saved.ranks == self._shard.shards:
            source = source if saved.own.get("is_split") else whole
            if is_indexed(source) and saved.own["kind"] == "dealt":
                self._sharder.settle(source, is_own=False)
        at_start = saved.own.get("attributes", []) if saved and saved.has_same_source else []
        self.attributes.begin_epoch(source if self._holder_of(source) is None else None, collate, at_start)
        self._latest = iterator = self._open(source, collate, epoch, all_gather, saved)
        iterator.is_split = source is not whole
        batches = self._checked(source, iterator.batches, count, self._trained)
        if self._shard.shards > 1 and self._sharder.is_own(source):
            batches = with_doubts(batches)
        iterator.batches = (
            batches if whole is given else advancing(given, batches, self.steps(source), iterator.taken)
        )
        return iterator

    def _check_for_training(self, source: Any, collate: Collate) -> None:
        if isinstance(source, range) and collate is None:
            self._findings.warn(
                "range_source",
                f"run.batches({source}) takes the range for a data set of {len(source)} numbers, and makes "
                f"batches of them. For {len(source)} steps, pass iter({source}). For batches of indices, "
                f"pass list({source}).",
                on_all_ranks=True,
            )
        self.batch_size = batch_size_of(source) or self.own_batch_size
        self.makes_batches = isinstance(source, IterableDataset) or holds_examples(source)
        if self._config.batch_size == AUTO and self.batch_size != self.own_batch_size:
            raise ConfigError(
                f"data.batch_size=auto cannot change this DataLoader's batch_size={self.batch_size}. "
                "Make it with batch_size=run.batch_size."
            )

    def _open(
        self, source: Any, collate: Collate, epoch: int, all_gather: AllGather, saved: RemainingBatches | None
    ) -> EpochIterator:
        sampler = self._sharder.sampler_for(source, self.own_batch_size, epoch, all_gather)
        if self.shares and (sampler is None or sampler.size is None):
            raise ConfigError(
                f"sync.balance cannot cut this source's batches anew, because {_why_uncut(source)}"
            )
        if saved is None:
            return (
                self._sharded(source, sampler, collate, epoch)
                if sampler
                else self._own(source, collate, epoch)
            )
        saved.require_same(_shape_of(source))
        if saved.has_same_source:
            check_rows(source, saved.own.get("rows", []), self._findings)
        forget_loaded_place(source)
        left, taken = saved.sampler_for(source, sampler, self._sharder.even_shards, all_gather)
        if left:
            iterator = self._sharded(source, left, collate, epoch, taken, saved)
        else:
            iterator = self._own(
                source, collate, epoch, taken, saved.own if saved.ranks == self._shard.shards else None
            )
        set_generators(source, saved.own["generators"])
        return iterator

    def end_epoch(self, all_gather: AllGather) -> None:
        """Compare what an epoch of training gave the ranks. All ranks call it together."""
        self._trained.compare(all_gather)

    def close(self, batches: EpochIterator) -> None:
        """Let go of an epoch's source, once no checkpoint of its place can follow."""
        self.epochs.end_epoch()
        self._shared.end_epoch(batches.source, batches.has_run_out)
        self.attributes.end_epoch()
        self._latest = None
        batches.close()

    def state_of(self, batches: EpochIterator, repeats_last: bool) -> dict[str, Any]:
        """Return the place in an epoch, for `RemainingBatches`."""
        parts = {"set_epoch": self.epochs.state_dict(), "attributes": self.attributes.at_start()}
        # A rank that stands in for another under FSDP has no batch of its own to repeat.
        return batches.state_dict(repeats_last and not batches.has_run_out) | parts

    def warn_of_inexact_resumes(self) -> None:
        """Warn if the present source cannot go on exactly from a checkpoint."""
        problems = [self._shared.problem, self._latest.why_inexact() if self._latest else None]
        for problem in filter(None, problems):
            self._findings.warn(INEXACT, problem, problem, on_all_ranks=True)

    def keeps_place_of(self, value: Any) -> bool:
        """Say whether it is a source whose place is saved here, and must not be loaded a second time."""
        return starts_afresh(value) and value in self._own_places

    @property
    def is_undecided(self) -> bool:
        """Whether the next epoch will show something about its source that a checkpoint should know."""
        return self.epochs.is_undecided or self._shared.is_undecided

    def end_evaluation(self, all_gather: AllGather) -> None:
        """Finish an evaluation. All ranks call it together."""
        self._scored.compare(all_gather)

    def for_evaluation(
        self, source: Any, collate: Collate, count: Count, all_gather: AllGather
    ) -> Iterator[Counted]:
        """Open a source so that each example goes to exactly one rank, with none dropped or repeated."""
        check_source(source, collate)
        given, loader = source, without_bar(source)
        source = self._splitter.own_part(loader, all_gather)
        self._sharder.compare(source, is_wrapped=loader is not given, all_gather=all_gather)
        total = None
        if (batches := self._sharder.each_once(source, self._scored_size, all_gather)) is not None:
            total = len(numbers := range(self._shard.shard, len(batches), self._shard.shards))
            own = self._loader.load(source, (batches[number] for number in numbers), collate, 0, EVALUATION)
        elif _is_data_set(source):
            batches = BatchList(range(len(source)), self._scored_size, 1, False)
            own = self._loader.load(source, iter(batches), collate, 0, EVALUATION)
        else:
            own = self._loader.stream(source, collate, 0, self.own_batch_size, drop_last=False)
        own = self._checked(source, own, count, self._scored)
        return own if loader is given else advancing(given, own, total)

    def stateful_parts(self, source: Any) -> list[Any]:
        """Return the parts of a source whose state outlasts an epoch."""
        holder = self._holder_of(source := without_bar(source), even_if_lossy=True)
        parts = [holder] * (holder is not None) + generators_of(source)
        parts += [source] * (getattr(source, "persistent_workers", False) and source is not holder)
        lasting = lasting_holder(holder)
        return parts + [lasting] * (lasting is not None and lasting is not holder)

    def warm_up(self, source: Any) -> None:
        """Bring a source to where the finished epochs had left it, before its saved state is loaded."""
        self.epochs.before_restore(source := without_bar(source))
        self._start_workers(source)

    def _start_workers(self, source: Any) -> None:
        if isinstance(source, DataLoader):
            self._loader.warm_up(source, is_copied=self._sharder.is_sharded_here(source))

    def _sharded(
        self,
        source: Any,
        sampler: DistributedBatchSampler,
        collate: Collate,
        epoch: int,
        taken: int = 0,
        saved: RemainingBatches | None = None,
    ) -> EpochIterator:
        """Iterate over this shard of a sampler."""
        if shares := self.shares:
            shares.begin_epoch(sampler, taken, saved.changes_of(shares) if saved else ())
        load = partial(self._load_numbered, source, collate, epoch)
        iterator = ShardedIterator(source, _shape_of(source), sampler, self._shard.shard == 0, shares)
        count, (shard, shards) = len(sampler.batches), self._shard
        queue = self._queues.open_queue(count, self._loader.batches_ahead(source))
        iterator.start(range(shard, count, shards) if queue is None else queue, taken, load)
        return iterator

    def _load_numbered(
        self, source: Any, collate: Collate, epoch: int, numbered: Iterator[tuple[int, Any]]
    ) -> Iterator[Counted]:
        has_workers = self._loader.workers_of(source) > 0
        batches = (
            Seeded(batch, derive_seed(self._seed, epoch, number)) if has_workers else batch
            for number, batch in numbered
        )
        return self._loader.load(source, batches, collate, epoch)

    def _own(
        self, source: Any, collate: Collate, epoch: int, taken: int = 0, saved: State | None = None
    ) -> EpochIterator:
        """Iterate over a source that makes its own batches, of which `taken` are finished."""
        batch_loader = self._loader
        if saved and saved["first_draw"]["is_warm"]:
            self._start_workers(source)
        holder, is_warm = self._holder_of(source), batch_loader.note_start(source)
        iterator = StreamIterator(
            source, _shape_of(source), self._worker, holder, self.steps(source), is_warm
        )
        if saved:
            iterator.load_state_dict(saved)
        if _is_data_set(source):
            own, (shard, shards) = self._sharder.own_batches(source, self.own_batch_size, epoch), self._shard
            numbered = ((step * shards + shard, own[step]) for step in range(taken, len(own)))
            iterator.batches, iterator.taken = self._load_numbered(source, collate, epoch, numbered), taken
            return iterator
        has_sampler = is_indexed_loader(source)
        is_shared = has_sampler and self._sharder.is_sharded_here(source)
        # Workers must load what they skip, since their generators run on from batch to batch.
        skips_by_index = (
            has_sampler and type(source) is DataLoader and not source.num_workers and taken > iterator.taken
        )
        if skips_by_index or is_shared:
            first, stride = self._shard if is_shared else (0, 1)
            indices = itertools.islice(_lazily(index_sampler(source)), first, None, stride)
            iterator.batches = batch_loader.load(source, indices, collate, epoch)
            if skips_by_index:
                if type(ordering_sampler(source)) not in STOCK_SAMPLERS:
                    iterator.take()  # Its first batch shows whether it draws as it did.
                iterator.taken += sum(1 for _ in itertools.islice(indices, taken - iterator.taken))
        else:
            size, drop_last = self.own_batch_size, self._config.drop_last
            iterator.open(partial(batch_loader.stream, source, collate, epoch, size, drop_last))
        iterator.skip_to(taken, self._worker.stay_alive)
        return iterator

    def _checked(
        self, source: Any, batches: Iterator[Counted], count: Count, watch: DuplicateWatch
    ) -> Iterator[Counted]:
        workers = self._loader.workers_of(source) if isinstance(source, DataLoader | IterableDataset) else 0
        return watch.watch(recounted(batches, count), source, workers)

    def _holder_of(self, source: Any, even_if_lossy: bool = False) -> Any:
        """Return what knows the source's place. One whose batches Paceline chooses has none."""
        if _is_data_set(source) or (not even_if_lossy and loses_examples(source)):
            return None
        if isinstance(source, DataLoader) and self._sharder.is_sharded_here(source):
            return None
        return state_holder(source, has_workers=self._loader.workers_of(source) > 0)


def _is_data_set(source: Any) -> bool:
    return is_indexed(source) and not isinstance(source, DataLoader)


def _why_uncut(source: Any) -> str:
    fix = "Give run.batches the whole data set, or a DataLoader of it with a batch_size."
    if not is_indexed(source):
        return f"it is a stream, whose examples each rank reads for itself. {fix}"
    if isinstance(source, DataLoader) and plain_batching(source) is None:
        return f"its batch sampler or its data set makes them, and may need them as they are. {fix}"
    return f"its sampler has no length, or gives each rank other examples, like DistributedSampler. {fix}"


def _shape_of(source: Any) -> State:
    examples = source.dataset if is_indexed_loader(source) else source
    has_length = isinstance(examples, Sized) and not is_stream(examples)
    return {"length": len(examples) if has_length else None, "batch size": batch_size_of(source)}


def _lazily(sampler: Iterable[Any]) -> Iterator[Any]:
    """Put off a sampler's draw, which in a loader comes after the loader's own."""
    yield from sampler
