"""Saves what a script's own samplers and data sets keep in their attributes, with no `state_dict`."""

import contextlib
import copy
import pickle
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler, Subset
from xxhash import xxh3_64_intdigest

from paceline.checkpoint.torch_state import access_to
from paceline.data.inspection import samplers_of
from paceline.data.randomness import GENERATORS
from paceline.heap import live_objects, live_types
from paceline.state import State

STOCK_SAMPLERS = (SequentialSampler, RandomSampler, DistributedSampler)


@dataclass(eq=False)
class _Part:
    """A sampler, a data set or a collator, with digests of its attributes as they first were."""

    owner: weakref.ref[Any]
    is_sampler: bool
    first: dict[str, int]

    def read(self) -> dict[str, bytes]:
        """Return the pickles of its generators and, for a sampler, of its numbers and indices."""
        owner, found = self.owner(), {}
        # A sampler that takes the epoch derives the rest from that.
        has_numbers = self.is_sampler and not hasattr(owner, "set_epoch")
        for name, value in getattr(owner, "__dict__", {}).items():
            if isinstance(value, GENERATORS) and (access := access_to(value)):
                with contextlib.suppress(NotImplementedError):  # SystemRandom has no state.
                    found[name] = pickle.dumps(_as_array(access[0]()))
            elif has_numbers and _are_numbers(value):
                found[name] = pickle.dumps(_as_array(value))
        return found

    def changed(self) -> dict[str, bytes]:
        return {
            name: each
            for name, each in self.read().items()
            if xxh3_64_intdigest(each) != self.first.get(name)
        }

    def load(self, state: State) -> None:
        attributes = getattr(self.owner(), "__dict__", {})
        for name, saved in state.items():
            present = attributes.get(name)
            if isinstance(present, torch.Generator | torch.Tensor) and isinstance(saved, np.ndarray):
                saved = torch.from_numpy(saved.copy())
            if isinstance(present, GENERATORS) and (access := access_to(present)):
                access[1](saved)
            else:
                attributes[name] = copy.deepcopy(saved)


class SourceAttributes:
    """Follows the generators of a source's parts, and a sampler's counters and indices.

    A checkpoint has those that have changed, as they are and as they were when the epoch began.
    """

    def __init__(self) -> None:
        self._parts: dict[int, _Part] = {}
        self._current: list[_Part] = []
        self._at_start: list[dict[str, bytes]] = []
        # What a checkpoint has of other sources' parts, and the objects that may be those.
        self._waiting: list[tuple[str, State]] = []
        self._candidates: list[weakref.ref[Any]] = []

    def begin_epoch(self, source: Any, collate: Any, saved: list[State]) -> None:
        """Begin an epoch, before its order is drawn. `saved` is `at_start` of the one that it resumes."""
        self._parts = {key: part for key, part in self._parts.items() if part.owner() is not None}
        self._current = [self._part_for(*pair) for pair in _owners_in(source, collate)]
        for part, state in zip(self._current, saved, strict=False):
            part.load(state)
        self._at_start = [part.changed() for part in self._current]

    def end_epoch(self) -> None:
        self._current, self._at_start = [], []

    def at_start(self) -> list[dict[str, Any]]:
        return list(map(_unpickled, self._at_start))

    def state_dict(self) -> dict[str, Any]:
        others = [part for part in self._parts.values() if part.owner() is not None]
        others = [part for part in others if part not in self._current]
        named = [(type(part.owner()).__qualname__, _unpickled(part.changed())) for part in others]
        return {
            "current": [_unpickled(part.changed()) for part in self._current],
            "others": [pair for pair in named + self._waiting if pair[1]],
        }

    def load_state_dict(self, state: State | None) -> None:
        """Restore them at the saved place. A part that the script makes later starts afresh."""
        if state is None:
            return
        for part, saved in zip(self._current, state["current"], strict=False):
            # A sampler that is under way has come here by itself.
            part.load({} if part.is_sampler else saved)
        self._parts = {id(part.owner()): part for part in self._current}
        if waiting := list(state["others"]):
            kinds = (
                kind for kind in live_types() if kind.__qualname__ in dict(waiting) and kind.__weakrefoffset__
            )
            self._waiting, self._candidates = waiting, list(map(weakref.ref, live_objects(*kinds)))

    def _part_for(self, owner: Any, is_sampler: bool) -> _Part:
        if (part := self._parts.get(id(owner))) is None:
            part = self._parts[id(owner)] = _Part(weakref.ref(owner), is_sampler, {})
            part.first = {name: xxh3_64_intdigest(each) for name, each in part.read().items()}
            waiting = next((pair for pair in self._waiting if pair[0] == type(owner).__qualname__), None)
            if waiting and any(each() is owner for each in self._candidates):
                self._waiting = [pair for pair in self._waiting if pair is not waiting]
                part.load(waiting[1])
        return part


def _owners_in(source: Any, collate: Any) -> list[tuple[Any, bool]]:
    """Return the parts of a source that may keep such state, each with whether it is a sampler."""
    samplers, data = [], source
    if isinstance(source, DataLoader):
        samplers, data, collate = samplers_of(source), source.dataset, source.collate_fn
    while isinstance(data, Subset):
        data = data.dataset
    found = [(each, True) for each in samplers if type(each) not in STOCK_SAMPLERS]
    found += [(each, False) for each in (data, collate, getattr(data, "transform", None))]
    return [pair for pair in found if hasattr(pair[0], "__dict__") and type(pair[0]).__weakrefoffset__]


def _are_numbers(value: Any) -> bool:
    """Say whether it is a number, or holds only those, to judge by its first item."""
    if isinstance(value, torch.Tensor):
        return value.is_cpu and value.ndim <= 1 and value.dtype in (torch.int64, torch.float64, torch.float32)
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iuf"
    if type(value) in (list, dict):
        first = next(iter(value.values() if isinstance(value, dict) else value), 0)
        return not isinstance(first, torch.Tensor) and _are_numbers(first)
    return isinstance(value, int | float | np.integer)


def _as_array(value: Any) -> Any:
    """Return a tensor as an array, whose pickle depends only on its values."""
    return value.detach().clone().numpy() if isinstance(value, torch.Tensor) else value


def _unpickled(pickles: dict[str, bytes]) -> dict[str, Any]:
    """Return the values. The pickles were made in this process, and no checkpoint holds one."""
    return {name: pickle.loads(each) for name, each in pickles.items()}
