"""Keeping a GPU's reserved memory near the budget, so that the saving shows in nvidia-smi.

torch gives cached memory back only when it meets a cap. So a pass runs under one, and an op that still finds
no room is tried again under a higher one. The fence itself never ends a run.
"""

from collections.abc import Callable
from typing import Any

import torch

from paceline.memory.phases import has_compiled

# The cap starts this share above the budget, for the gaps between tensors, and rises by as much at a time.
_NOTCH = 0.04
_MOST_NOTCHES = 12


class Fence:
    def __init__(self, budget_bytes: int, set_cap: Callable[[int | None], None]) -> None:
        self._budget_bytes, self._set_cap = budget_bytes, set_cap
        self._notches: int | None = None

    def put_up(self) -> None:
        self._move(1)

    def lift(self) -> None:
        self._move(None)

    def run(self, call: Callable[[], Any], can_retry: bool, free: Callable[[int], int] | None) -> Any:
        # Compiled code allocates between ops, where nothing could try again.
        if self._notches is not None and has_compiled():
            self.lift()
        if not can_retry:
            notches = self._notches
            self.lift()
            try:
                return call()
            finally:
                self._move(notches)
        while True:
            try:
                return call()
            except torch.OutOfMemoryError:
                if free is not None and free(int(_NOTCH * self._budget_bytes)):
                    continue
                if self._notches is None:
                    raise
                self._move(self._notches + 1 if self._notches < _MOST_NOTCHES else None)

    def _move(self, notches: int | None) -> None:
        if notches != self._notches:
            self._notches = notches
            self._set_cap(notches and int(self._budget_bytes * (1 + notches * _NOTCH)))
