"""Finds the tensors that every step leaves behind, on a device whose allocator keeps no count."""

import torch

from paceline.memory.tensor_meter import TensorMeter
from paceline.memory.timeline import MIN_LEAK_BYTES, LeakDetector

# Tensors that outlive their step by this many steps are taken to be kept for good.
_LASTING_STEPS = 3


class KeptTensors:
    """Follows the tensors that some steps make, to see whether they are ever freed.

    Following slows a step. So it covers the last two early steps and then, only while all those so far have
    left something, the 2nd, 4th, 8th... later step. A rise that ends, as when a cache is full, ends that too.
    """

    def __init__(self, device: torch.device, leaks: LeakDetector) -> None:
        self._device, self._leaks = device, leaks
        self._meters: list[TensorMeter] = []
        self._later_steps = 0

    @property
    def current(self) -> TensorMeter | None:
        """The meter of the latest step that was followed."""
        return self._meters[-1] if self._meters else None

    def begin_early_step(self) -> None:
        self._meters, self._later_steps = [*self._meters[-1:], TensorMeter(self._device)], 0

    def begin_later_step(self) -> bool:
        """Count a step, and return whether it is to be followed, by a new `current`."""
        self._later_steps += 1
        is_due = self._later_steps > 1 and self._later_steps.bit_count() == 1
        if is_due and (self.bytes_per_step() >= MIN_LEAK_BYTES or self._leaks.keeps_graphs()):
            self._meters.append(TensorMeter(self._device))
            return True
        return False

    @property
    def is_confirmed(self) -> bool:
        """Whether a later step has been followed, and has had time to free its tensors."""
        return len(self._meters) > 2 and self._later_steps >= 2 + _LASTING_STEPS

    def bytes_per_step(self) -> int:
        """Return the least that any followed step has left, without what a step before it had made."""
        meters = self._meters
        return min((each.live_bytes_beside(meters[:index]) for index, each in enumerate(meters)), default=0)
