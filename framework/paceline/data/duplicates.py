"""Notices that a stream gives the same examples to several ranks, or through several workers."""

import itertools
import json
import math
import pickle
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from paceline.data.batch import Guessed
from paceline.data.comparison import AllGather
from paceline.data.counting import Guess, doubt_across_ranks, guess_for, warn_of_gradient_weights
from paceline.data.fingerprints import Column, batch_columns, first_fingerprints
from paceline.data.inspection import is_indexed
from paceline.data.loading import Counted
from paceline.data.randomness import random_state
from paceline.distributed.topology import DataShard
from paceline.distributed.worker import Worker

_FIRST_BATCHES, _MOST_ROWS, _MOST_COLUMNS, _MOST_KEYS = 8, 128, 8, 1024
_KEY_RANGE = 2**60
# After a stream's first batches, fingerprints may take this long, and this share of the run's time.
_FREE_S, _SHARE = 0.05, 0.003
_PATTERN = 8
# Only the first ranks are compared, and only a run's first streams are watched whatever that costs.
_MOST_RANKS, _FREE_STREAMS = 8, 4

_ON_RANKS = (
    "Ranks 0 and {rank} get the same examples from the source of {call}, so those are used twice. "
    "Paceline cannot shard a stream, or a loader inside enumerate, zip or a generator. Pass the DataLoader "
    "itself, as in enumerate(run.batches(loader)), or let each rank read its part, as in "
    "islice(stream, run.rank, None, run.world_size). Shuffle before such a cut only with "
    "random.Random(seed), since the global generators differ between the ranks after run.attach."
)
_IN_WORKERS = (
    "The {workers} loader workers of {call} each give the same examples, so each is used {workers} times. "
    "Split the stream by torch.utils.data.get_worker_info(), or set num_workers to 1."
)


class StreamSample(NamedTuple):
    """Fingerprints of what a rank's stream has given."""

    # The columns of each of the first batches.
    first: list[list[Column]]
    # Each example whose key is below `limit`, and how often it came. So all ranks keep the same ones.
    counts: list[tuple[int, int]]
    limit: int
    # For a stream that shuffles with a global generator, its first example under each of some seeds.
    first_fingerprints: Column
    # Those of the first batches' counts that were read from a shape, and have weighted a gradient.
    guesses: list[Guess]


class DuplicateWatch:
    """Fingerprints the batches of streams, and warns when the ranks' have examples in common.

    The heartbeat's thread carries them through the store, so a step waits for nothing. The ranks compare
    once more when the stream ends. The same samples show if only the ranks together put a count in doubt.
    """

    def __init__(self, shard: DataShard, worker: Worker, call: str) -> None:
        self._shard, self._worker, self._call = shard, worker, call
        self._began_s, self._spent_s = time.perf_counter(), 0.0
        self._streams = self._watched = 0
        self._tried: set[type] = set()
        self._reset()
        # A stream's number and sample, which the thread has yet to post, and the last that it has posted.
        self._outbox: tuple[int, StreamSample] | None = None
        self._posted: tuple[int, StreamSample] | None = None
        self._beats = 0
        # What the samples have shown: a rank with rank 0's examples, and why counts are in doubt.
        self._other_rank: int | None = None
        self._doubt: str | None = None
        worker.heartbeat.subscribe(self)

    def watch(self, batches: Iterator[Counted], source: Any, workers: int) -> Iterator[Counted]:
        """Begin an epoch or an evaluation. All ranks call it equally often."""
        self._streams += 1
        self._reset()
        shard = self._shard
        if is_indexed(source) or (shard.shards == 1 and workers < 2) or shard.shard >= _MOST_RANKS:
            return batches
        self._watched += 1
        if self._watched > _FREE_STREAMS and not self._has_time():
            return batches
        stream = source.dataset if isinstance(source, DataLoader) else source
        may_try = isinstance(stream, IterableDataset) and not workers
        if may_try and type(stream) not in self._tried:
            self._tried.add(type(stream))
            batches = itertools.chain(self._first_two(batches, stream), batches)
        return map(self._note, batches, itertools.repeat(workers))

    def compare(self, all_gather: AllGather) -> None:
        """Compare all that the streams gave. All ranks call it together."""
        self._outbox = None
        samples = all_gather(self._sample())
        if self._shard.shard == 0:
            began_s = time.perf_counter()
            self._judge(samples[:_MOST_RANKS])
            self._warn()
            self._spent_s += time.perf_counter() - began_s

    def on_beat(self) -> None:
        heartbeat, outbox, key = self._worker.heartbeat, self._outbox, f"examples/{self._call}"
        if outbox is None:
            return
        if outbox is not self._posted:
            heartbeat.post(f"{key}/{self._shard.shard}", outbox)
            self._posted, self._beats = outbox, 0
        self._beats += 1
        # Rank 0 looks ever more rarely for the samples of ranks that are behind.
        if self._shard.shard or self._beats.bit_count() > 1 or self._other_rank:
            return
        keys = [f"{key}/{rank}" for rank in range(min(self._shard.shards, _MOST_RANKS))]
        if heartbeat.store.check(keys):
            streams, samples = zip(*map(json.loads, heartbeat.store.multi_get(keys)), strict=True)
            if set(streams) == {outbox[0]}:
                self._judge([StreamSample(*sample) for sample in samples])

    def _judge(self, samples: Sequence[StreamSample]) -> None:
        self._other_rank = _find_twin(samples)
        self._doubt = doubt_across_ranks([[Guess(*guess) for guess in own.guesses] for own in samples])

    def _reset(self) -> None:
        self._first: list[list[Column]] = []
        self._counts: Counter[int] = Counter()
        self._limit, self._batches = _KEY_RANGE, 0
        self._first_fingerprints: Column = []
        self._guesses: list[tuple[Guessed, Guess]] = []

    def _has_time(self) -> bool:
        return self._spent_s < _FREE_S + _SHARE * (time.perf_counter() - self._began_s)

    def _first_two(self, batches: Iterator[Counted], stream: Any) -> Iterator[Counted]:
        """Yield two batches, and try the stream under other seeds if only the first drew a random number.

        Such a stream shuffles as it opens. If it takes its share after that, the ranks' shares overlap,
        which a long stream's batches would show only late.
        """
        draws = []
        for _ in range(2):
            before, held = _generators(), list(itertools.islice(batches, 1))
            draws.append({name for name, state in _generators().items() if state != before[name]})
            if not held:
                return
            if len(draws) == 2 and draws[0] - draws[1]:
                self._first_fingerprints = first_fingerprints(stream)
            yield held.pop()

    def _note(self, counted: Counted, workers: int) -> Counted:
        self._batches += 1
        now_s, is_first = time.perf_counter(), self._batches <= max(_FIRST_BATCHES, workers + 1)
        if is_first or self._has_time():
            columns = list(itertools.islice(batch_columns(counted[0], _MOST_ROWS), _MOST_COLUMNS))
            self._first += [columns] * is_first
            if is_first and isinstance(counted[1], Guessed):
                self._guesses.append((counted[1], guess_for(*counted)))
            self._counts.update(key for key in _keys(columns) if key < self._limit)
            while len(self._counts) > _MOST_KEYS:
                self._limit //= 2
                self._counts = Counter({key: n for key, n in self._counts.items() if key < self._limit})
            self._spent_s += time.perf_counter() - now_s
        if self._batches > 1 and (self._batches.bit_count() == 1 or self._batches % 4096 == 0):
            self._outbox = self._streams, self._sample()
        if self._batches == workers + 1 > 2 and self._first[0] == self._first[1] != self._first[workers]:
            message = _IN_WORKERS.format(workers=workers, call=self._call)
            self._worker.findings.warn("duplicate_examples", message, "workers", on_all_ranks=True)
        self._warn()
        return counted

    def _sample(self) -> StreamSample:
        first, counts = self._first[:_FIRST_BATCHES], list(self._counts.items())
        guesses = [guess for count, guess in self._guesses if count.has_weighted_gradients]
        return StreamSample(first, counts, self._limit, self._first_fingerprints, guesses)

    def _warn(self) -> None:
        if self._other_rank is not None:
            message = _ON_RANKS.format(rank=self._other_rank, call=self._call)
            self._worker.findings.warn("duplicate_examples", message, self._call, on_all_ranks=True)
        if self._doubt:
            warn_of_gradient_weights(self._worker.findings, self._doubt)


def _generators() -> dict[str, bytes]:
    state = random_state(torch.device("cpu"))
    return {name: pickle.dumps(each.numpy() if name == "torch" else each) for name, each in state.items()}


def _keys(columns: list[Column]) -> list[int]:
    """Return one evenly spread key for each example, from the fields that are as long as the first."""
    fields = [column for column in columns if len(column) == len(columns[0])]
    return [hash((*row, 0)) % _KEY_RANGE for row in zip(*fields, strict=True)]


def _find_twin(samples: Sequence[StreamSample]) -> int | None:
    """Return a rank that has had examples of rank 0's."""
    first = samples[0]
    # One batch, or one example, over and over is synthetic data.
    examples = {key for batch in first.first for key in _keys(batch)}
    if len(examples) < 2 or all(batch == first.first[0] for batch in first.first):
        return None
    checks = (_begin_alike, _reorder_one_set, _overlap, _cut_after_shuffling)
    twins = (rank for rank in range(1, len(samples)) if any(check(first, samples[rank]) for check in checks))
    return next(twins, None)


def _begin_alike(ours: StreamSample, theirs: StreamSample) -> bool:
    """Say whether the first batches are equal, or one field of them is, as labels are under augmentation."""
    pairs = list(zip(ours.first, theirs.first, strict=False))
    if all(own == other for own, other in pairs):
        return any(own != pairs[0][0] for own, _ in pairs) and sum(len(_keys(own)) for own, _ in pairs) > 3
    for field in range(min(len(batch) for pair in pairs for batch in pair)):
        if len(pairs) > 3 and all(own[field] == other[field] for own, other in pairs):
            rows = [key for own, _ in pairs for key in own[field]]
            runs = [tuple(rows[start : start + _PATTERN]) for start in range(len(rows) - _PATTERN + 1)]
            # Masks, positions and labels that take turns are equal for different examples too, but repeat.
            if len(runs) > _PATTERN and len(set(runs)) > 0.9 * len(runs):
                return True
    return False


def _reorder_one_set(ours: StreamSample, theirs: StreamSample) -> bool:
    """Say whether both went through the same few examples before they repeated one."""

    def until_repeat(sample: StreamSample) -> set[int]:
        seen: set[int] = set()
        for key in itertools.chain.from_iterable(map(_keys, sample.first)):
            if key in seen:
                break
            seen.add(key)
        return seen

    own, other = until_repeat(ours), until_repeat(theirs)
    return len(own & other) >= max(10, len(own) / 2)


def _cut_after_shuffling(ours: StreamSample, theirs: StreamSample) -> bool:
    """Say whether the ranks begin with different examples under one seed, but with equal ones under two."""
    differ = all(
        own != other for own, other in zip(ours.first_fingerprints, theirs.first_fingerprints, strict=False)
    )
    return differ and len(set(ours.first_fingerprints) & set(theirs.first_fingerprints)) > 1


def _overlap(ours: StreamSample, theirs: StreamSample) -> bool:
    """Say whether the ranks share far more examples than each repeats by itself.

    Sampling with replacement, and duplicates in the data, give about as many of the one as of the other.
    """
    limit = min(ours.limit, theirs.limit)
    own, other = ({key: n for key, n in sample.counts if key < limit} for sample in (ours, theirs))
    shared = len(own.keys() & other.keys())
    repeats = sum(own.values()) + sum(other.values()) - len(own) - len(other)
    return shared - repeats > 4 * math.sqrt(shared + repeats) if repeats else shared >= 8
