"""Backs up the script's own Python objects, and restores them in place."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.checkpoint.torch_state import access_to
from paceline.data.randomness import GENERATORS
from paceline.settings import MiB

# Anything larger is data, which is read and not changed.
_MOST_ITEMS, _MOST_BYTES, _MOST_BYTES_IN_ALL = 10_000, 16 * MiB, 128 * MiB
_PLAIN = frozenset({bool, int, float, str, type(None), torch.nn.Parameter})


class ObjectBackup:
    """Holds what can be reached from `roots`: containers, generators, and tensors other than parameters.

    It looks into a function or any other object only if `follows` says so. Tensors are copied to the host.
    """

    def __init__(self, roots: Iterable[Any], follows: Callable[[Any], bool]) -> None:
        self._follows, self._bytes = follows, 0
        self._undo: list[Callable[[], object]] = []
        self._generators: list[tuple[Callable[[], Any], Any]] = []
        seen: dict[int, Any] = {}
        waiting = list(roots)
        while waiting:
            if type(value := waiting.pop()) not in _PLAIN and id(value) not in seen:
                seen[id(value)] = value
                waiting += self._keep(value)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def has_drawn(self) -> bool:
        """Say whether one of its random generators has moved."""
        return not all(is_same(read(), state) for read, state in self._generators)

    def _keep(self, value: Any) -> Iterable[Any]:
        """Note how to restore one value, and return the values that it holds."""
        if type(value) in GENERATORS and (access := access_to(value)):
            read, write = access
            self._generators.append((read, state := read()))
            self._undo.append(partial(write, state))
        elif type(value) is Tensor:
            is_plain = not (value.is_meta or value.is_nested or value.is_quantized)
            if is_plain and value.layout is torch.strided and self._has_room(value.nbytes):
                self._undo.append(partial(_refill_tensor, value, value.detach().to("cpu", copy=True)))
        elif isinstance(value, np.ndarray):
            if self._has_room(value.nbytes):
                self._undo.append(partial(_refill_array, value, value.copy()))
        elif isinstance(value, dict | set) and not value:
            # Each module has a dozen of these, for its hooks.
            self._undo.append(value.clear)
        elif isinstance(value, dict):
            items = list(value.items()) if len(value) <= _MOST_ITEMS else None
            self._undo += [] if items is None else [partial(_refill_dict, value, items)]
            return [item for _, item in items or ()]
        elif isinstance(value, list | deque | set):
            self._undo.append(partial(_refill, value, list(value)))
            return value if len(value) <= _MOST_ITEMS else ()
        elif isinstance(value, tuple):
            return value if len(value) <= _MOST_ITEMS else ()
        elif isinstance(value, CellType):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                self._undo.append(partial(setattr, value, "cell_contents", value.cell_contents))
                return [value.cell_contents]
        elif isinstance(value, partial):
            return value.func, value.args, value.keywords
        elif isinstance(value, MethodType):
            return value.__func__, value.__self__
        elif isinstance(value, BuiltinMethodType) and isinstance(value.__self__, list | dict | set | deque):
            return [value.__self__]
        elif self._follows(value):
            if isinstance(value, FunctionType):
                names = _names_in(value.__code__) & value.__globals__.keys()
                used = {name: value.__globals__[name] for name in names}
                self._undo.append(partial(value.__globals__.update, used))
                return *used.values(), value.__closure__, value.__defaults__, vars(value)
            return [getattr(value, "__dict__", None)]
        return ()

    def _has_room(self, nbytes: int) -> bool:
        if fits := nbytes <= min(_MOST_BYTES, _MOST_BYTES_IN_ALL - self._bytes):
            self._bytes += nbytes
        return fits


def is_same(first: Any, second: Any) -> bool:
    """Compare two states of random generators."""
    if isinstance(first, dict):
        return all(is_same(first[key], second[key]) for key in first)
    if isinstance(first, tuple):
        return all(map(is_same, first, second))
    return bool(np.array_equal(first, second))


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if type(each) is CodeType))


def _refill_tensor(target: Tensor, saved: Tensor) -> None:
    """Write only to a tensor that has changed, since any other may be read-only."""
    now = target.detach().cpu()
    if now.shape == saved.shape and not ((now == saved) | (now.isnan() & saved.isnan())).all():
        target.data.copy_(saved)


def _refill_array(target: Any, saved: Any) -> None:
    if target.shape == saved.shape and target.tobytes() != saved.tobytes():
        np.copyto(target, saved)


def _refill_dict(target: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    if len(target) == len(items) and all(target.get(key, target) is item for key, item in items):
        return
    for key in target.keys() - dict(items).keys():
        del target[key]
    for key, item in items:
        if key not in target or target[key] is not item:
            target[key] = item


def _refill(target: Any, items: list[Any]) -> None:
    if len(target) != len(items) or any(now is not then for now, then in zip(target, items, strict=True)):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(items)
