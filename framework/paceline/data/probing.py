"""Reads the start of a sampler or a data set, and leaves it and every random generator unchanged."""

import copy
import inspect
import itertools
import logging
import random
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader

from paceline.data.batch import parts_of, tensors_of
from paceline.data.fingerprints import Column, fingerprint
from paceline.data.inspection import index_sampler, is_hugging_face
from paceline.data.randomness import generators_kept, seed_host
from paceline.settings import MiB

log = logging.getLogger(__name__)

T = TypeVar("T")

MOST_INDICES = 2**15
_EXAMPLES = 8
_MOST_ITEMS = 4096
_MOST_DEPTH = 6
_MOST_BYTES = 64 * MiB
_MOST_SEEDS, _MOST_S = 256, 0.2


def probe(read: Callable[[Any], T], subject: Any, seed: int | None) -> T | None:
    """Return `read` of a copy of the subject, or None if that fails. A `seed` is given to every generator."""
    is_on_gpu = torch.cuda.is_initialized()
    with generators_kept(torch.device("cuda" if is_on_gpu else "cpu"), ()):
        try:
            if seed is not None:
                seed_host(seed)
            return read(_twin(subject, seed, {}, _MOST_DEPTH))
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
