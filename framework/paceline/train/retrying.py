"""Going back to the start of a step whose forward or backward pass ran out of memory."""

import contextlib
import gc
import logging
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from paceline._torch import copy_each
from paceline.data.randomness import random_state, set_random_state
from paceline.memory.oom import find_oom
from paceline.sync.replica import Replica, bindings_of, rebind
from paceline.tensors import in_memory_order

log = logging.getLogger(__name__)

T = TypeVar("T")

# After this many steps in a row that needed a smaller size, it becomes the usual one.
_STEPS_TO_ADOPT = 3


class Retrier:
    """It is this rank's own affair: nothing has been synced by then. In a trial it only holds its memory."""

    def __init__(self, device: torch.device, retries: bool) -> None:
        self._device, self._retries = device, retries
        self._steps_in_a_row = 0
        self.last_size: int | None = None

    def run(
        self, attempt: Callable[[int], T], size: int, examples: int, replica: Replica, step: int
    ) -> tuple[T, int]:
        """The result of `attempt` at the largest size that worked, and the size for later steps."""
        usual = size
        with self._start_kept(replica) as go_back:
            while True:
                try:
                    self.last_size = size
                    result = attempt(size)
                    break
                except (RuntimeError, MemoryError) as error:
                    size = min(size, examples)
                    if size == 1 or not self._retries or find_oom(error) is None:
                        raise
                # Only here has the error let go of the failed pass's tensors.
                size = -(-size // 2)
                log.warning(
                    "Step %d ran out of memory, and is done again in micro-batches of %d.", step, size
                )
                go_back()
        self._steps_in_a_row = self._steps_in_a_row + 1 if size < usual else 0
        return result, size if self._steps_in_a_row >= _STEPS_TO_ADOPT else usual

    @contextlib.contextmanager
    def _start_kept(self, replica: Replica) -> Iterator[Callable[[], None]]:
        generators, bindings = random_state(self._device), bindings_of(replica.model)
        buffers = [
            in_memory_order(t) for _, table in bindings for t in table.values() if isinstance(t, Tensor)
        ]
        values = [buffer.clone() for buffer in buffers]
        # Another optimizer's gradients may be accumulating, but copying them would cost what is lacking.
        cleared = [parameter for parameter in replica.parameters.values() if parameter.grad is None]

        def go_back() -> None:
            for parameter in cleared:
                parameter.grad = None
            gc.collect()
            rebind(bindings)
            copy_each(buffers, values)
            set_random_state(generators, self._device)

        yield go_back
