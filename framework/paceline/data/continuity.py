"""Checks that a resumed run's data goes on where it stopped, and warns of iterators that cannot."""

import gc
import io
import itertools
from collections.abc import Callable, Iterator, Mapping, Sized
from types import CellType, GeneratorType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from paceline import _torch
from paceline.data.fingerprints import batch_columns, fingerprint, probe, stored_columns
from paceline.data.inspection import is_bar, is_indexed, reference
from paceline.data.loading import Counted
from paceline.data.randomness import random_digest
from paceline.records.findings import INEXACT, Findings

_ROWS, _COLUMNS, _MOST_DEPTH, _MOST_REFERENTS = 16, 8, 4, 32
_MARKED = frozenset({0, 1, *(8**power for power in range(1, 12))})

_DIFFERS = (
    "The resumed run's data does not go on where it stopped: {}. So examples may be repeated or left out. "
    "Make the data alike in every attempt: sort lists of files, seed or attach your own generators, and give "
    "a stream that keeps its place state_dict and load_state_dict."
)
_SHARED = (
    "Several epochs read from one {}. A resumed script makes a new one, which starts again from its "
    "beginning, so examples are repeated. Pass it to run.batches once, and evaluate in that loop when "
    "run.due(n) is true. Or give it state_dict and load_state_dict, and pass it itself."
)
RANDOM_WORKERS = (
    "This loader's workers draw random numbers, as for augmentation, and no checkpoint holds their "
    "generators. A resumed run gets each example once, but with other random numbers. For an exact "
    "resume, use a plain DataLoader with persistent_workers=False."
)
RANDOM_AHEAD = (
    "This stream draws from a global generator ahead of its batches, as in a random batched map, or a random "
    "map before a shuffle. A resumed run may get its examples with other random numbers. For an exact "
    "resume, draw in collate_fn, or seed each example's generator by its index."
)


def draws_at_random(dataset: Any) -> bool:
    """Say whether loading an example moves a global generator, by trying that on a copy."""

    def draws(data: Any) -> bool:
        before = random_digest()
        next(iter(data)) if isinstance(data, IterableDataset) else data[0]
        return random_digest() != before

    return bool(probe(draws, dataset, seed=0))


def rows_of(source: Any) -> list[int]:
    """Return a fingerprint of each varied field of a few of a data set's examples. It loads none."""
    data = source.dataset if isinstance(source, DataLoader) else source
    if not (is_indexed(source) and isinstance(data, Sized)):
        return []
    try:
        columns = stored_columns(data, range(0, len(data), len(data) // _ROWS | 1))
    except Exception:
        return []
    return [fingerprint(column) for column in columns if len(set(column)) > 1]


def check_rows(source: Any, saved: list[int], findings: Findings) -> None:
    """Warn if no field is as it was. One may be a path on another node, or a note that training keeps."""
    if saved and (rows := rows_of(source)) and not set(rows) & set(saved):
        warn_that_data_differs(findings, "its data set holds other examples, or has them in another order")


def warn_that_data_differs(findings: Findings, cause: str) -> None:
    findings.warn(INEXACT, _DIFFERS.format(cause), "data")


class BatchMarks:
    """Keeps fingerprints of a few of a stream's batches, and compares them when a resume reads it again."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._marks: dict[int, int] = {}
        # For each marked batch, whether taking it drew from a global generator.
        self.drew: dict[int, bool] = {}
        # The number of the first batch that follows a loaded `state_dict`.
        self._first_after_loading: int | None = None

    def take(self, number: int, take: Callable[[], Counted | None]) -> Counted | None:
        """Take the batch of that number."""
        if number == self._first_after_loading:
            counted = take()
            if counted and self._marks[0] != self._marks[1] and _mark_of(counted) == self._marks[0]:
                warn_that_data_differs(self._findings, "after load_state_dict, its stream starts again")
            return counted
        if number not in _MARKED:
            return take()
        before, counted = random_digest(), take()
        self.drew[number] = before != random_digest()
        # Read again, a later batch draws other numbers, since the model's draws no longer come between.
        if counted and not (number and self.drew[number]):
            mark = _mark_of(counted)
            if self._marks.setdefault(number, mark) != mark:
                warn_that_data_differs(self._findings, f"batch {number} of its epoch is not what it was")
        return counted

    def state_dict(self) -> dict[int, int]:
        return dict(self._marks)

    def load_state_dict(self, marks: Mapping[int, int], first_read: int) -> None:
        self._marks = dict(marks)
        self._first_after_loading = first_read if first_read > 1 and {0, 1} <= marks.keys() else None


class SharedIterators:
    """Notices an iterator that several epochs read from, whose place no checkpoint holds."""

    def __init__(self) -> None:
        self.problem: str | None = None
        self._earlier: list[Callable[[], Any]] = []
        self._epochs = 0

    @property
    def is_undecided(self) -> bool:
        """Whether only the second epoch can show if the first one's iterator is shared."""
        return self._epochs == 1 and any(each() is not None for each in self._earlier)

    def begin_epoch(self, source: Any) -> None:
        found = list(_iterators_in(source, _MOST_DEPTH))
        for iterator in found:
            if any(earlier() is iterator for earlier in self._earlier) and _has_a_place(iterator):
                self.problem = _SHARED.format(type(iterator).__name__.lstrip("_"))
        self._earlier, self._epochs = list(map(reference, found)), self._epochs + 1

    def end_epoch(self, source: Any, has_run_out: bool) -> None:
        """Let go of an iterator that has run out, and so of any loader's workers that it holds."""
        if has_run_out:
            self._earlier = [each for each in self._earlier if each() is not source]


def _mark_of(counted: Counted) -> int:
    return fingerprint(list(itertools.islice(batch_columns(counted[0], _ROWS), _COLUMNS)))


def _iterators_in(value: Any, depth: int) -> Iterator[Any]:
    """Yield the iterators that cannot start again, in a source such as islice(batches, 100)."""
    inner: list[Any] = []
    if is_bar(value):
        inner = [value.iterable]
    elif isinstance(value, io.IOBase) or _torch.place_of_loader_iterator(value)[0] is not None:
        yield value
    elif isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools"):
        yield value
        inner = _variables_of(value) if isinstance(value, GeneratorType) else gc.get_referents(value)
    elif type(value) in (tuple, CellType):
        inner = gc.get_referents(value) if type(value) is CellType else [*value[:_MOST_REFERENTS]]
    for each in inner[:_MOST_REFERENTS] if depth else ():
        yield from _iterators_in(each, depth - 1)


def _variables_of(generator: Any) -> list[Any]:
    """Return what a generator holds, with the global variables that it names."""
    scope = generator.gi_frame.f_globals if generator.gi_frame else {}
    named = (scope[name] for name in generator.gi_code.co_names if name in scope)
    return [*gc.get_referents(generator), *(each for each in named if not isinstance(each, io.IOBase))]


def _has_a_place(iterator: Any) -> bool:
    """Say whether it has moved on. A generator that only draws random numbers goes on as it would have."""
    sampler, done = _torch.place_of_loader_iterator(iterator)
    if sampler is not None:
        return done > 0  # Persistent workers keep one iterator, which each epoch resets.
    if isinstance(iterator, GeneratorType):
        code, variables = iterator.gi_code, iterator.gi_frame.f_locals if iterator.gi_frame else {}
        counts = (variables.get(name) for name in code.co_varnames[code.co_argcount :])
        return any(type(each) is int for each in counts) or any(
            isinstance(each, Iterator) for each in gc.get_referents(iterator)
        )
    return not isinstance(iterator, itertools.repeat) and getattr(iterator, "readable", lambda: True)()
