"""Records a step op by op, on real or fake tensors: the memory at each op, and every allocation."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from paceline._torch import (
    FakeTensor,
    FakeTensorMode,
    is_in_backward,
    is_item_op,
    is_profiling,
    returns_alias,
    unset_fake_temporarily,
)
from paceline.memory.allocator import read_stats
from paceline.memory.tensor_meter import TensorMeter, allocator_changes
from paceline.settings import MiB
from paceline.tensors import tensors_in

SCRATCH = "scratch of "
# On CPU only the profiler sees scratch space. It is slow, and only these ops take enough to matter.
_PROFILED = "mkldnn_rnn"
_WITHOUT_EFFECT = ("prim.", "profiler.", "aten.detach", "aten.lift_fresh")


class OpMemory(NamedTuple):
    """The memory that is in use as one op ends."""

    op: str
    in_backward: bool
    tensor_bytes: int
    # What the allocator gave beside that: libraries' workspaces, and scratch space inside the op.
    workspace_bytes: int = 0
    scratch_bytes: int = 0


@dataclass(slots=True)
class Allocation:
    """One allocation. If it has been freed, that was just before allocation number `until`."""

    op: str
    size: int
    number: int
    until: int | None = None


class StepTrace(NamedTuple):
    """What a step with a batch of `examples` did."""

    examples: int
    ops: list[OpMemory]
    allocations: list[Allocation]


class Recorder(TensorMeter):
    """Records each op's memory and each allocation. It resets torch's peak counters."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.is_fake = False
        self._device, self._is_paused, self._op = device, False, "given"
        self._op_memory: list[OpMemory] = []
        self._allocations: list[Allocation] = []
        self._alive: dict[int, Allocation] = {}
        self._profile: profile | None = None
        self._allocation_count = self._workspace_bytes = 0

    def start(self) -> None:
        self._ops.start(self._count, before=self._before)

    def take(self, examples: int) -> StepTrace:
        """Return what has happened since the last call."""
        trace = StepTrace(examples, self._op_memory, self._allocations)
        self._op_memory, self._allocations = [], []
        return trace

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out the ops that make a batch."""
        self._is_paused, self._op = True, "given"
        try:
            yield
        finally:
            self._is_paused = False

    def _count(self, op: Any, args: object, kwargs: dict[str, Any], result: object) -> None:
        if self._is_paused:
            return
        self._op = name = str(op)
        # A fake view of a real tensor has a storage of its own, which takes no memory.
        if not (self.is_fake and returns_alias(op)) or "lift_fresh" in name:
            super()._count(op, args, kwargs, result)
        if not name.startswith(_WITHOUT_EFFECT):
            self._op_memory.append(OpMemory(name, is_in_backward(), self.live_bytes, *self._note_scratch()))

    def _storages_of(self, value: object) -> Iterator[torch.UntypedStorage]:
        yield from super()._storages_of(value)
        for tensor in tensors_in(value) if self.is_fake else ():
            if (device := fake_device_of(tensor)) and device.type == self._device.type:
                yield tensor.untyped_storage()

    def _follow(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._alive:
            self._alive[id(storage)] = self._allocate(self._op, storage.nbytes())
        super()._follow(storage)

    def _forget(self, key: int) -> None:
        self._alive.pop(key).until = self._allocation_count
        super()._forget(key)

    def _allocate(self, op: str, size: int) -> Allocation:
        self._allocations.append(Allocation(op, size, self._allocation_count))
        self._allocation_count += 1
        return self._allocations[-1]

    def _before(self, op: object) -> None:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        elif _PROFILED in str(op) and not (self.is_fake or is_profiling()):
            self._profile = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
            self._profile.start()

    def _profiled_scratch_bytes(self) -> int:
        if self._profile is None:
            return 0
        ended, self._profile = self._profile, None
        ended.stop()
        levels = list(itertools.accumulate(allocator_changes(ended), initial=0))
        return max(levels) - levels[-1]

    def _note_scratch(self) -> tuple[int, int]:
        """Return the libraries' workspaces, and the scratch space of the op that has just run."""
        if self._device.type != "cuda":
            return 0, self._profiled_scratch_bytes()
        kept_bytes = scratch_bytes = 0
        if not self.is_fake:
            stats = read_stats(self._device)
            kept_bytes = stats.requested_bytes - self.live_bytes
            scratch_bytes = stats.peak_requested_bytes - stats.requested_bytes
        if kept_bytes > self._workspace_bytes + MiB:
            self._allocate("workspace", kept_bytes - self._workspace_bytes)
            self._workspace_bytes = kept_bytes
        # Even if it is empty, so that steps of different sizes make the same allocations.
        scratch = self._allocate(SCRATCH + self._op, scratch_bytes)
        scratch.until = self._allocation_count
        return kept_bytes, scratch_bytes


class FakeStepMode(FakeTensorMode):
    """Runs a script's own step on fake tensors, which have shapes and take no memory.

    The model stays real, and is only read. It is left with fake gradients, for `drop_fake_gradients`.
    """

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.has_invented_a_value = False

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_item_op(func):
            return super().dispatch(func, types, args, kwargs or {})
        tensor = args[0]
        # Optimizers count their steps in real tensors on the host. Any other value is a zero, since an
        # error would end the user's loop, and the calibration with it.
        with real_tensors():
            if fake_device_of(tensor):
                self.has_invented_a_value, tensor = True, torch.zeros((), dtype=tensor.dtype, device="cpu")
            return tensor.item()


def drop_fake_gradients(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        if tensor.is_leaf and fake_device_of(tensor.grad):
            tensor.grad = None


def fake_device_of(tensor: object) -> torch.device | None:
    """Return the device that a fake tensor stands for, or None for anything else."""
    return tensor.fake_device if isinstance(tensor, FakeTensor) else None


def real_tensors() -> AbstractContextManager[object]:
    """Return a context that suspends the fake tensor mode."""
    return unset_fake_temporarily()
