"""Takes fingerprints of examples, by which ranks compare their data without sending it."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset
from xxhash import xxh3_64_intdigest

from paceline.data.batch import parts_of
from paceline.data.inspection import holds_examples, is_hugging_face

# One field's fingerprint for each example.
Column = list[int]

_MOST_ELEMENTS = 256
_MOST_PARTS = 32
_MOST_DEPTH = 4
# Fingerprints from here on stand for more than a small whole number, such as a label.
_RICH = 2**62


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
