"""Calls `set_epoch` on each layer of a source that has it, unless the script does."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from paceline.data.inspection import is_hugging_face, reference
from paceline.records.findings import INEXACT, Findings

_MOST_DEPTH, _MOST_ITEMS = 6, 64

# For each layer of a source: whether the script sets its epoch, and that epoch by its attribute's name.
Saved = Sequence[tuple[bool, dict[str, int]]]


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
    # Whether it has been in only one loop, after which a call of `set_epoch(0)` has yet to show.
    is_new: bool = True


class EpochSetter:
    """Gives the epoch to loaders, samplers, data sets and collators, and notices the script's own calls."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        # The number that an enclosing `run.epochs` has given the script.
        self.scripts_epoch: int | None = None
        self._known: dict[int, _Layer] = {}
        self._current: list[_Layer] = []

    @property
    def is_undecided(self) -> bool:
        """Whether a run that resumed at the next epoch could miss that the script sets a layer's epoch."""
        return any(
            max(_epochs_in(layer).values(), default=0) <= 1 if known.is_scripts else known.is_new
            for known in self._known.values()
            if (layer := known.owner()) is not None
        )

    def begin_epoch(self, source: Any, epoch: int, collate: Any = None, saved: Saved = ()) -> None:
        """Begin a loop. `saved` is the `state_dict` of the one that it resumes."""
        self._known = {key: known for key, known in self._known.items() if known.owner() is not None}
        layers = list(layers_of([source, collate]))
        # In its first loop, a layer at the script's own number may have had that from the script.
        as_set = {
            id(each) for each in layers if id(each) not in self._known and self._is_at_scripts_epoch(each)
        }
        self._current = [self._look_at(layer, epoch) for layer in layers]
        for layer, known, (is_scripts, numbers) in zip(layers, self._current, saved, strict=False):
            known.is_scripts |= is_scripts
            if is_scripts and len(numbers) == 1 and numbers != _epochs_in(layer):
                self._put_back(layer, *numbers.values())
        in_workers = _in_persistent_workers(source)
        for layer in layers:
            # An outer layer may pass the epoch on, and so would overwrite the script's in an inner one.
            if any(self._known[id(inner)].is_scripts for inner in layers_of(layer)):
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
        for layer in layers_of(source):
            self._look_at(layer, epoch=0).numbers = None

    def state_dict(self) -> Saved:
        return [(known.is_scripts, _epochs_in(known.owner())) for known in self._current]

    def _put_back(self, layer: Any, epoch: int) -> None:
        self._findings.warn(
            INEXACT,
            f"The script had called {type(layer).__name__}.set_epoch({epoch}) before its checkpoint, but has "
            "given another number now. This epoch goes on with the saved one, but later ones may repeat an "
            "order. Count with run.epochs, or leave set_epoch to Paceline.",
            "set_epoch",
            on_all_ranks=True,
        )
        layer.set_epoch(epoch)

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
            known.is_new = False
            is_changed = known.numbers != (epochs or _numbers_in(layer))
            is_called = is_changed or any(type(vars(layer)[name]) is int for name in epochs)
            known.is_scripts = is_called or (known.is_scripts and is_set)
        return known


def layers_of(value: Any, seen: set[int] | None = None, depth: int = _MOST_DEPTH) -> Iterator[Any]:
    """Yield what has `set_epoch` in a source, from the inside out."""
    seen = set() if seen is None else seen
    if id(value) in seen or not depth or isinstance(value, torch.nn.Module | torch.Tensor | type):
        return
    seen.add(id(value))
    if type(value) in (list, tuple, dict):
        items = value.values() if isinstance(value, dict) else value
        for item in items if len(value) <= _MOST_ITEMS else ():
            yield from layers_of(item, seen, depth - 1)
    elif isinstance(value, Iterable | Dataset) or hasattr(value, "__getitem__") or callable(value):
        if not is_hugging_face(value, "IterableDataset"):
            for field in list(getattr(value, "__dict__", {}).values()):
                yield from layers_of(field, seen, _MOST_DEPTH if _takes_epoch(value) else depth - 1)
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
    layers = layers_of([source.dataset, source.collate_fn])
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
