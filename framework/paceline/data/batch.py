"""Batches of any nesting: tuples, lists, dicts, dataclasses and Hugging Face encodings."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_WORKERS_MARK = "_paceline_from_worker"


def copy_in_order(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue a host tensor's copy on the current stream. From pageable memory it could wait for the GPU."""
    return _pin_tensor(tensor).to(device, non_blocking=True)


def to_device(
    batch: Any, device: torch.device, copy_tensor: Callable[[Tensor, torch.device], Tensor] = copy_in_order
) -> Any:
    """Return the batch on a GPU. `copy_tensor` moves each of its tensors that is on the host."""
    if isinstance(batch, Tensor):
        return copy_tensor(batch, device) if batch.device.type == "cpu" else batch.to(device)
    if isinstance(batch, PackedSequence) and batch.data.device.type == "cpu":
        pinned: Any = batch.pin_memory()  # Its annotations lack this form of `to`.
        return pinned.to(device, non_blocking=True)
    if _moves_itself(batch):
        return batch.to(device)
    return map_parts(lambda part: to_device(part, device, copy_tensor), batch)


def pin(batch: Any) -> Any:
    """Return a loading worker's batch, with the tensors that `to_device` would copy in pinned memory."""
    if not isinstance(batch, Tensor):
        return batch if _moves_itself(batch) else map_parts(pin, batch)
    if batch.device.type == "cpu":
        batch = _pin_tensor(batch)
        vars(batch)[_WORKERS_MARK] = True
    return batch


def is_from_worker(tensor: Tensor) -> bool:
    """Tell whether `pin` returned the tensor, which is then no buffer of the user's."""
    return _WORKERS_MARK in vars(tensor)


def count_examples(batch: Any) -> int | None:
    """The length of the batch's first tensor or array, or else of its first list of plain values."""
    if isinstance(batch, PackedSequence):
        return int(batch.batch_sizes[0])
    if hasattr(batch, "shape"):
        return int(batch.shape[0]) if len(batch.shape) else None
    if is_uncollated(batch):
        return len(batch)
    if listed := count_listed(batch):
        return listed
    for part in parts_of(batch):
        count = count_examples(part)
        if count is not None:
            return count
    return len(batch) if isinstance(batch, list) and batch else None


def is_uncollated(batch: Any) -> bool:
    """Whether it lists single examples, such as (image, label). Two records may be views of a whole batch."""
    if type(batch) not in (list, tuple) or len(batch) < 3 or isinstance(batch[0], Tensor | PackedSequence):
        return False
    kinds = (list(map(kind_of, parts_of(record))) for record in batch)
    first = next(kinds)
    # The items of one field, such as sequences, are alike, and a record's fields are not.
    return len(set(first)) > 1 and all(each == first for each in kinds) and any(map(_is_one_example, batch))


def _is_one_example(record: Any) -> bool:
    """Two of a whole batch's fields would be equally long. Collated strings are a tuple."""
    fields = [part for part in parts_of(record) if part is not None]
    counts = (count_examples(list(field) if type(field) is tuple else field) for field in fields)
    lengths = [count for count in counts if count is not None]
    return len(fields) > 1 and len(set(lengths)) == len(lengths)


def count_listed(batch: Any) -> int | None:
    """The examples of a batch whose fields list each one's own tensors, such as images and their boxes.

    Stacked tensors would agree in their first dimension, and the items of a list of fields would differ.
    """
    lists = [part for part in parts_of(batch) if type(part) in (list, tuple)]
    if not lists or any(len(set(map(kind_of, each))) != 1 for each in lists):
        return None
    stacked = [part for part in parts_of(batch) if isinstance(part, Tensor) and part.ndim]
    lengths = {*map(len, lists), *(tensor.size(0) for tensor in stacked)}
    are_ragged = len({tensor.size(0) for tensor in tensors_of(batch) if tensor.ndim}) > 1
    return lengths.pop() if len(lengths) == 1 and are_ragged else None


def kind_of(item: Any) -> tuple[object, ...]:
    """What the examples in one list have in common."""
    return type(item), getattr(item, "dtype", None), getattr(item, "ndim", None)


def tensors_of(batch: Any) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    for part in parts_of(batch):
        yield from tensors_of(part)


def parts_of(batch: Any) -> Iterable[Any]:
    if isinstance(batch, tuple | list):
        return batch
    if isinstance(batch, Mapping):
        return batch.values()
    return (value for _, value in _fields_of(batch))


def map_parts(change: Callable[[Any], Any], batch: Any) -> Any:
    """A container of the same type, with each of its parts changed. Anything else stays as it is."""
    if isinstance(batch, tuple | list):
        parts = [change(part) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    if isinstance(batch, Mapping):
        changed = _copy_of_mapping(batch)
        for key, part in batch.items():
            changed[key] = change(part)
        return changed
    if fields := list(_fields_of(batch)):
        batch = copy.copy(batch)
        for name, part in fields:
            object.__setattr__(batch, name, change(part))
    return batch


def _copy_of_mapping(batch: Mapping[Any, Any]) -> MutableMapping[Any, Any]:
    """A shallow copy of a user's own mapping would share the dict inside it."""
    if not isinstance(batch, MutableMapping):
        return {}
    twin = copy.copy(batch)
    for name, value in getattr(twin, "__dict__", {}).items():
        if isinstance(value, dict):
            vars(twin)[name] = copy.copy(value)
    return twin


def _fields_of(batch: Any) -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        for field in dataclasses.fields(batch):
            yield field.name, getattr(batch, field.name)


def _moves_itself(batch: Any) -> bool:
    return hasattr(batch, "to") and not isinstance(batch, Mapping)


def _pin_tensor(tensor: Tensor) -> Tensor:
    """Pinning keeps the strides, and so cannot copy an expanded tensor."""
    return tensor.pin_memory() if tensor.layout is torch.strided and 0 not in tensor.stride() else tensor
