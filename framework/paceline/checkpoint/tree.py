"""Turns nested state into JSON and tensors, and back. It builds only known types, and unpickles nothing.

A list or a scalar stands for itself. Any other value is an object whose first key says what it is.
"""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from paceline._torch import shard_of, sparse_parts
from paceline.checkpoint.tensor_file import CODES
from paceline.tensors import view_identity_of

_SCALARS = (type(None), bool, int, str)
_COLLECTIONS: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "mapping": dict}
_WORDS: dict[str, tuple[Any, Callable[[Any], str], Callable[[str], Any]]] = {
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "path": (Path, str, Path),
    "device": (torch.device, str, torch.device),
    "dtype": (torch.dtype, str, lambda name: _dtype_named(name)),
}


class TensorSource(Protocol):
    """Gives one rank's packed state, and reads its tensors by their names."""

    @property
    def state(self) -> Any: ...

    def describe(self, name: str) -> tuple[torch.dtype, list[int]]: ...

    def read_into(self, target: Tensor, name: str, first: int = 0) -> None: ...


class LeftOut:
    """Stands for a value that cannot be stored. A restored object keeps the one that it has."""


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that is still in its file. There its dimensions lie in `order`, as they did in memory."""

    file: TensorSource
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    order: list[int]
    was_on_gpu: bool

    def fits(self, tensor: Any) -> bool:
        return is_storable(tensor) and (tensor.dtype, tuple(tensor.shape)) == (self.dtype, self.shape)

    def read(self, gpu: torch.device | None = None) -> Tensor:
        """Return a new tensor, on the host unless it came from a GPU and one is given."""
        shape, device = [self.shape[axis] for axis in self.order], gpu if gpu and self.was_on_gpu else "cpu"
        tensor = torch.empty(shape, dtype=self.dtype, device=device)
        self.file.read_into(tensor, self.name)
        return tensor.permute([self.order.index(axis) for axis in range(len(shape))])

    def read_into(self, tensor: Tensor) -> None:
        if (in_order := tensor.detach().permute(self.order)).is_contiguous():
            self.file.read_into(in_order, self.name)
        else:
            tensor.detach().copy_(self.read())

    def read_part_into(self, target: Tensor, first: int) -> None:
        self.file.read_into(target, self.name, first)


@dataclass(frozen=True)
class StoredSparse:
    """A sparse tensor that is still in its file."""

    indices: StoredTensor
    values: StoredTensor
    shape: list[int]
    is_coalesced: bool

    def read(self, gpu: torch.device | None = None) -> Tensor:
        indices, values = self.indices.read(gpu), self.values.read(gpu)
        return torch.sparse_coo_tensor(
            indices, values, self.shape, is_coalesced=self.is_coalesced, check_invariants=False
        )


@dataclass(frozen=True)
class StoredShard:
    """One rank's part of a DTensor of `shape`. It begins at `offset` in each dimension."""

    local: StoredTensor
    shape: list[int]
    offset: list[int]

    def read_overlap_into(self, target: Tensor, offset: Sequence[int]) -> int:
        """Fill what it has of a shard that begins at `offset`, and return how many elements that is."""
        ours, theirs = [], []
        for own, size, other, other_size in zip(
            self.offset, self.local.shape, offset, target.shape, strict=True
        ):
            start = max(own, other)
            stop = max(start, min(own + size, other + other_size))
            ours.append(slice(start - own, stop - own))
            theirs.append(slice(start - other, stop - other))
        if (overlap := target.detach()[tuple(theirs)]).numel():
            overlap.copy_(self.local.read()[tuple(ours)])
        return overlap.numel()


@dataclass(frozen=True)
class StoredRows:
    """A whole tensor, as the shards of rows in which FSDP's ranks have saved it."""

    shards: list[StoredShard]

    @property
    def dtype(self) -> torch.dtype:
        return self.shards[0].local.dtype

    @property
    def order(self) -> list[int]:
        return self.shards[0].local.order

    def read_part_into(self, target: Tensor, first: int) -> None:
        for shard in self.shards:
            own = shard.offset[0] * math.prod(shard.shape[1:])
            start, stop = max(first, own), min(first + len(target), own + math.prod(shard.local.shape))
            if start < stop:
                shard.local.read_part_into(target[start - first : stop - first], start - own)


@dataclass(frozen=True)
class StoredObject:
    """The state of an object inside another's, such as a scheduler that takes over after a warm-up."""

    state: Any


class TreePacker:
    """Turns nested state into JSON, and collects its tensors by their paths.

    `tensors` are views of the state's own, and `left_out` has the values that cannot be stored. `state_of`
    gives the state of any other object that is met, or None. Those in `saved_apart` are passed over.
    """

    def __init__(
        self, state_of: Callable[[Any], Any] = lambda _: None, saved_apart: Iterable[object] = ()
    ) -> None:
        self._state_of = state_of
        # By their ids, the objects whose state is stored.
        self.objects = {id(each): each for each in saved_apart}
        self.tensors: dict[str, Tensor] = {}
        self.left_out: dict[str, object] = {}
        self._nodes: dict[object, dict[str, Any]] = {}

    def pack(self, value: Any, path: str = "") -> Any:
        kind = type(value)
        if kind in _SCALARS or (kind is float and math.isfinite(value)):
            return value
        if isinstance(value, Tensor):
            return self._tensor(value, path) if is_storable(value) else self._unusual_tensor(value, path)
        if kind is dict and all(type(key) is str for key in value):
            return {"dict": {key: self.pack(item, f"{path}/{key}") for key, item in value.items()}}
        if isinstance(value, Mapping):
            tag = next((tag for tag, known in _MAPPINGS.items() if kind is known), "mapping")
            return {tag: [[self.pack(k, path), self.pack(v, f"{path}/{k}")] for k, v in value.items()]}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
            data = torch.from_numpy(np.ascontiguousarray(value).reshape(-1).view(np.uint8).copy())
            shape = value.shape if isinstance(value, np.ndarray) else None
            return {"array": self._tensor(data, path), "dtype": value.dtype.str, "shape": shape}
        for tag, (known, to_text, _) in _WORDS.items():
            if isinstance(value, known):
                return {tag: to_text(value)}
        if isinstance(value, int) and not isinstance(value, Enum):
            return int(value)
        if isinstance(value, Sequence | set | frozenset) and not isinstance(value, str | bytearray):
            items = [self.pack(item, f"{path}/{index}") for index, item in enumerate(value)]
            if isinstance(value, deque):
                return {"deque": items, "maxlen": value.maxlen}
            return next(
                ({tag: items} for tag, known in _COLLECTIONS.items() if isinstance(value, known)), items
            )
        if id(value) in self.objects:
            return {"left_out": kind.__name__}
        if (state := self._state_of(value)) is None:
            return self._leave_out(value, path)
        self.objects[id(value)] = value
        return {"object": self.pack(state, path)}

    def _tensor(self, tensor: Tensor, path: str) -> dict[str, Any]:
        # Empty shards of different tensors all look alike.
        if (node := self._nodes.get(identity := view_identity_of(tensor))) is None or not tensor.numel():
            name = path[1:] if path[1:] not in self.tensors else f"{path[1:]}#{len(self.tensors)}"
            self._nodes[identity] = node = {"tensor": name, "gpu": tensor.is_cuda}
            if tensor.dtype not in CODES:
                node |= {"dtype": str(tensor.dtype), "shape": tensor.shape}
            if not tensor.is_contiguous():
                strides = tensor.stride()
                node["order"] = order = sorted(range(tensor.dim()), key=lambda axis: -strides[axis])
                tensor = tensor.detach().permute(order)
            is_lazy = tensor.is_conj() or tensor.is_neg()
            self.tensors[name] = tensor.resolve_conj().resolve_neg() if is_lazy else tensor
        return node

    def _unusual_tensor(self, tensor: Tensor, path: str) -> dict[str, Any]:
        if shard := shard_of(tensor):
            return {"shard": self._tensor(shard[0], path), "shape": tensor.shape, "offset": shard[1]}
        if tensor.layout is not torch.sparse_coo:
            return self._leave_out(tensor, path)
        # Coalescing would change the order in which the entries are later summed.
        parts = [self._tensor(part, path) for part in sparse_parts(tensor)]
        return {"sparse": parts, "shape": tensor.shape, "is_coalesced": tensor.is_coalesced()}

    def _leave_out(self, value: object, path: str) -> dict[str, Any]:
        self.left_out[path[1:]] = value
        return {"left_out": type(value).__name__}


class TreeReader:
    """Gives the `state` that was packed, with a `StoredTensor` in place of each tensor."""

    def __init__(self, file: TensorSource) -> None:
        self._file = file
        self.shards: dict[str, StoredShard] = {}
        self.state = self._unpack(file.state)

    def _unpack(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self._unpack(item) for item in node]
        if not isinstance(node, dict):
            return node
        tag, content = next(iter(node.items()))
        if tag == "tensor":
            dtype, laid_out = self._file.describe(content)
            order = node.get("order") or list(range(len(node.get("shape", laid_out))))
            shape = (
                node["shape"] if "dtype" in node else [laid_out[order.index(at)] for at in range(len(order))]
            )
            dtype = _dtype_named(node["dtype"]) if "dtype" in node else dtype
            return StoredTensor(self._file, content, dtype, tuple(shape), order, node["gpu"])
        if tag == "dict":
            return {key: self._unpack(item) for key, item in content.items()}
        if tag in _WORDS:
            return _WORDS[tag][2](content)
        if tag == "left_out":
            return LeftOut()
        inner = self._unpack(content)
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(inner))
        if tag == "array":
            array = np.array(inner.read().numpy() if inner.shape[0] else [], np.uint8).view(node["dtype"])
            return array[0] if node["shape"] is None else array.reshape(node["shape"])
        if tag == "object":
            return StoredObject(inner)
        if tag == "shard":
            return self.shards.setdefault(inner.name, StoredShard(inner, node["shape"], node["offset"]))
        if tag == "sparse":
            return StoredSparse(inner[0], inner[1], node["shape"], node["is_coalesced"])
        return deque(inner, node["maxlen"]) if tag == "deque" else _COLLECTIONS[tag](inner)


def is_storable(value: Any) -> bool:
    """Say whether it is a tensor whose elements lie plainly in memory."""
    if type(value) not in (Tensor, nn.Parameter) and not (
        isinstance(value, Tensor) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
    ):
        return False
    return bool(
        value.layout is torch.strided and not (value.is_meta or value.is_quantized or value.is_nested)
    )


def _dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this version of torch has no {name}")
    return dtype
