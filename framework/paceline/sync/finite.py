"""Finds NaN and infinity on a GPU without waiting for it."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.distributed.group import Group
from paceline.errors import PacelineError
from paceline.host_copy import HostCopy
from paceline.sync.layout import largest_magnitudes
from paceline.sync.transports.base import NotFinite
from paceline.tensors import address_of

_FLAGS = 128
# Each overflow halves the loss scale, so after this many the scale is not the cause.
_MOST_OVERFLOWS = 32


class Fault(NamedTuple):
    """A value that is not finite. Faults sort by time, so the least of all ranks' is the cause."""

    # The check-ins before it, and then 0 for weights or the global step for a gradient.
    time: tuple[int, int]
    message: str


# Turns the values that a check has brought to the host into a fault, or None.
FindFault = Callable[[list[float]], Fault | None]


class FiniteCheck:
    """Queues each check for NaN ahead of its transfer, and reads it once the device has come that far.

    By then a NaN may have reached every rank. So a rank that has found one only says so at the next check-in,
    and all then call `require` to name the first. They also call it before any weights are saved.
    """

    def __init__(self, rank: int) -> None:
        self.check_ins = 0
        self._rank = rank
        self._pending: deque[tuple[HostCopy, FindFault]] = deque()
        self._fault: Fault | None = None

    def enqueue(
        self, views: list[Tensor], name_of: Callable[[int], str], step: int, allowed: Sequence[int] = ()
    ) -> None:
        """Queue a check of tensors on one device. Each may reach its `non_finite_level` in `allowed`."""
        time, rank = (self.check_ins, 0), self._rank

        def find_fault(magnitudes: list[float]) -> Fault | None:
            for index, magnitude in enumerate(magnitudes):
                if non_finite_level(magnitude) > (allowed[index] if allowed else 0):
                    return Fault(time, str(not_finite(name_of(index), rank, step)))
            return None

        if views:
            self.enqueue_values(largest_magnitudes(views), find_fault)

    def enqueue_values(self, values: Tensor, find_fault: FindFault) -> None:
        self._pending.append((HostCopy(values), find_fault))

    def has_fault(self, wait: bool = False) -> bool:
        """Say whether this rank has found a fault, from the verdicts that have arrived or from all."""
        while self._pending and (wait or self._pending[0][0].has_arrived()):
            download, find_fault = self._pending.popleft()
            if fault := find_fault(download.wait().tolist()):
                self._fault = min(fault, self._fault or fault)
        return self._fault is not None

    def require(self, group: Group) -> None:
        """Wait for every verdict, and raise the first fault of any rank. The group calls it together."""
        self.has_fault(wait=True)
        if faults := [fault for fault in group.all_gather(self._fault) if fault]:
            raise PacelineError(min(faults, key=lambda fault: fault.time).message)


class GradientCheck:
    """Gives each step a flag on the device, which the step's own kernels set, and reads many at once."""

    def __init__(self, check: FiniteCheck, rank: int, device: torch.device) -> None:
        self._check, self._rank, self._device = check, rank, device
        self._flags: list[Tensor] = []
        self.reset()

    def reset(self) -> None:
        # For each flag in use: its time, this rank's step, and whether the loss was scaled.
        self._steps: list[tuple[tuple[int, int], int, bool]] = []
        self._overflows = 0

    def flag_for(self, step: int, global_step: int, is_scaled: bool) -> Tensor:
        """Return a zero, which is to be made nonzero if this step has a gradient that is not finite."""
        if not self._flags:
            self._all_flags = torch.zeros(_FLAGS, dtype=torch.float32, device=self._device)
            self._flags = list(self._all_flags)
        if len(self._steps) == _FLAGS:
            self.flush()
            self._check.has_fault()
        if not self._steps:
            self._all_flags.zero_()
        self._steps.append(((self._check.check_ins, global_step + 1), step, is_scaled))
        return self._flags[len(self._steps) - 1]

    def flush(self) -> None:
        """Queue the verdict on the steps so far."""
        if self._steps:
            self._check.enqueue_values(self._all_flags, partial(self._find_fault, self._steps))
            self._steps = []

    def _find_fault(self, steps: list[tuple[tuple[int, int], int, bool]], flags: list[float]) -> Fault | None:
        for (time, step, is_scaled), flag in zip(steps, flags, strict=False):
            self._overflows = self._overflows + 1 if flag else 0
            if flag and (not is_scaled or self._overflows >= _MOST_OVERFLOWS):
                return Fault(
                    time,
                    f"A gradient held NaN or infinity on rank {self._rank} at step {step}, and has reached "
                    "every rank. Lower the learning rate, or check that rank's data. "
                    "sync.check_finite=false turns this check off.",
                )
        return None


def non_finite_level(magnitude: float) -> int:
    """Rank a tensor by its largest magnitude: 0 if it is finite, 1 with infinity, and 2 with NaN."""
    return 2 if math.isnan(magnitude) else int(math.isinf(magnitude))


def name_holding(tensors: Mapping[str, Tensor], view: Tensor) -> str:
    """Return the name of the tensor of which `view` is a part."""
    below = [name for name, tensor in tensors.items() if address_of(tensor) <= address_of(view)]
    return max(below, key=lambda name: address_of(tensors[name]))


def named_error(
    tensors: Mapping[str, Tensor], group: Group, steps: Sequence[int], fault: NotFinite
) -> PacelineError:
    """Turn a transport's complaint into an error that names the tensor, the rank and the step."""
    return not_finite(name_holding(tensors, fault.view), group.global_ranks[fault.rank], steps[fault.rank])


def not_finite(name: str, rank: int, step: int) -> PacelineError:
    return PacelineError(
        f"{name} holds NaN or infinity on rank {rank} at step {step}, so the run stops before that is "
        "saved. Lower the learning rate, clip gradients, or check that rank's data. "
        "sync.check_finite=false turns this check off."
    )
