"""The tensors that backward will need, and the recipes that can make them again.

A value is in use while autograd has saved it, or while a value that is in use and absent would be made from
it. A value in use is either held or absent, and any other takes no memory. simulator.py counts the same way.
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
    """The content of one storage, between two writes."""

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
        self.uses = self.locks = 0
        self.saves: list[weakref.ref[Any]] = []
        # A tensor on the origin, whose version counter shows a write that no op was seen to make.
        self.version_source: weakref.ref[Tensor] | None = None
        self.is_stale = False
        self.checksum: int | None = None
        # Whether a replay has given it other bits than it first had. What is made from it may then vary too.
        self.has_varied = False
        # Whether the model has let go of it, so that holding it costs memory.
        self.is_tape_only = False

    def live_storage(self) -> UntypedStorage | None:
        return self.storage if self.storage is not None or self.origin is None else self.origin()

    def is_parameter(self) -> bool:
        return self.version_source is not None and isinstance(self.version_source(), torch.nn.Parameter)

    def was_written_unseen(self) -> bool:
        version_source = None if self.version_source is None else self.version_source()
        return self.is_stale or (version_source is not None and version_of(version_source) != self.version)


class View:
    """How one tensor looks at a value."""

    __slots__ = ("dtype", "geometry", "requires_grad", "value")

    def __init__(self, value: Value, tensor: Tensor) -> None:
        self.value, self.dtype, self.requires_grad = value, tensor.dtype, tensor.requires_grad
        self.geometry = (int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def on(self, storage: UntypedStorage) -> Tensor:
        return view_of(storage, self.dtype, self.value.device, self.geometry)


class Recipe:
    """One call of an op, with views in the place of its tensors."""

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
        # Of the first output's elements, in a checked pass.
        self.result_checksum: int | None = None
        # Whether it works in place on its first input.
        self.reads_target = False
        # Small inputs that nothing could make again, kept in case an output is evicted.
        self.pins: list[Tensor] = []
        # How many outputs are in use and absent. The inputs are in use while any is.
        self.absent = 0


class ValueTable:
    """Knows which value lies in each storage, and holds those that are in use."""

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
        waiting = list(values)
        while waiting:
            value = waiting.pop()
            value.uses += 1
            if value.uses == 1:
                self._hold(value, value.live_storage())
                if value.storage is None:
                    waiting += _count_absent(value, 1)

    def release(self, *values: Value) -> None:
        waiting = list(values)
        while waiting:
            value = waiting.pop()
            value.uses -= 1
            if value.uses == 0:
                if value.storage is None:
                    waiting += _count_absent(value, -1)
                self._hold(value, None)

    def evict(self, value: Value) -> bool:
        """Make a held value absent, if it can be made again."""
        if not _can_recompute(value):
            return False
        self._hold(value, None)
        self.acquire(*_count_absent(value, 1))
        return True

    def restore(self, value: Value, storage: UntypedStorage) -> None:
        """Hold an absent value that has been made again."""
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
        storage = value.storage
        self._hold(value, None)
        value.is_tape_only = True
        self._hold(value, storage)

    def vacate(self, value: Value, storage: UntypedStorage) -> None:
        """The storage is about to get other content. If it has already, the witness stays to say so."""
        del self._by_storage[id(storage)]
        if value.origin is not None and value.origin() is storage:
            value.origin = None
        if value.storage is storage and not self.evict(value):
            self._hold(value, flat_view(storage, value.device).clone().untyped_storage())
        if not value.was_written_unseen():
            value.version_source = None

    def storages(self) -> Iterator[tuple[UntypedStorage, torch.device]]:
        for entry, value in self._by_storage.values():
            if (storage := entry()) is not None:
                yield storage, value.device

    def clear(self) -> None:
        """Recipes and their outputs refer to each other, and would wait for the garbage collector."""
        for value in self.values:
            value.recipe = value.storage = None
        self.values, self._by_storage = [], {}

    def _hold(self, value: Value, storage: UntypedStorage | None) -> None:
        if value.is_tape_only:
            self.tape_only_bytes += value.nbytes * ((storage is not None) - (value.storage is not None))
        value.storage = storage


def recipes_needed(value: Value, is_there: Callable[[Value], bool]) -> list[Recipe] | None:
    """What has to run to make `value`, in the forward pass's order. None if something is gone for good."""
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
    return value.uses > 0 or value.live_storage() is not None


def _can_recompute(value: Value) -> bool:
    return recipes_needed(value, is_available) is not None


def _count_absent(value: Value, change: int) -> list[Value]:
    """The inputs of its recipe, if they thereby come into use or go out of it."""
    if (recipe := value.recipe) is None:
        return []
    recipe.absent += change
    return recipe.inputs if recipe.absent == (change > 0) else []


def is_wrapper(kind: Any) -> bool:
    """Whether a subclass of Tensor runs its ops itself, on other tensors."""
    return kind not in _PLAIN_TYPES and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_plain_dense(tensor: Tensor) -> bool:
    """Whether a storage, a dtype and a geometry say all that there is to say of it."""
    return (
        (type(tensor) in _PLAIN_TYPES or not is_wrapper(type(tensor)))
        and has_storage(tensor)
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not (tensor.is_inference() or is_zero_tensor(tensor))
    )


def is_external(storage: UntypedStorage) -> bool:
    """Whether NumPy or another library has this memory too. torch can then no longer resize it."""
    return not (storage.resizable() or storage.is_shared())


def view_of(
    storage: UntypedStorage,
    dtype: torch.dtype,
    device: torch.device,
    geometry: tuple[int, Sequence[int], Sequence[int]],
) -> Tensor:
    """`geometry` is an offset, a shape and strides. No mode needs to see this, but that of fake tensors."""
    with contextlib.nullcontext() if storage.device == _META else no_python_dispatch():
        return torch.empty(0, dtype=dtype, device=device).set_(storage, *geometry)


def flat_view(storage: UntypedStorage, device: torch.device, dtype: torch.dtype = torch.uint8) -> Tensor:
    return view_of(storage, dtype, device, (0, (storage.nbytes() // dtype.itemsize,), (1,)))


def alias_of(tensor: Tensor) -> Tensor:
    """It shares the tensor's data and version counter, and has no history."""
    with _bypassing_modes(tensor):
        return tensor.detach()


def empty_alias_of(tensor: Tensor) -> Tensor:
    """It shares the version counter alone."""
    with _bypassing_modes(tensor):
        alias = tensor.detach()
        alias.data = alias.new_empty(0)
    return alias


def _bypassing_modes(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Passing by the dispatch modes saves most of a call's time. A subclass needs its own dispatch."""
    return no_python_dispatch() if type(tensor) is Tensor else contextlib.nullcontext()


def checksum_of(storage: UntypedStorage, device: torch.device) -> int:
    """A sum of the bits, in their own width so that nothing is copied. A sample counts thrice, for order."""
    dtype = next(
        each for each in (torch.int64, torch.int32, torch.uint8) if storage.nbytes() % each.itemsize == 0
    )
    words = flat_view(storage, device, dtype)
    return int(words.sum(dtype=dtype).add_(words[::_SAMPLE_STRIDE].sum(dtype=dtype), alpha=2))


def checksum_of_elements(tensor: Tensor) -> int:
    """Like `digest_of`, but without the gaps that the tensor leaves in its storage."""
    has_gaps = tensor.nbytes < tensor.untyped_storage().nbytes()
    return checksum_of((tensor.clone() if has_gaps else tensor).untyped_storage(), tensor.device)


@functools.cache
def can_checksum(device: torch.device) -> bool:
    """False on a device that keeps shapes and computes nothing."""
    known = torch.tensor([3, 5, 11], device=device)
    return checksum_of(known.untyped_storage(), device) == 25
