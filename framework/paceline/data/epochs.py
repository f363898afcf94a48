"""Calling `set_epoch` on each layer of a source that has it, unless the script does."""

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from paceline.data.inspection import is_hugging_face, reference
from paceline.records.findings import Findings

_MOST_DEPTH, _MOST_ITEMS = 6, 64


class _Untouched(int):
    """A layer's epoch as the last loop left it. The script's call replaces it, even with the same number."""

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


@dataclass
class _Layer:
    owner: Any
    is_scripts: bool
    # Its numbers when its last epoch ended, or None if a checkpoint is about to overwrite them.
    numbers: dict[str, int] | None = None


class EpochSetter:
    """Gives the epoch to loaders, samplers, data sets and collators, and notices the script's own calls."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        # The number that an enclosing `run.epochs` has given the script.
        self.scripts_epoch: int | None = None
        self._known: dict[int, _Layer] = {}
        self._current: list[_Layer] = []

    def begin_epoch(self, source: Any, epoch: int, collate: Any = None) -> None:
        self._known = {key: known for key, known in self._known.items() if known.owner() is not None}
        layers = list(_layers([source, collate], set(), _MOST_DEPTH))
        # In its first loop, a layer at the script's own number may have had that from the script.
        as_set = {
            id(each) for each in layers if id(each) not in self._known and self._is_at_scripts_epoch(each)
        }
        self._current = [self._look_at(layer, epoch) for layer in layers]
        in_workers = _in_persistent_workers(source)
        for layer in layers:
            # An outer layer may pass the epoch on, and so would overwrite the script's in an inner one.
            if any(self._known[id(inner)].is_scripts for inner in _layers(layer, set(), _MOST_DEPTH)):
                continue
            if id(layer) not in in_workers:
                layer.set_epoch(self.scripts_epoch if id(layer) in as_set else epoch)
            elif epoch:
                self._findings.warn(
                    "set_epoch",
                    f"{type(layer).__name__}.set_epoch cannot reach the copies in persistent workers, which "
                    "stay at their first epoch. Make the DataLoader with persistent_workers=False.",
                    on_all_ranks=True,
                )

    def end_epoch(self) -> None:
        for known in self._current:
            if (layer := known.owner()) is not None:
                for name, number in _epochs_in(layer).items():
                    if type(vars(layer)[name]) is int:
                        vars(layer)[name] = _Untouched(number)
                known.numbers = _epochs_in(layer) or _numbers_in(layer)
        self._current = []

    def before_restore(self, source: Any) -> None:
        """Look at the layers before a checkpoint gives them an epoch, which is then not the script's."""
        for layer in _layers(source, set(), _MOST_DEPTH):
            self._look_at(layer, epoch=0).numbers = None

    def _is_at_scripts_epoch(self, layer: Any) -> bool:
        return {*_epochs_in(layer).values()} == {self.scripts_epoch}

    def _look_at(self, layer: Any, epoch: int) -> _Layer:
        epochs = _epochs_in(layer)
        # A layer may start at 1, as a script's own count may.
        is_set = max(epochs.values(), default=0) > min(epoch, 1)
        known = self._known.get(id(layer))
        if known is None or known.owner() is not layer:
            known = self._known[id(layer)] = _Layer(reference(layer), is_set)
        elif known.numbers is not None:
            is_changed = known.numbers != (epochs or _numbers_in(layer))
            is_called = is_changed or any(type(vars(layer)[name]) is int for name in epochs)
            known.is_scripts = is_called or (known.is_scripts and is_set)
        return known


def _layers(value: Any, seen: set[int], depth: int) -> Iterator[Any]:
    """Yield what has `set_epoch` in a source, from the inside out."""
    if id(value) in seen or not depth or isinstance(value, torch.nn.Module | torch.Tensor | type):
        return
    seen.add(id(value))
    if type(value) in (list, tuple, dict):
        items = value.values() if isinstance(value, dict) else value
        for item in items if len(value) <= _MOST_ITEMS else ():
            yield from _layers(item, seen, depth - 1)
    elif isinstance(value, Iterable | Dataset) or hasattr(value, "__getitem__") or callable(value):
        if not is_hugging_face(value, "IterableDataset"):
            for field in list(getattr(value, "__dict__", {}).values()):
                yield from _layers(field, seen, _MOST_DEPTH if _takes_epoch(value) else depth - 1)
        if _takes_epoch(value):
            yield value


def _takes_epoch(layer: Any) -> bool:
    if not hasattr(type(layer), "set_epoch"):
        return False
    try:
        inspect.signature(layer.set_epoch).bind(0)
    except (TypeError, ValueError):
        return False
    return True


def _in_persistent_workers(source: Any) -> set[int]:
    """Return the ids of the layers that workers have copied for good, and that share no memory with them."""
    if not (isinstance(source, DataLoader) and source.persistent_workers):
        return set()
    layers = _layers([source.dataset, source.collate_fn], set(), _MOST_DEPTH)
    return {
        id(each) for each in layers if any(isinstance(vars(each)[name], int) for name in _epochs_in(each))
    }


def _numbers_in(layer: Any) -> dict[str, int]:
    def is_number(value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            return value.is_cpu and value.ndim == 0 and value.dtype is torch.int64
        return isinstance(value, int) and not isinstance(value, bool)

    return {name: int(value) for name, value in getattr(layer, "__dict__", {}).items() if is_number(value)}


def _epochs_in(layer: Any) -> dict[str, int]:
    names = ("epoch", "current_epoch", "cur_epoch", "epoch_idx", "epoch_index")
    return {name: number for name, number in _numbers_in(layer).items() if name.lstrip("_") in names}
