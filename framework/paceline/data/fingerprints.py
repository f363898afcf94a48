"""Reads the start of a source and takes fingerprints of it, by which ranks compare their data."""

import copy
import inspect
import itertools
import logging
import os
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset
from xxhash import xxh3_64_intdigest

from paceline.data.batch import parts_of, tensors_of
from paceline.data.inspection import holds_examples, index_sampler, is_hugging_face
from paceline.data.randomness import generators_kept, seed_host
from paceline.settings import MiB

log = logging.getLogger(__name__)

T = TypeVar("T")

MOST_INDICES = 2**15
_EXAMPLES = 8
_MOST_ITEMS = 4096
_MOST_TWIN_DEPTH = 6
_MOST_BYTES = 64 * MiB
_MOST_SEEDS, _MOST_S = 256, 0.2

# One field's fingerprint for each example.
Column = list[int]

_MOST_ELEMENTS = 256
_MOST_PARTS = 32
_MOST_DEPTH = 4
# Fingerprints from here on stand for more than a small whole number, such as a label.
_RICH = 2**62


def probe(read: Callable[[Any], T], subject: Any, seed: int | None) -> T | None:
    """Return `read` of a copy of the subject, or None if that fails. A `seed` is given to every generator."""
    is_on_gpu = torch.cuda.is_initialized()
    with generators_kept(torch.device("cuda" if is_on_gpu else "cpu"), ()):
        try:
            if seed is not None:
                seed_host(seed)
            return read(_twin(subject, seed, {}, _MOST_TWIN_DEPTH))
        except Exception as error:
            # It may work only in a loader's worker. A real fault comes again when the data is read.
            log.debug("A %s cannot be read on trial: %r", type(subject).__name__, error)
            return None


def drawn_indices(loader: DataLoader[Any], seed: int | None) -> Column | None:
    """Return the first indices that the loader's sampler gives."""

    def read(sampler: Any) -> Column:
        indices = sampler if loader.batch_sampler is None else itertools.chain.from_iterable(sampler)
        first = itertools.islice(indices, MOST_INDICES)
        return [index if type(index) is int else fingerprint(index) for index in first]

    return probe(read, index_sampler(loader), seed)


def loaded_columns(dataset: Any) -> list[Column]:
    """Return the fields of a few examples, except those that come out differently under another seed."""

    def read(data: Any) -> list[Column]:
        examples = (data[row] for row in range(min(len(data), _EXAMPLES)))
        fields = ([fingerprint(part) for part in list(parts_of(each)) or [each]] for each in examples)
        return [list(column) for column in zip(*fields, strict=True)]

    first, second = (probe(read, dataset, seed) or [] for seed in (0, 1))
    return [ours if ours == theirs else [] for ours, theirs in zip(first, second, strict=False)]


def seeded_examples(dataset: Any) -> Column | None:
    """Return a few examples, by their tensors if they have any, augmented alike on every rank."""

    def read(data: Any) -> Column:
        examples = (data[row] for row in range(min(len(data), _EXAMPLES)))
        return [fingerprint([*tensors_of(each)] or each) for each in examples]

    return probe(read, dataset, seed=0)


def first_examples(stream: Any) -> Column | None:
    return probe(lambda twin: list(map(fingerprint, itertools.islice(twin, _EXAMPLES))), stream, seed=0)


def first_fingerprints(stream: Any) -> Column:
    """Return the example with which a stream begins under the seeds 0, 1 and so on, for a moment."""
    found: Column = []
    end_s = time.perf_counter() + _MOST_S
    while len(found) < _MOST_SEEDS and time.perf_counter() < end_s:
        if (key := probe(lambda twin: fingerprint(next(iter(twin))), stream, len(found))) is None:
            break
        found.append(key)
    return found


def _twin(value: Any, seed: int | None, memo: dict[int, Any], depth: int) -> Any:
    """Copy all that reading may change, such as generators, counters and lists of indices, but no data."""
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, torch.Generator | random.Random | np.random.Generator | np.random.RandomState):
        return copy.deepcopy(value) if seed is None else _seeded_like(value, seed)
    if isinstance(value, torch.Tensor | np.ndarray):
        is_whole = type(value) in (torch.Tensor, np.ndarray) and str(value.dtype).endswith(("int32", "int64"))
        is_indices = (
            is_whole and str(value.device) == "cpu" and value.ndim <= 2 and value.nbytes < _MOST_BYTES
        )
        return (value.clone() if isinstance(value, torch.Tensor) else value.copy()) if is_indices else value
    cells = value.__closure__ or () if inspect.isfunction(value) else ()
    if isinstance(value, Iterator) or any(isinstance(cell.cell_contents, Iterator) for cell in cells):
        raise TypeError("An iterator cannot be read twice.")
    if is_hugging_face(value, "IterableDataset"):
        return copy.copy(value)
    is_shared = inspect.isroutine(value) or inspect.ismodule(value) or isinstance(value, type)
    if is_shared or not depth or is_hugging_face(value, "Dataset") or isinstance(value, torch.nn.Module):
        return value
    if type(value) in (list, tuple):
        is_flat = len(value) > _MOST_ITEMS and type(value[0]) is not list
        return type(value)(value if is_flat else (_twin(item, seed, memo, depth - 1) for item in value))
    if hasattr(value, "__del__"):
        raise TypeError("A copy would close what the original holds, such as a connection.")
    if not (hasattr(value, "__dict__") or hasattr(value, "__len__")):
        return value
    twin = memo[id(value)] = copy.copy(value)
    fields = twin if isinstance(twin, dict) else getattr(twin, "__dict__", {})
    if twin is not value and len(fields) <= _MOST_ITEMS:
        for name, field in list(fields.items()):
            fields[name] = _twin(field, seed, memo, depth - 1)
    return twin


def _seeded_like(generator: Any, seed: int) -> Any:
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).manual_seed(seed)
    if isinstance(generator, np.random.Generator):
        return np.random.default_rng(seed)
    return type(generator)(seed)


def fingerprint(value: Any, depth: int = _MOST_DEPTH) -> int:
    """Return a number that is the same on all ranks for equal values, or 0 for what cannot be read."""
    if (array := _on_host(value)) is not None:
        return _of_rows(array[None])[0]
    if isinstance(value, int):
        return value % _RICH
    if isinstance(value, bytes):
        return _of_bytes(value)
    if isinstance(value, str | float | range | os.PathLike):
        return _of_bytes(repr(value).encode())
    inner = value.tolist() if isinstance(value, np.ndarray) else value
    parts = itertools.islice(parts_of(inner) if depth else (), _MOST_ELEMENTS)
    keys = [fingerprint(part, depth - 1) for part in parts]
    return _of_bytes(repr(keys).encode()) if any(keys) else 0


def is_rich(column: Column) -> bool:
    return any(key >= _RICH for key in column)


def batch_columns(batch: Any, most: int) -> Iterator[Column]:
    """Yield the first rows of each field of a batch. Tensors on a GPU are left out, to spare the wait."""
    if (array := _on_host(batch)) is not None:
        if array.ndim:
            yield _of_rows(array[:most])
    elif isinstance(batch, list | tuple) and batch and _are_plain(batch):
        yield [fingerprint(item) for item in batch[:most]]
    else:
        for part in itertools.islice(parts_of(batch), _MOST_PARTS):
            yield from batch_columns(part, most)


def stored_columns(data: Any, rows: Sequence[int], depth: int = _MOST_DEPTH) -> list[Column]:
    """Return those rows of all that a data set stores for each example, such as tensors or file names.

    No example is loaded, so the data set draws no random number, and augmentation hides nothing.
    """
    if type(data) in (list, tuple, range):
        return [[fingerprint(data[row]) for row in rows]]
    if isinstance(data, torch.Tensor | np.ndarray):
        picked = data[list(rows)].cpu() if isinstance(data, torch.Tensor) and data.is_cuda else None
        return [[fingerprint(item) for item in ((data[row] for row in rows) if picked is None else picked)]]
    if isinstance(data, Subset):
        indices = [int(data.indices[row]) for row in rows]
        return [indices, *stored_columns(data.dataset, indices, depth)]
    if isinstance(data, ConcatDataset):
        starts = [0, *data.cumulative_sizes]
        parts = np.searchsorted(starts, rows, side="right") - 1
        found = [
            stored_columns(data.datasets[part], [row - starts[part]], depth)
            for part, row in zip(parts, rows, strict=True)
        ]
        return [[fingerprint(each) for each in found]] if all(found) else []
    if is_hugging_face(data, "Dataset"):
        # As a table, no image is decoded and no transform runs.
        table = data.with_format("arrow")[list(rows)]
        return [list(map(fingerprint, column)) for column in table.to_pydict().values()]
    if hasattr(data, "iloc"):
        return stored_columns(data.iloc[list(rows)].to_numpy(), range(len(rows)))
    fields = [field for field in _fields(data) if _length(field) == len(data)] if depth else []
    return [column for field in fields for column in stored_columns(field, rows, depth - 1)]


def _fields(data: Any) -> Iterator[Any]:
    """Yield a data set's attributes, with the items of those that are a dict or a tuple of columns."""
    for value in getattr(data, "__dict__", {}).values():
        if isinstance(value, Mapping):
            # A dict by index, or a list with gaps, is a cache that each rank fills with what it has read.
            yield from (value[key] for key in itertools.islice(value, _MOST_PARTS) if isinstance(key, str))
        elif type(value) is tuple and value and all(_length(item) == len(data) for item in value):
            yield from value
        elif not (type(value) is list and any(item is None for item in value[:1024])):
            yield value


def _length(value: Any) -> int | None:
    try:
        return len(value) if holds_examples(value) and not isinstance(value, str | bytes) else None
    except (TypeError, ValueError, RuntimeError):
        return None


def _are_plain(items: Sequence[Any]) -> bool:
    first = items[0][0] if type(items[0]) is list and items[0] else items[0]
    return isinstance(first, str | int | float) and all(type(item) is type(items[0]) for item in items)


def _on_host(value: Any) -> Any:
    """Return an array that shares a plain host tensor's memory, or None."""
    if isinstance(value, np.ndarray | np.generic):
        return None if value.dtype.hasobject else np.asarray(value)
    if not isinstance(value, torch.Tensor) or not value.is_cpu:
        return None
    try:
        # Tensor.numpy would forbid resizing the tensor from then on.
        plain = value.detach()
        return np.from_dlpack(plain.view(torch.int16) if plain.dtype is torch.bfloat16 else plain)
    except (BufferError, TypeError, RuntimeError):
        return None


def _of_rows(array: Any) -> Column:
    if not array.size:
        return [0] * len(array)
    if array.ndim == 1 and array.dtype.kind in "iub":
        return [number % _RICH for number in array.tolist()]
    if array.ndim > 2:
        # Flattening may copy, so images are thinned out first.
        array = array[:, *(slice(None, None, size // 16 | 1) for size in array.shape[1:])]
    rows = array.reshape(len(array), -1)
    data = rows[:, :: rows.shape[1] // _MOST_ELEMENTS | 1].tobytes()
    size = len(data) // len(rows)
    return [_of_bytes(data[start : start + size]) for start in range(0, len(data), size)]


def _of_bytes(data: bytes) -> int:
    return xxh3_64_intdigest(data) | _RICH
