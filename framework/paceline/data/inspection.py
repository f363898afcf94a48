"""Tells the kinds of source apart, finds a DataLoader's samplers, and refuses what is no source."""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from paceline.errors import PacelineError

# The script's own function that returns a batch's number of examples.
Count = Callable[[Any], int] | None
Collate = Callable[[list[Any]], Any] | None


_SIGNS_OF_SHARDING = ("num_replicas", "world_size", "num_processes")


def count_source(source: Any) -> int | None:
    """Return the number of examples in a source that Paceline shards."""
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


def is_indexed(source: Any) -> bool:
    """Say whether the source is a data set whose examples are fetched by index, or a loader over one."""
    return is_indexed_loader(source) or (holds_examples(source) and not isinstance(source, IterableDataset))


def is_bar(source: Any) -> bool:
    return isinstance(source, getattr(sys.modules.get("tqdm"), "tqdm", ()))


def is_hugging_face(value: Any, kind: str) -> bool:
    """Say whether the value is of that class of `datasets`, without importing the library."""
    return isinstance(value, getattr(sys.modules.get("datasets"), kind, ()))


def is_stream(source: Any) -> bool:
    """Say whether the source seems to yield this rank's own data. `Comparer` finds out if a sampler does."""
    if isinstance(source, DataLoader):
        return isinstance(source.dataset, IterableDataset) or sharding_sampler(source) is not None
    return isinstance(source, IterableDataset) or not holds_examples(source)


def batch_size_of(source: Any) -> int | None:
    return getattr(source.batch_sampler, "batch_size", None) if isinstance(source, DataLoader) else None


def index_sampler(loader: DataLoader[Any]) -> Any:
    """Return what yields one item for each batch: a list of indices, or one index if batch_size is None."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def plain_batching(loader: DataLoader[Any]) -> BatchSampler | None:
    return loader.batch_sampler if type(loader.batch_sampler) is BatchSampler else None


def ordering_sampler(loader: DataLoader[Any]) -> Any:
    """Return the sampler of single examples if the loader batches plainly, and else its `index_sampler`."""
    return index_sampler(loader) if (plain := plain_batching(loader)) is None else plain.sampler


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    outer = index_sampler(loader)
    return [outer, getattr(outer, "sampler", None), getattr(outer, "batch_sampler", None)]


def generators_of(source: Any) -> list[torch.Generator]:
    holders = [source, *samplers_of(source)] if isinstance(source, DataLoader) else []
    found = [getattr(holder, "generator", None) for holder in holders]
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def state_holder(source: Any, has_workers: bool) -> Any:
    """Return the object that knows a stream's place. Workers read copies, so our data set stands still."""
    dataset = source.dataset if isinstance(source, DataLoader) else source
    if isinstance(dataset, IterableDataset):
        holders = [source] * (source is not dataset) + [dataset] * (not has_workers)
    else:
        holders = [source]
    return next((h for h in holders if hasattr(h, "state_dict") and hasattr(h, "load_state_dict")), None)


def listed_indices(loader: DataLoader[Any]) -> list[int] | None:
    """Return the examples that a sampler such as SubsetRandomSampler was given, sorted."""
    for sampler in samplers_of(loader):
        indices = getattr(sampler, "indices", sampler)
        if isinstance(indices, list | tuple | range) or hasattr(indices, "tolist"):
            with contextlib.suppress(TypeError, ValueError):
                return sorted(map(int, indices.tolist() if hasattr(indices, "tolist") else indices))
    return None


def sharding_sampler(loader: DataLoader[Any]) -> Any:
    """Return the loader's sampler that seems to shard. This serves until the ranks have compared theirs."""
    for sampler in samplers_of(loader):
        knows_ranks = any(hasattr(sampler, name) for name in _SIGNS_OF_SHARDING)
        if hasattr(sampler, "rank") or (knows_ranks and not _lists_all(loader)):
            return sampler
    return None


def _lists_all(loader: DataLoader[Any]) -> bool:
    plain, data = plain_batching(loader), loader.dataset
    sampler = None if plain is None else plain.sampler
    return isinstance(sampler, Sized) and isinstance(data, Sized) and len(sampler) == len(data)


def reference(part: Any) -> Callable[[], Any]:
    """Refer to a part without keeping a data set alive that the script has dropped."""
    try:
        return weakref.ref(part)
    except TypeError:
        return lambda: part
