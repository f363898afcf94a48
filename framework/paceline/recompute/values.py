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
from torch._subclasses.fake_tensor import FakeTensor

from paceline.recompute.ops import Kind

_PLAIN_TYPES = (Tensor, torch.nn.Parameter, FakeTensor)
_META = torch.device("meta")
_SAMPLE_STRIDE = 61


class Value:
    """The content of one storage, between two writes."""

    __slots__ = (
        *("device", "digest", "has_varied", "is_own", "is_spoilt", "locks", "nbytes", "number", "origin"),
        *("recipe", "saves", "storage", "uses", "version", "witness"),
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
        self.witness: weakref.ref[Tensor] | None = None
        self.is_spoilt = False
        self.digest: int | None = None
        # Whether a replay has given it other bits than it first had. What is made from it may then vary too.
        self.has_varied = False
        # Whether the model has let go of it, so that holding it costs memory.
        self.is_own = False

    def where_it_lies(self) -> UntypedStorage | None:
        return self.storage if self.storage is not None or self.origin is None else self.origin()

    def is_parameter(self) -> bool:
        return self.witness is not None and isinstance(self.witness(), torch.nn.Parameter)

    def was_written_unseen(self) -> bool:
        witness = None if self.witness is None else self.witness()
        return self.is_spoilt or (witness is not None and witness._version != self.version)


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
        *("op", "outputs", "pins", "reads_target", "result_digest", "settings"),
    )

    def __init__(self, number: int, op: Any, kind: Kind) -> None:
        self.number, self.op, self.kind = number, op, kind
        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        self.inputs: list[Value] = []
        self.outputs: list[Value | None] = []
        self.generator: tuple[torch.Generator, Tensor] | None = None
        self.settings: list[Any] | None = None
        # Of the first output's elements, in a checked pass.
        self.result_digest: int | None = None
        # Whether it works in place on its first input.
        self.reads_target = False
        # Small inputs that nothing could make again, kept in case an output is evicted.
        self.pins: list[Tensor] = []
        # How many outputs are in use and absent. The inputs are in use while any is.
        self.absent = 0


class Ledger:
    """Knows which value lies in each storage, and holds those that are in use."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.own_bytes = 0
        self._homes: dict[int, tuple[weakref.ref[UntypedStorage], Value]] = {}

    def find(self, storage: UntypedStorage) -> Value | None:
        # torch keeps one Python object for as long as a storage lives, but its id is then used again.
        home = self._homes.get(id(storage))
        return home[1] if home is not None and home[0]() is storage else None

    def add(self, storage: UntypedStorage, device: torch.device, version: int) -> Value:
        value = Value(len(self.values), storage, device, version)
        self.values.append(value)
        self._homes[id(storage)] = (weakref.ref(storage), value)
        return value

    def acquire(self, *values: Value) -> None:
        waiting = list(values)
        while waiting:
            value = waiting.pop()
            value.uses += 1
            if value.uses == 1:
                self._hold(value, value.where_it_lies())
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
        if not _can_be_made(value):
            return False
        self._hold(value, None)
        self.acquire(*_count_absent(value, 1))
        return True

    def restore(self, value: Value, storage: UntypedStorage) -> None:
        """Hold an absent value that has been made again."""
        value.is_own, value.is_spoilt, value.origin, value.witness = True, False, weakref.ref(storage), None
        self._homes[id(storage)] = (value.origin, value)
        self._hold(value, storage)
        self.release(*_count_absent(value, -1))

    def own(self, value: Value) -> None:
        storage = value.storage
        self._hold(value, None)
        value.is_own = True
        self._hold(value, storage)

    def vacate(self, value: Value, storage: UntypedStorage) -> None:
        """The storage is about to get other content. If it has already, the witness stays to say so."""
        del self._homes[id(storage)]
        if value.origin is not None and value.origin() is storage:
            value.origin = None
        if value.storage is storage and not self.evict(value):
            self._hold(value, whole(storage, value.device).clone().untyped_storage())
        if not value.was_written_unseen():
            value.witness = None

    def storages(self) -> Iterator[tuple[UntypedStorage, torch.device]]:
        for home, value in self._homes.values():
            if (storage := home()) is not None:
                yield storage, value.device

    def clear(self) -> None:
        """Recipes and their outputs refer to each other, and would wait for the garbage collector."""
        for value in self.values:
            value.recipe = value.storage = None
        self.values, self._homes = [], {}

    def _hold(self, value: Value, storage: UntypedStorage | None) -> None:
        if value.is_own:
            self.own_bytes += value.nbytes * ((storage is not None) - (value.storage is not None))
        value.storage = storage


def recipes_behind(value: Value, is_there: Callable[[Value], bool]) -> list[Recipe] | None:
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


def is_within_reach(value: Value) -> bool:
    return value.uses > 0 or value.where_it_lies() is not None


def _can_be_made(value: Value) -> bool:
    return recipes_behind(value, is_within_reach) is not None


def _count_absent(value: Value, change: int) -> list[Value]:
    """The inputs of its recipe, if they thereby come into use or go out of it."""
    if (recipe := value.recipe) is None:
        return []
    recipe.absent += change
    return recipe.inputs if recipe.absent == (change > 0) else []


def is_wrapper(kind: Any) -> bool:
    """Whether a subclass of Tensor runs its ops itself, on other tensors."""
    return kind not in _PLAIN_TYPES and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a storage, a dtype and a geometry say all that there is to say of it."""
    return (
        (type(tensor) in _PLAIN_TYPES or not is_wrapper(type(tensor)))
        and torch._C._has_storage(tensor)
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not (tensor.is_inference() or tensor._is_zerotensor())
    )


def is_lent(storage: UntypedStorage) -> bool:
    """Whether NumPy or another library has this memory too. torch can then no longer resize it."""
    return not (storage.resizable() or storage.is_shared())


def is_unshared(storage: UntypedStorage) -> bool:
    """Whether no tensor uses it, so that only Python's references keep it alive."""
    return bool(torch._C._storage_Use_Count(storage._cdata) == 1)


def view_of(
    storage: UntypedStorage,
    dtype: torch.dtype,
    device: torch.device,
    geometry: tuple[int, Sequence[int], Sequence[int]],
) -> Tensor:
    """`geometry` is an offset, a shape and strides. No mode needs to see this, but that of fake tensors."""
    with contextlib.nullcontext() if storage.device == _META else torch._C._DisableTorchDispatch():
        return torch.empty(0, dtype=dtype, device=device).set_(storage, *geometry)


def whole(storage: UntypedStorage, device: torch.device, dtype: torch.dtype = torch.uint8) -> Tensor:
    return view_of(storage, dtype, device, (0, (storage.nbytes() // dtype.itemsize,), (1,)))


def alias_of(tensor: Tensor) -> Tensor:
    """It shares the tensor's data and version counter, and has no history."""
    with _unseen(tensor):
        return tensor.detach()


def hollow_alias_of(tensor: Tensor) -> Tensor:
    """It shares the version counter alone."""
    with _unseen(tensor):
        alias = tensor.detach()
        alias.data = alias.new_empty(0)
    return alias


def _unseen(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Passing by the dispatch modes saves most of a call's time. A subclass needs its own dispatch."""
    return torch._C._DisableTorchDispatch() if type(tensor) is Tensor else contextlib.nullcontext()


def digest_of(storage: UntypedStorage, device: torch.device) -> int:
    """A sum of the bits, in their own width so that nothing is copied. A sample counts thrice, for order."""
    dtype = next(
        each for each in (torch.int64, torch.int32, torch.uint8) if storage.nbytes() % each.itemsize == 0
    )
    words = whole(storage, device, dtype)
    return int(words.sum(dtype=dtype).add_(words[::_SAMPLE_STRIDE].sum(dtype=dtype), alpha=2))


def digest_of_elements(tensor: Tensor) -> int:
    """Like `digest_of`, but without the gaps that the tensor leaves in its storage."""
    has_gaps = tensor.nbytes < tensor.untyped_storage().nbytes()
    return digest_of((tensor.clone() if has_gaps else tensor).untyped_storage(), tensor.device)


@functools.cache
def can_digest(device: torch.device) -> bool:
    """False on a device that keeps shapes and computes nothing."""
    known = torch.tensor([3, 5, 11], device=device)
    return digest_of(known.untyped_storage(), device) == 25


def stream_of(device: torch.device) -> int:
    return int(torch._C._cuda_getCurrentRawStream(device.index)) if device.type == "cuda" else 0
