"""Finds out whether the ranks hold one data set, or each its own part, by comparing what they would get."""

import itertools
import logging
import math
import random
import weakref
from collections.abc import Callable, Sequence, Sized
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, Subset, WeightedRandomSampler

from paceline.data.fingerprints import (
    MOST_INDICES,
    Column,
    drawn_indices,
    fingerprint,
    is_rich,
    loaded_columns,
    seeded_examples,
    stored_columns,
)
from paceline.data.inspection import (
    batch_size_of,
    is_indexed,
    is_stream,
    listed_indices,
    plain_batching,
    sharding_sampler,
)
from paceline.distributed.agreement import digest
from paceline.records.findings import Findings

log = logging.getLogger(__name__)

# Returns every shard's value. All ranks call it equally often, whatever their sources are.
AllGather = Callable[[Any], list[Any]]

_ROWS_EACH_EPOCH, _ROWS_ONCE = 16, 2048
# Shards may share this much, as padding or by nature.
_SLACK = 0.1
_MOST_VERDICTS = 64
_SAME, _DISJOINT, _MIXED = "same", "disjoint", "mixed"

_AFTER_ATTACH = "Random generators differ between the ranks after run.attach"
_MESSAGES = {
    "split": (
        f"The ranks have different random splits of a data set. {_AFTER_ATTACH}. Each split that is given to "
        "run.batches or run.evaluate takes rank 0's examples, but other uses of it may mix training and "
        "held-out data. Split before run.attach, or pass generator=torch.Generator().manual_seed(0)."
    ),
    "mixed": (
        "The ranks' data sets are neither the same nor separate parts, so some examples are used twice and "
        f"others never, and held-out ones may be trained on. {_AFTER_ATTACH}. Make, split and shuffle the "
        "data before it, and sort lists of files."
    ),
    "cut twice": (
        "Each rank has its own data set, and its sampler takes only a share of that, so the other examples "
        "are never used. Remove the sampler, or give every rank the whole data set."
    ),
    "samplers": (
        "The ranks' samplers list some of the same examples, so those are used more than once in an epoch. "
        f"{_AFTER_ATTACH}. Choose and shuffle the indices with a generator that has one seed on all ranks, "
        "or give every rank the same sampler, and Paceline shards it."
    ),
}


class _Outline(NamedTuple):
    """What a rank tells of its source at the start of each epoch."""

    length: int | None
    batch_size: int | None
    rows: bytes
    is_new: bool


class Comparer:
    """Tells whether a data set or its DataLoader already gives each rank examples of its own.

    A few stored rows are compared in each epoch. The rest is done only for a source that is new or changed.
    """

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._verdicts: dict[tuple[object, ...], tuple[Any, bool]] = {}
        # The data sets of which the ranks have made different random splits.
        self._split_apart: set[bytes] = set()
        self._with_own_data: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()

    def is_own(self, source: Any, is_wrapped: bool, all_gather: AllGather) -> bool:
        """Say whether the source gives this rank's own data. All ranks call it together."""
        data = source.dataset if isinstance(source, DataLoader) else source
        length = len(data) if is_indexed(source) and isinstance(data, Sized) else None
        rows = digest(_columns(data, range(0, length, length // _ROWS_EACH_EPOCH | 1)) if length else None)
        key = (id(source), id(data), type(getattr(source, "sampler", None)), length, rows, is_wrapped)
        # A new object may take the id of one that is gone. A list's rows say all about it.
        owner = weakref.ref(source) if hasattr(source, "__weakref__") else None
        is_new = key not in self._verdicts or self._verdicts[key][0] is not owner
        outlines = all_gather(_Outline(length, batch_size_of(source), rows, is_new))
        if any(outline.length is None for outline in outlines):
            return is_stream(source)
        if any(outline.is_new for outline in outlines):
            self._verdicts = dict(list(self._verdicts.items())[-_MOST_VERDICTS:])
            self._verdicts[key] = owner, self._compare(source, data, outlines, is_wrapped, all_gather)
        return self._verdicts[key][1]

    def has_own_data(self, loader: DataLoader[Any]) -> bool:
        """Say whether the loader's data set, and not just its sampler, was found to be this rank's own."""
        return loader in self._with_own_data

    def _compare(
        self, source: Any, data: Any, outlines: list[_Outline], is_wrapped: bool, all_gather: AllGather
    ) -> bool:
        relation = self._relate_data(data, outlines, all_gather)
        samples_own, problem = _compare_samplers(source, len(data), all_gather)
        # The ranks cannot share out such sources. A bare one is refused for it.
        are_unlike = len({(outline.length, outline.batch_size) for outline in outlines}) > 1
        if relation == _DISJOINT:
            if isinstance(source, DataLoader):
                self._with_own_data.add(source)
            if samples_own and sharding_sampler(source) is not None and _takes_a_share(source):
                self._warn("cut twice")
            return True
        if relation == _MIXED and (samples_own or is_wrapped or not are_unlike):
            self._warn("mixed")
        elif problem:
            self._warn(problem)
        return samples_own or (is_wrapped and are_unlike)

    def _relate_data(self, data: Any, outlines: list[_Outline], all_gather: AllGather) -> str:
        lengths = [outline.length or 0 for outline in outlines]
        if len({(outline.length, outline.rows) for outline in outlines}) == 1:
            return _relate_loaded(data, lengths, all_gather)
        # Samples of this size from two orders of one set have some 64 examples in common.
        size = max(_ROWS_ONCE, 8 * math.isqrt(len(data)))
        rows = sorted(random.Random(0).sample(range(len(data)), min(len(data), size)))
        columns = all_gather(_columns(data, rows))
        if not any(columns):
            return _relate_loaded(data, lengths, all_gather)
        relation = _relate([own for own in columns if own and own[0]], max(lengths))
        if relation == _SAME and len(set(lengths)) > 1:
            return _MIXED
        if relation == _SAME or self._follow_first_split(data, relation, all_gather):
            return _SAME
        # Copies of one data set in a folder on each node store different paths.
        is_copy = relation == _DISJOINT and len(set(lengths)) == 1 and _load_alike(data, all_gather)
        return _SAME if is_copy else relation

    def _follow_first_split(self, data: Any, relation: str, all_gather: AllGather) -> bool:
        """Give rank 0's indices to random subsets of one data set that overlap, and say whether it did."""
        whole = None
        if isinstance(data, Subset) and isinstance(data.dataset, Sized):
            indices, size = list(map(int, data.indices)), len(data.dataset)
            if indices != sorted(indices) or len(indices) < 4:
                whole = digest((size, _columns(data.dataset, range(0, size, size // _ROWS_EACH_EPOCH | 1))))
        splits = set(all_gather((whole, len(data))))
        # A small held-out split may be disjoint by chance.
        if whole is None or len(splits) > 1 or (relation == _DISJOINT and whole not in self._split_apart):
            return False
        self._split_apart.add(whole)
        data.indices = all_gather(indices)[0]
        self._warn("split")
        return True

    def _warn(self, problem: str) -> None:
        kind = "duplicate_examples" if problem == "samplers" else "data_differs"
        self._findings.warn(kind, _MESSAGES[problem], problem, on_all_ranks=True)


def _takes_a_share(loader: DataLoader[Any]) -> bool:
    plain = plain_batching(loader)
    sampler, data = None if plain is None else plain.sampler, loader.dataset
    return isinstance(sampler, Sized) and isinstance(data, Sized) and len(sampler) <= (len(data) + 1) // 2 > 1


def _columns(data: Any, rows: Sequence[int]) -> list[Column]:
    try:
        return stored_columns(data, rows)
    except Exception as error:
        log.debug("The rows of a %s cannot be read: %r", type(data).__name__, error)
        return []


def _relate(columns_by_rank: list[list[Column]], length: int) -> str:
    """Judge by the columns that tell examples apart. Labels and other small numbers count only if alone."""
    fields = [each for each in zip(*columns_by_rank, strict=False) if all(each)]
    varied = [each for each in fields if all(_is_varied(own, share=0.5) for own in each)]
    if not varied:
        # Few values repeat here, so only having none in common says something.
        are_apart = (len(set().union(*each)) == sum(len(set(own)) for own in each) for each in fields)
        return _DISJOINT if any(are_apart) else _MIXED
    # Beside examples that agree row by row, each rank may keep notes of its own, such as their losses.
    if all(map(_are_equal, varied)) or any(_are_equal(each) and _is_content(each[0]) for each in varied):
        return _SAME
    telling = [each for each in varied if is_rich(each[0])] or varied
    shared = [each for each in telling if not _are_disjoint(each, length)]
    is_unique = any(all(map(_is_varied, each)) for each in shared)
    return _MIXED if is_unique or len(shared) == len(telling) else _DISJOINT


def _load_alike(data: Any, all_gather: AllGather) -> bool:
    """Say whether the ranks load the same first examples, and those differ from each other."""
    first, *others = all_gather(seeded_examples(data))
    return bool(first) and len(set(first)) > 1 and all(other == first for other in others)


def _are_equal(values: Sequence[Any]) -> bool:
    return values.count(values[0]) == len(values)


def _relate_loaded(data: Any, lengths: list[int], all_gather: AllGather) -> str:
    """Load a few examples, if the data sets store the same but differ in a setting, such as a rank."""
    settings = getattr(data, "__dict__", {}).values()
    own = fingerprint([value for value in settings if not isinstance(value, list | dict)])
    if len(set(all_gather(own))) == 1 == len(set(lengths)):
        return _SAME
    columns = all_gather(loaded_columns(data))
    # Equal labels show equal examples, even if each rank has its own seed for their augmentation.
    if any(len(set(each[0])) > 1 and _are_equal(each) for each in zip(*columns, strict=False)):
        return _SAME
    # A constant field may only name the rank.
    varied: list[list[Column]] = [[each if len(set(each)) > 1 else [] for each in own] for own in columns]
    return _DISJOINT if _relate(varied, length=1) == _DISJOINT else _SAME


def _compare_samplers(source: Any, length: int, all_gather: AllGather) -> tuple[bool, str | None]:
    """Say whether the samplers give each rank its own examples, and name any problem with them."""
    is_loader = isinstance(source, DataLoader)
    plain = plain_batching(source) if is_loader else None
    is_stock = plain is not None and type(plain.sampler) in (
        SequentialSampler,
        RandomSampler,
        WeightedRandomSampler,
    )
    if any(all_gather(is_stock or not is_loader)):
        return is_stream(source), None
    # Seeded alike, samplers differ only by design. As they are, they show what the epoch will get.
    own = drawn_indices(source, 0), drawn_indices(source, None), digest(listed_indices(source))
    seeded, actual, lists, marks = zip(*all_gather((*own, is_stream(source))), strict=True)
    is_meant = any(marks) or len(set(lists)) > 1
    if None in seeded or None in actual:
        return is_meant, None
    # Sampling with replacement, or repeated augmentation, repeats examples on purpose.
    overlaps = length >= len(actual) and all(map(_is_varied, actual)) and not _are_disjoint(actual, length)
    examples = [set(indices) for indices in seeded]
    is_whole = len(set().union(*examples)) >= (1 - _SLACK) * min(length, MOST_INDICES)
    if _are_equal(examples):
        is_own = is_meant and not (is_whole and _is_varied(seeded[0]))
    else:
        is_steady = examples == [set(indices) for indices in actual]
        is_cut = len(seeded[0]) == MOST_INDICES
        is_own = is_meant or (_are_disjoint(seeded, length) and (is_steady or (is_whole and not is_cut)))
    return is_own, "samplers" if is_own and overlaps else None


def _is_content(column: Column) -> bool:
    return is_rich(column) and _is_varied(column)


def _is_varied(column: Column, share: float = 1 - _SLACK) -> bool:
    return bool(column) and len(set(column)) >= share * len(column)


def _are_disjoint(columns: Sequence[Column], length: int) -> bool:
    """Say whether samples of up to `length` examples share no more than padding and chance explain."""
    sets = [set(column) for column in columns]
    total, longest = sum(map(len, sets)), max(map(len, sets))
    shared = total - len(set(itertools.chain(*sets)))
    padding = len(sets) - 1 if longest > 1 and sets.count(sets[0]) == 1 else 0
    # A small sample shows only its share of an overlap.
    seen = min(longest / length, 1) if longest >= _ROWS_ONCE * (1 - _SLACK) else 1
    return shared <= max(padding, _SLACK / 2 * total * seen)
