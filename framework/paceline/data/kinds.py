"""Telling the kinds of source apart, and refusing what is none."""

import os
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from paceline.data.loaders import plain_batching, sharding_sampler
from paceline.errors import PacelineError

Collate = Callable[[list[Any]], Any] | None


def count_source(source: Any) -> int | None:
    """The examples in a source that Paceline shards."""
    if is_stream(source):
        return None
    if isinstance(source, DataLoader):
        plain = plain_batching(source)
        source = source.dataset if plain is None else plain.sampler
    return len(source) if isinstance(source, Sized) else None


def check_source(source: Any, collate: Collate) -> None:
    if isinstance(source, str | os.PathLike) or not (isinstance(source, Iterable) or holds_examples(source)):
        raise PacelineError(
            f"A {type(source).__name__} is not a source of batches. "
            "Pass a data set, a DataLoader or an iterable of batches."
        )
    by_name = isinstance(source, Mapping) and source and 0 not in source
    if by_name or (isinstance(source, tuple) and _are_columns(source)):
        raise PacelineError(
            f"This {type(source).__name__} holds columns, or splits, and not examples. Pass one split, or "
            "TensorDataset(inputs, targets). If its items are the examples, pass them as a list."
        )
    if collate and not (isinstance(source, IterableDataset) or holds_examples(source)):
        raise PacelineError(
            f"collate_fn has no effect on a {type(source).__name__}, which already yields batches. "
            "Collate there, or pass the data set itself."
        )


def _are_columns(items: tuple[Any, ...]) -> bool:
    lengths = {item.shape[0] if getattr(item, "shape", ()) else 0 for item in items}
    return len(lengths) == 1 and 0 < len(items) < lengths.pop() and len(items) <= 4


def holds_examples(source: Any) -> bool:
    return hasattr(source, "__len__") and hasattr(source, "__getitem__")


def is_indexed_loader(source: Any) -> bool:
    return isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset)


def is_stream(source: Any) -> bool:
    if isinstance(source, DataLoader):
        return isinstance(source.dataset, IterableDataset) or sharding_sampler(source) is not None
    return isinstance(source, IterableDataset) or not holds_examples(source)


def batch_size_of(source: Any) -> int | None:
    return getattr(source.batch_sampler, "batch_size", None) if isinstance(source, DataLoader) else None
