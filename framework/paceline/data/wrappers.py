"""Unwraps and splits other libraries' sources: a loader inside a tqdm bar, and a Hugging Face stream."""

import copy
import importlib
import sys
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader

from paceline.data.comparison import AllGather
from paceline.data.epochs import layers_of
from paceline.data.fingerprints import first_examples
from paceline.data.inspection import is_bar, is_hugging_face, state_holder
from paceline.data.loading import Counted
from paceline.distributed.topology import DataShard


def without_bar(source: Any) -> Any:
    """Return the DataLoader inside a tqdm bar, or else the source."""
    inner = source.iterable if is_bar(source) else None
    return inner if isinstance(inner, DataLoader) else source


def advancing(bar: Any, batches: Iterator[Counted], total: int | None, done: int = 0) -> Iterator[Counted]:
    """Move a bar whose loader is read for it, as iterating over the bar would."""
    bar.total = total or bar.total
    bar.update(done)
    try:
        for counted in batches:
            held, counted = [counted], (None, 0)
            yield held.pop()
            bar.update()
    finally:
        bar.close()


def loses_examples(source: Any) -> bool:
    """Say whether the source has a Hugging Face shuffle buffer, which its `state_dict` leaves out."""
    return any(map(_has_shuffle_buffer, _hugging_face_streams(source)))


def forget_loaded_place(source: Any) -> None:
    """Keep a Hugging Face stream from going back to a loaded state each time that it starts."""
    for stream in _hugging_face_streams(source):
        stream.load_state_dict({})


def starts_afresh(value: Any) -> bool:
    """Say whether its `state_dict` is a place in one epoch, from which the next must not start."""
    stateful_loader = getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", ())
    return isinstance(value, stateful_loader) or is_hugging_face(value, "IterableDataset")


def lasting_holder(holder: Any) -> Any:
    """Return the part of a stateful source whose state carries on from one epoch to the next, if any does."""
    if not starts_afresh(holder):
        return holder
    has_own_data = isinstance(holder, DataLoader) and not holder.num_workers
    return lasting_holder(state_holder(holder.dataset, has_workers=False)) if has_own_data else None


def _hugging_face_streams(source: Any) -> list[Any]:
    return [each for each in layers_of(source) if is_hugging_face(each, "IterableDataset")]


def _has_shuffle_buffer(stage: Any) -> bool:
    if isinstance(stage, list | tuple):
        return any(map(_has_shuffle_buffer, stage))
    inner = (value for name, value in getattr(stage, "__dict__", {}).items() if "ex_iterable" in name)
    return "BufferShuffled" in type(stage).__name__ or any(map(_has_shuffle_buffer, inner))


class StreamSplitter:
    """Splits a Hugging Face stream with `split_dataset_by_node`, if it begins alike on all ranks."""

    def __init__(self, shard: DataShard) -> None:
        self._shard = shard
        # For each source that was compared, this rank's part, or None if the script has split it.
        self._parts: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def own_part(self, source: Any, all_gather: AllGather) -> Any:
        """Return what this rank reads in place of the source. All ranks call it together."""
        if self._shard.shards == 1:
            return source
        stream = _stream_of(source)
        is_stream = is_hugging_face(stream, "IterableDataset")
        are_streams, are_known = zip(
            *all_gather((is_stream, is_stream and source in self._parts)), strict=True
        )
        if not all(are_streams):
            return source
        if not all(are_known):
            beginnings = all_gather(first_examples(stream))
            first = beginnings[0]
            is_whole = first and len(set(first)) > 1 and beginnings.count(first) == len(beginnings)
            self._parts[source] = self._split(source) if is_whole else None
        if (part := self._parts[source]) is None:
            return source
        _stream_of(part).set_epoch(stream.epoch)
        return part

    def _split(self, source: Any) -> Any:
        split = importlib.import_module("datasets.distributed").split_dataset_by_node
        part = split(_stream_of(source), *self._shard)
        if not isinstance(source, DataLoader):
            return part
        loader = copy.copy(source)
        vars(loader).update(dataset=part, _iterator=None)
        return loader


def _stream_of(source: Any) -> Any:
    return source.dataset if isinstance(source, DataLoader) else source
