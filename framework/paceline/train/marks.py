"""The random generators at places that a resumed script passes again, so that it draws the same there."""

from collections.abc import Mapping
from typing import Any

import torch

from paceline.data.randomness import random_state, set_random_state

_MOST_MARKS = 6


class Marks:
    """A script may draw between its loops, as for the next pass's order, and a source for each batch."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # At the latest starts of epochs and ends of passes, by the loop's number or 0, and the count there.
        self._at_turns: dict[tuple[int, int], Any] = {}
        self._before_batch: Any = None
        self._evaluates_freely = False
        self._saved: Mapping[str, Any] = {}

    def aim(self, position: Mapping[str, Any]) -> None:
        self._saved = position

    def turn(self, loop: int, count: int, is_replaying: bool) -> None:
        if is_replaying:
            self._go_back_to(self._saved.get("marks", {}).get((loop, count)))
        kept = [item for item in self._at_turns.items() if item[0][0] != loop or item[0][1] == count - 1]
        self._at_turns = dict(kept[1 - _MOST_MARKS :]) | {(loop, count): random_state(self._device)}

    def repeat_batch(self) -> None:
        self._go_back_to(self._saved["random_before_batch"])

    def before_batch(self, may_evaluate: bool) -> None:
        """An evaluation may be cut short in this iteration. Noting the state in each would cost 0.1 ms."""
        self._before_batch = random_state(self._device) if may_evaluate or self._evaluates_freely else None

    def note_evaluation_in_iteration(self) -> None:
        self._evaluates_freely |= self._before_batch is None

    def state(self, in_iteration: bool) -> dict[str, Any]:
        return {"marks": self._at_turns, "random_before_batch": self._before_batch if in_iteration else None}

    def _go_back_to(self, state: Any) -> None:
        if state is not None:
            set_random_state(state, self._device)
