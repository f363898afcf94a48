"""What sources carry from one pass into the next: generators, a `state_dict`, and workers that persist."""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

_MOST_PASSES = 8


class Carryover:
    """A resumed run hands each pass that it skips the state in which that pass's source was saved."""

    def __init__(self) -> None:
        self._parts: dict[int, list[Callable[[], Any]]] = {}

    def passes(self) -> list[int]:
        return [number for number, parts in self._parts.items() if any(part() is not None for part in parts)]

    def begin_pass(self, parts: Sequence[Any]) -> None:
        """The pass that is running saves its own source."""
        ids = set(map(id, parts))
        self._parts = {
            number: earlier
            for number, earlier in list(self._parts.items())[-_MOST_PASSES:]
            if any(part() is not None and id(part()) not in ids for part in earlier)
        }

    def end_pass(self, number: int, parts: Sequence[Any]) -> None:
        if parts:
            self._parts[number] = list(map(_reference, parts))

    def state(self) -> dict[int, list[Any]]:
        return {number: [_state_of(part()) for part in self._parts[number]] for number in self.passes()}


def hand_back(parts: Sequence[Any], states: Sequence[Any]) -> None:
    for part, state in zip(parts, states, strict=False):
        if isinstance(part, torch.Generator) and isinstance(state, torch.Tensor):
            part.set_state(state)
        elif hasattr(part, "load_state_dict") and state is not None:
            part.load_state_dict(copy.deepcopy(state))


def _state_of(part: Any) -> Any:
    if isinstance(part, torch.Generator):
        return part.get_state()
    return part.state_dict() if hasattr(part, "load_state_dict") else None


def _reference(part: Any) -> Callable[[], Any]:
    """It keeps no data set alive that the script has dropped."""
    try:
        return weakref.ref(part)
    except TypeError:
        return lambda: part
