"""The tape's data: values, the recipes that recompute them, and the storage helpers that they rest on.

A value is *in use* while autograd has saved it, or while a value that is in use and absent would be made from
it. A value in use is either *held* or *absent*, and any other takes no memory. simulator.py counts the same
way.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from paceline._torch import FakeTensor, has_storage, is_zero_tensor, no_python_dispatch, version_of
from paceline.recompute.ops import OpKind

_PLAIN_TYPES = (Tensor, torch.nn.Parameter, FakeTensor)
_META = torch.device("meta")
_SAMPLE_STRIDE = 61


class Value:
    """The content of one storage between two writes."""

    __slots__ = (
        *("checksum", "device", "has_varied", "is_stale", "is_tape_only", "locks", "nbytes", "number"),
        *("origin", "recipe", "saves", "storage", "uses", "version", "version_source"),
    )

    def __init__(self, number: int, storage: UntypedStorage, device: torch.device, version: int) -> None:
        self.number, self.nbytes, self.device, self.version = number, storage.nbytes(), device, version
        self.recipe: Recipe | None = None
        # Where the content lies until that is freed or written to, and the same place while it is held.
        self.origin: weakref.ref[UntypedStorage] | None = weakref.ref(storage)
        self.storage: UntypedStorage | None = None
        # A value is locked against eviction while a running replay has yet to read it.
        self.uses = self.locks = 0
        self.saves: list[weakref.ref[Any]] = []
        # A tensor on the origin, whose version counter shows a write that no op was seen to make.
        self.version_source: weakref.ref[Tensor] | None = None
        # Whether a handle's version counter has shown such a write.
        self.is_stale = False
        self.checksum: int | None = None
        # Whether a replay has given it other bits than it first had. What is made from it may then vary too.
        self.has_varied = False
        # Whether the model has let go of it, so that holding it costs memory.
        self.is_tape_only = False

    def live_storage(self) -> UntypedStorage | None:
        """Return the storage that has this content now, whether or not the tape holds it, or None."""
        return self.storage if self.storage is not None or self.origin is None else self.origin()

    def is_parameter(self) -> bool:
        return self.version_source is not None and isinstance(self.version_source(), torch.nn.Parameter)

    def was_written_unseen(self) -> bool:
        """Return whether a version counter shows a write that the tape did not see."""
        version_source = None if self.version_source is None else self.version_source()
        return self.is_stale or (version_source is not None and version_of(version_source) != self.version)


class View:
    """The dtype, offset, shape and strides with which one tensor reads a value."""

    __slots__ = ("dtype", "geometry", "requires_grad", "value")

    def __init__(self, value: Value, tensor: Tensor) -> None:
        self.value, self.dtype, self.requires_grad = value, tensor.dtype, tensor.requires_grad
        self.geometry = (int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def on(self, storage: UntypedStorage) -> Tensor:
        """Build the tensor on a storage that has the value's content."""
        return view_of(storage, self.dtype, self.value.device, self.geometry)


class Recipe:
    """One call of an op, with views in place of its tensors, and all else that a replay needs."""

    __slots__ = (
        *("absent", "args", "generator", "inputs", "kind", "kwargs", "number"),
        *("op", "outputs", "pins", "reads_target", "result_checksum", "settings"),
    )

    def __init__(self, number: int, op: Any, kind: OpKind) -> None:
        self.number, self.op, self.kind = number, op, kind
        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        self.inputs: list[Value] = []
        self.outputs: list[Value | None] = []
        self.generator: tuple[torch.Generator, Tensor] | None = None
        self.settings: list[Any] | None = None
        # The checksum of the first output's elements, in a checked pass.
        self.result_checksum: int | None = None
        # Whether it works in place on its first input.
        self.reads_target = False
        # Small inputs that cannot be recomputed, kept in case an output is evicted.
        self.pins: list[Tensor] = []
        # How many outputs are in use and absent. The inputs are in use while any is.
        self.absent = 0


class ValueTable:
    """Maps each storage to its value, counts the values' uses, and holds those that are in use."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.tape_only_bytes = 0
        self._by_storage: dict[int, tuple[weakref.ref[UntypedStorage], Value]] = {}

    def find(self, storage: UntypedStorage) -> Value | None:
        # torch keeps one Python object for as long as a storage lives, but its id is then used again.
        entry = self._by_storage.get(id(storage))
        return entry[1] if entry is not None and entry[0]() is storage else None

    def add(self, storage: UntypedStorage, device: torch.device, version: int) -> Value:
        value = Value(len(self.values), storage, device, version)
        self.values.append(value)
        self._by_storage[id(storage)] = (weakref.ref(storage), value)
        return value

    def acquire(self, *values: Value) -> None:
        """Add a use to each value. One that is absent brings its recipe's inputs into use too."""
        waiting = list(values)
        while waiting:
            value = waiting.pop()
            value.uses += 1
            if value.uses == 1:
                self._hold(value, value.live_storage())
                if value.storage is None:
                    waiting += _count_absent(value, 1)

    def release(self, *values: Value) -> None:
        """Undo `acquire`, and let go of each value that has no use left."""
        waiting = list(values)
        while waiting:
            value = waiting.pop()
            value.uses -= 1
            if value.uses == 0:
                if value.storage is None:
                    waiting += _count_absent(value, -1)
                self._hold(value, None)

    def evict(self, value: Value) -> bool:
        """Make a held value absent, if it can be recomputed. Return whether it could."""
        if not _can_recompute(value):
            return False
        self._hold(value, None)
        self.acquire(*_count_absent(value, 1))
        return True

    def restore(self, value: Value, storage: UntypedStorage) -> None:
        """Hold an absent value that has been recomputed."""
        value.is_tape_only, value.is_stale, value.origin, value.version_source = (
            True,
            False,
            weakref.ref(storage),
            None,
        )
        self._by_storage[id(storage)] = (value.origin, value)
        self._hold(value, storage)
        self.release(*_count_absent(value, -1))

    def mark_tape_only(self, value: Value) -> None:
        """Note that the model has let go of the value, so that holding it counts in `tape_only_bytes`."""
        storage = value.storage
        self._hold(value, None)
        value.is_tape_only = True
        self._hold(value, storage)

    def vacate(self, value: Value, storage: UntypedStorage) -> None:
        """Move a value out of a storage that gets other content: evict it, or else hold a copy.

        If the write has happened already, `version_source` stays, so that a replay finds out.
        """
        del self._by_storage[id(storage)]
        if value.origin is not None and value.origin() is storage:
            value.origin = None
        if value.storage is storage and not self.evict(value):
            self._hold(value, flat_view(storage, value.device).clone().untyped_storage())
        if not value.was_written_unseen():
            value.version_source = None

    def storages(self) -> Iterator[tuple[UntypedStorage, torch.device]]:
        """Yield each known storage that is still alive, with its device."""
        for entry, value in self._by_storage.values():
            if (storage := entry()) is not None:
                yield storage, value.device

    def clear(self) -> None:
        """Forget every value, and break the cycles between recipes and outputs, to free memory now."""
        for value in self.values:
            value.recipe = value.storage = None
        self.values, self._by_storage = [], {}

    def _hold(self, value: Value, storage: UntypedStorage | None) -> None:
        if value.is_tape_only:
            self.tape_only_bytes += value.nbytes * ((storage is not None) - (value.storage is not None))
        value.storage = storage


def recipes_needed(value: Value, is_there: Callable[[Value], bool]) -> list[Recipe] | None:
    """Return the recipes that must run to make `value`, in forward order, or None if an input is lost."""
    found: dict[int, Recipe] = {}
    missing = [value]
    while missing:
        if (recipe := missing.pop().recipe) is None:
            return None
        if recipe.number not in found:
            found[recipe.number] = recipe
            missing += [each for each in recipe.inputs if not is_there(each)]
    return [found[number] for number in sorted(found)]


def is_available(value: Value) -> bool:
    """Return whether a replay could read the value: it is in use, or its storage is still alive."""
    return value.uses > 0 or value.live_storage() is not None


def _can_recompute(value: Value) -> bool:
    return recipes_needed(value, is_available) is not None


def _count_absent(value: Value, change: int) -> list[Value]:
    """Change the count of absent outputs of the value's recipe. Return the inputs whose use that changes."""
    if (recipe := value.recipe) is None:
        return []
    recipe.absent += change
    return recipe.inputs if recipe.absent == (change > 0) else []


def is_wrapper(kind: Any) -> bool:
    """Return whether a subclass of Tensor runs its ops itself, on other tensors."""
    return kind not in _PLAIN_TYPES and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_plain_dense(tensor: Tensor) -> bool:
    """Return whether a storage, a dtype and a geometry describe the tensor fully."""
    return (
        (type(tensor) in _PLAIN_TYPES or not is_wrapper(type(tensor)))
        and has_storage(tensor)
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not (tensor.is_inference() or is_zero_tensor(tensor))
    )


def is_external(storage: UntypedStorage) -> bool:
    """Return whether NumPy or another library has this memory too. torch can then no longer resize it."""
    return not (storage.resizable() or storage.is_shared())


def view_of(
    storage: UntypedStorage,
    dtype: torch.dtype,
    device: torch.device,
    geometry: tuple[int, Sequence[int], Sequence[int]],
) -> Tensor:
    """Return a tensor on the storage. `geometry` is an offset, a shape and strides."""
    # No dispatch mode needs to see this, except that of fake tensors, whose storages are on the meta device.
    with contextlib.nullcontext() if storage.device == _META else no_python_dispatch():
        return torch.empty(0, dtype=dtype, device=device).set_(storage, *geometry)


def flat_view(storage: UntypedStorage, device: torch.device, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Return a 1-D tensor over the whole storage."""
    return view_of(storage, dtype, device, (0, (storage.nbytes() // dtype.itemsize,), (1,)))


def alias_of(tensor: Tensor) -> Tensor:
    """Return a tensor that shares this one's data and version counter, and has no history."""
    with _bypassing_modes(tensor):
        return tensor.detach()


def empty_alias_of(tensor: Tensor) -> Tensor:
    """Return an empty tensor that shares only this one's version counter."""
    with _bypassing_modes(tensor):
        alias = tensor.detach()
        alias.data = alias.new_empty(0)
    return alias


def _bypassing_modes(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Return a context that skips dispatch modes, which take most of a call's time. A subclass needs them."""
    return no_python_dispatch() if type(tensor) is Tensor else contextlib.nullcontext()


def checksum_of(storage: UntypedStorage, device: torch.device) -> int:
    """Return a sum of the storage's words, taken without a copy.

    A sample of the words counts three times, so that a change of order shows too.
    """
    dtype = next(
        each for each in (torch.int64, torch.int32, torch.uint8) if storage.nbytes() % each.itemsize == 0
    )
    words = flat_view(storage, device, dtype)
    return int(words.sum(dtype=dtype).add_(words[::_SAMPLE_STRIDE].sum(dtype=dtype), alpha=2))


def checksum_of_elements(tensor: Tensor) -> int:
    """Return a checksum that leaves out the gaps that the tensor has in its storage."""
    has_gaps = tensor.nbytes < tensor.untyped_storage().nbytes()
    return checksum_of((tensor.clone() if has_gaps else tensor).untyped_storage(), tensor.device)


@functools.cache
def can_checksum(device: torch.device) -> bool:
    """Return False for a device that keeps shapes and computes nothing."""
    known = torch.tensor([3, 5, 11], device=device)
    return checksum_of(known.untyped_storage(), device) == 25
