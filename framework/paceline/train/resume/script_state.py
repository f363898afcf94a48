"""Keeps what the script's code changes between its loops, so that a resume can run that code again."""

import contextlib
import copy
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline._torch import tables_of, version_of
from paceline.checkpoint.torch_state import modules_of, state_of
from paceline.checkpoint.tree import is_storable
from paceline.distributed.agreement import digest
from paceline.settings import KiB
from paceline.state import State
from paceline.tensors import parameters_of

# Where a segment begins: (a `run.epochs`'s number, its epoch), or (0, n) after the nth `run.batches`.
Key = tuple[int, int]

_PLAIN = (bool, int, float, str, type(None))
_TORCHS_OWN = frozenset(vars(nn.Module()))
# An opening leaves out an object with more.
_MOST_VALUES, _MOST_BYTES = 4096, 64 * KiB
_MOST_OPENINGS = 8


class _Description(NamedTuple):
    """The model apart from its weights."""

    # A digest of its modules' classes and its tensors' names, with the parameters' shapes.
    structure: bytes
    # By each module's name: its attributes that are numbers or strings, and marks of its other ones.
    settings: dict[str, dict[str, Any]]
    others: dict[str, list[object]]
    frozen: list[str]


class _Segment(NamedTuple):
    """The script's code that is running between two loop boundaries, and what it found."""

    key: Key
    model: _Description
    objects: dict[str, Any]


class ScriptState:
    """Keeps the modules' changed settings, such as a dropout rate, and the openings of the latest segments.

    An opening has what a segment has changed, as it was before: settings, frozen parameters, and attached
    lists, counters, schedulers and generators. A resume puts it back before that code runs again, which would
    otherwise pop a second stage from a list, or unfreeze a second layer.
    """

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer], objects: Mapping[str, Any]) -> None:
        self._model, self._optimizers = model, optimizers
        # Asking a loader for its state would start it.
        self.small_objects = {
            name: value
            for name, value in objects.items()
            if isinstance(value, Tensor | np.ndarray | dict | list | set | deque)
            or not isinstance(value, nn.Module | Optimizer | Iterable)
        }
        self._as_attached = self._describe().structure
        self._first: _Description | None = None
        self._segment: _Segment | None = None
        self._openings: dict[Key, dict[str, Any]] = {}
        # By each module's name, the settings that the script has changed between its loops.
        self._scripts_settings: dict[str, set[str]] = {}
        # The last epoch that began with the first loop's structure, and where the loops stood then.
        self._unchanged_key: Key | None = None
        self._unchanged_starts: Any = None

    @property
    def copies(self) -> dict[str, Any]:
        """The copies that it holds of the attached objects' state."""
        return self._segment.objects if self._segment else {}

    def begin_segment(self, key: Key, starts: Any) -> None:
        """Note a loop boundary after which the script's own code runs. `starts` is the cursor's."""
        now = self.end_segment()
        self._segment = _Segment(key, now, self._copy_objects())
        if key[0] and self._first and now.structure == self._first.structure:
            self._unchanged_key, self._unchanged_starts = key, starts

    def end_segment(self) -> _Description:
        """Note that a loop begins or moves on, and return the model as it is."""
        now = self._describe()
        self._first = self._first or now
        self._note_changes(now)
        self._segment = None
        return now

    def state_dict(self) -> dict[str, Any]:
        self._note_changes(now := self._describe())
        has_changed = self._first is not None and now.structure != self._first.structure
        return {
            "settings": self._changed_settings(now),
            "structures": (self._as_attached, now.structure),
            "starts": self._unchanged_starts if has_changed else None,
            "openings": self._openings,
        }

    def has_to_rebuild(self, saved: State) -> bool:
        """Say whether the script had changed the model after `attach`, and has yet to do so again."""
        as_attached, as_saved = saved["structures"]
        return bool(as_attached == self._as_attached != as_saved)

    def differs_from(self, saved: State) -> bool:
        return bool(self._describe().structure != saved["structures"][1])

    def load_state_dict(self, saved: State) -> None:
        """Put back the settings of a `state_dict` or of an opening, and the latter's frozen parameters."""
        modules = modules_of(self._model)
        for name in saved["settings"].keys() & modules.keys():
            vars(modules[name]).update(saved["settings"][name])
            self._scripts_settings.setdefault(name, set()).update(saved["settings"][name])
        if (frozen := saved.get("frozen")) is not None:
            for name, module in modules.items():
                for key, parameter in tables_of(module)[1].items():
                    if parameter is not None:
                        parameter.requires_grad_(f"{name}.{key}" not in frozen)

    def _note_changes(self, now: _Description) -> None:
        if (segment := self._segment) is None:
            return
        before = segment.model
        for name, own in now.settings.items():
            # Beside another change, as in an evaluation's forward pass, a number may describe a cache.
            if before.settings.get(name, own) != own and before.others[name] == now.others[name]:
                changed = {key for key in own if before.settings[name].get(key, own) != own[key]}
                self._scripts_settings.setdefault(name, set()).update(changed)
        objects = self._copy_objects()
        self._openings[segment.key] = {
            "settings": self._changed_settings(before),
            "frozen": set(before.frozen) if before.frozen != now.frozen else None,
            "objects": {
                name: _undoing(self.small_objects[name], segment.objects[name], state)
                for name, state in objects.items()
                if not _are_equal(segment.objects[name], state)
            },
        }
        for key in [key for key in self._openings if key != self._unchanged_key][:-_MOST_OPENINGS]:
            del self._openings[key]

    def _changed_settings(self, model: _Description) -> dict[str, dict[str, Any]]:
        """Return those that the script has changed between loops, and floats that have changed anywhere.

        A flag or a length that a forward pass has set may stand for something that no checkpoint holds.
        """
        first, found = (self._first or model).settings, {}
        for name, own in model.settings.items():
            if name in self._scripts_settings or first.get(name, own) != own:
                scripts, at_first = self._scripts_settings.get(name, ()), first.get(name, own)
                found[name] = {
                    key: value
                    for key, value in own.items()
                    if key in scripts or (type(value) is float and at_first.get(key) != value)
                }
        return found

    def _copy_objects(self) -> dict[str, Any]:
        copies = {}
        for name, value in list(self.small_objects.items()):
            try:
                copies[name] = _copied(state_of(value), iter(range(_MOST_VALUES)))
            except Exception:
                del self.small_objects[name]
        return copies

    def _describe(self) -> _Description:
        structure: list[object] = []
        settings, others, frozen, inside = {}, {}, [], set()
        for name, module in modules_of(self._model).items():
            _, parameters, buffers, caches = tables_of(module)
            own = {key: value for key, value in vars(module).items() if key not in _TORCHS_OWN}
            settings[name] = {key: value for key, value in own.items() if type(value) in _PLAIN}
            others[name] = [_mark_of(own[key]) for key in own if key not in settings[name]]
            others[name] += [_mark_of(buffers[key]) for key in buffers if key in caches]
            structure += name, type(module).__name__, [key for key in buffers if key not in caches]
            for key, parameter in parameters.items():
                if parameter is not None:
                    structure += key, tuple(parameter.shape)
                    frozen += [] if parameter.requires_grad else [f"{name}.{key}"]
                    inside.add(id(parameter))
        outside = sum(id(each) not in inside for owner in self._optimizers for each in parameters_of(owner))
        return _Description(digest((structure, outside)), settings, others, frozen)


def as_at_opening(saved: Any, undoing: State) -> Any:
    """Return an object's saved state, with a segment's changes to it undone."""
    if "whole" in undoing:
        return undoing["whole"]
    return {key: value for key, value in saved.items() if key not in undoing["added"]} | undoing["entries"]


def _undoing(value: Any, before: Any, after: Any) -> dict[str, Any]:
    """Return what `as_at_opening` needs. A dict's other entries keep the checkpoint's values."""
    if not isinstance(value, dict) or hasattr(value, "load_state_dict"):
        return {"whole": before}
    entries = {
        key: each for key, each in before.items() if key not in after or not _are_equal(each, after[key])
    }
    return {"entries": entries, "added": list(after.keys() - before.keys())}


@contextlib.contextmanager
def adding_groups_once(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Make `add_param_group` pass over a group that a checkpoint has already given the optimizer."""
    with contextlib.ExitStack() as undo:
        for optimizer in optimizers:
            if "add_param_group" not in vars(optimizer):
                vars(optimizer)["add_param_group"] = partial(_add_unless_held, optimizer)
                undo.callback(vars(optimizer).pop, "add_param_group")
        yield


def _add_unless_held(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
    given = param_group["params"]
    param_group["params"] = given = [given] if isinstance(given, Tensor) else list(given)
    held = set(map(id, parameters_of(optimizer)))
    if not all(id(each[1] if isinstance(each, tuple) else each) in held for each in given):
        type(optimizer).add_param_group(optimizer, param_group)


def _mark_of(value: Any) -> object:
    """Return something that changes when a cache is filled or replaced."""
    if isinstance(value, Tensor):
        return id(value), value.is_inference() or version_of(value)
    return id(value), len(value) if isinstance(value, dict | list | set | deque) else 0


def _copied(value: Any, allowance: Iterator[int]) -> Any:
    """Return a copy of small, plain state. Anything else raises."""
    next(allowance)
    if isinstance(value, Tensor | np.ndarray):
        if value.nbytes > _MOST_BYTES or not (isinstance(value, np.ndarray) or is_storable(value)):
            raise ValueError
        return value.detach().clone() if isinstance(value, Tensor) else value.copy()
    if isinstance(value, dict):
        twin = copy.copy(value)
        for key, item in value.items():
            twin[key] = _copied(item, allowance)
        return twin
    if isinstance(value, list | tuple | set | deque):
        items = [_copied(item, allowance) for item in value]
        return deque(items, value.maxlen) if isinstance(value, deque) else type(value)(items)
    if isinstance(value, (*_PLAIN, bytes, np.generic)):
        return value
    raise TypeError


def _are_equal(first: Any, second: Any) -> bool:
    """Compare two results of `_copied`."""
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_are_equal(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple | deque):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    if isinstance(first, Tensor):
        return first.device == second.device and torch.equal(first, second)
    return bool(np.array_equal(first, second) if isinstance(first, np.ndarray) else first == second)
