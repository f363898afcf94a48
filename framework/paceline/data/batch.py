"""Counts the examples in a batch of any nesting, such as tuples and dicts, and moves it to a GPU."""

import copy
import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, default_collate

from paceline.settings import KiB

_WORKERS_MARK = "_paceline_from_worker"

# A smaller copy is over sooner than the host can switch streams for it.
_LEAST_BYTES = 256 * KiB
# A batch holds its memory from its copy until its step has run, and the host may be many steps ahead.
_MOST_AHEAD = 3
# Reading the allocator's counters is too slow for every batch.
_BATCHES_PER_READING = 8


class Guessed(int):
    """A number of examples that was read from a batch's shape. A count that is certain is a plain int."""

    # Why it may be wrong, if the epoch's batches so far give a reason.
    doubt: str | None = None
    has_weighted_gradients = False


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
    """Guess the length of the batch's first tensor or array, or else of its first list of plain values."""
    if isinstance(batch, PackedSequence):
        return int(batch.batch_sizes[0])
    if hasattr(batch, "shape"):
        return Guessed(batch.shape[0]) if len(batch.shape) else None
    if is_uncollated(batch):
        return Guessed(len(batch))
    if listed := count_listed(batch):
        return Guessed(listed)
    for part in parts_of(batch):
        count = count_examples(part)
        if count is not None:
            return count
    return Guessed(len(batch)) if isinstance(batch, list) and batch else None


def is_uncollated(batch: Any) -> bool:
    """Say whether it lists single examples, such as (image, label). Two may be views of a whole batch."""
    if type(batch) not in (list, tuple) or len(batch) < 3 or isinstance(batch[0], Tensor | PackedSequence):
        return False
    kinds = (list(map(kind_of, parts_of(record))) for record in batch)
    first = next(kinds)
    # The items of one field, such as sequences, are alike, and a record's fields are not.
    return len(set(first)) > 1 and all(each == first for each in kinds) and any(map(_is_one_example, batch))


def _is_one_example(record: Any) -> bool:
    """Say whether no two fields are equally long, as a whole batch's are. Collated strings are a tuple."""
    fields = [part for part in parts_of(record) if part is not None]
    counts = (count_examples(list(field) if type(field) is tuple else field) for field in fields)
    lengths = [count for count in counts if count is not None]
    return len(fields) > 1 and len(set(lengths)) == len(lengths)


def count_listed(batch: Any) -> int | None:
    """Count the examples of a batch whose fields list each one's own tensors, such as images and their boxes.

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
    """Return what the examples in one list have in common."""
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
    """Return a container of the same type, with each of its parts changed. Anything else stays as it is."""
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
    """Copy a mapping and any dict inside it, which a shallow copy of a user's own would share."""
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
    """Pin a tensor, unless it is expanded: pinning keeps the strides, and so cannot copy that."""
    return tensor.pin_memory() if tensor.layout is torch.strided and 0 not in tensor.stride() else tensor


class BatchCopier:
    """Copies an epoch's batches to the GPU on their own stream, while it computes on the batch before.

    It never waits for the GPU, and draws no batch early. The copy stream has its own pool in torch's
    allocator. So once memory runs short, the rest of the epoch is copied on the current stream, and the two
    pools do not keep emptying each other.
    """

    def __init__(self, device: torch.device, source: Any) -> None:
        self._device = device
        self._gives_fresh_tensors = isinstance(source, DataLoader) and (
            source.num_workers > 0 or source.collate_fn is default_collate
        )
        self._has_room, self._has_copied = True, False
        self._batches = self._retries = 0
        # An event for each copied batch whose step the GPU has not begun.
        self._ahead: deque[torch.cuda.Event] = deque()

    def move(self, batch: Any) -> Any:
        """Return the batch on the device. What is then queued on the current stream runs after the copy."""
        if self._device.type == "cpu":
            return batch
        while self._ahead and self._ahead[0].query():
            self._ahead.popleft()
        if not self._has_room or len(self._ahead) >= _MOST_AHEAD:
            return to_device(batch, self._device)
        self._has_copied = False
        moved = to_device(batch, self._device, self._copy)
        if self._has_copied:
            compute = torch.cuda.current_stream(self._device)
            compute.wait_stream(_copy_stream(self._device))
            self._ahead.append(compute.record_event())
            self._check_for_shortage()
        return moved

    def _copy(self, tensor: Tensor, device: torch.device) -> Tensor:
        if not (self._has_room and self._may_overtake(tensor)):
            return copy_in_order(tensor, device)
        try:
            with torch.cuda.stream(_copy_stream(device)):
                copied = copy_in_order(tensor, device)
        except torch.OutOfMemoryError:
            self._has_room = False
            return copy_in_order(tensor, device)
        # Without this, the next copy could overwrite the block while queued kernels still read it.
        copied.record_stream(torch.cuda.current_stream(device))
        self._has_copied = True
        return copied

    def _may_overtake(self, tensor: Tensor) -> bool:
        # Autograd would run a copy's backward on the copy's stream.
        is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.requires_grad
        if not is_plain or tensor.is_nested or tensor.nbytes < _LEAST_BYTES:
            return False
        # Work that is queued on the current stream may have yet to fill a buffer that the user pinned.
        return self._gives_fresh_tensors or is_from_worker(tensor) or not tensor.is_pinned()

    def _check_for_shortage(self) -> None:
        """Stop using the copy stream once the allocator has had to give its cache back."""
        if self._batches % _BATCHES_PER_READING == 0:
            retries = torch.cuda.memory_stats_as_nested_dict(self._device)["num_alloc_retries"]
            self._has_room &= self._batches == 0 or retries == self._retries
            self._retries = retries
        self._batches += 1


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one copy stream, since a new one could not use the blocks that this one has cached."""
    return torch.cuda.Stream(device)
