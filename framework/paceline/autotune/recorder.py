"""Recording a step op by op: what is live at each, and every allocation with its lifetime."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from paceline._torch import is_in_backward
from paceline.memory.tensor_meter import TensorMeter, allocator_changes
from paceline.settings import MiB
from paceline.tensors import tensors_in

SCRATCH = "scratch of "
# On CPU only the profiler sees scratch space. It is slow, and only these ops take enough to matter.
_PROFILED = "mkldnn_rnn"
_WITHOUT_EFFECT = ("prim.", "profiler.", "aten.detach", "aten.lift_fresh")


class Moment(NamedTuple):
    op: str
    in_backward: bool
    tensor_bytes: int
    # What the allocator gave beside that: libraries' workspaces, and scratch space inside the op.
    workspace_bytes: int = 0
    scratch_bytes: int = 0


@dataclass(slots=True)
class Allocation:
    """It was freed just before allocation number `until`, if it has been."""

    op: str
    size: int
    number: int
    until: int | None = None


class Trace(NamedTuple):
    examples: int
    moments: list[Moment]
    allocations: list[Allocation]


class Recorder(TensorMeter):
    """It works on real and on fake tensors. It resets torch's peak counters."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.is_fake = False
        self._device, self._is_paused, self._op = device, False, "given"
        self._moments: list[Moment] = []
        self._allocations: list[Allocation] = []
        self._alive: dict[int, Allocation] = {}
        self._profile: profile | None = None
        self._allocated = self._workspace_bytes = 0

    def start(self) -> None:
        self._ops.start(self._count, before=self._before)

    def take(self, examples: int) -> Trace:
        """What has happened since the last call."""
        trace = Trace(examples, self._moments, self._allocations)
        self._moments, self._allocations = [], []
        return trace

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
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
        is_view = any(each.alias_info for each in getattr(getattr(op, "_schema", None), "returns", ()))
        if not (self.is_fake and is_view) or "lift_fresh" in name:
            super()._count(op, args, kwargs, result)
        if not name.startswith(_WITHOUT_EFFECT):
            self._moments.append(Moment(name, is_in_backward(), self.live_bytes, *self._note_scratch()))

    def _storages_of(self, value: object) -> Iterator[torch.UntypedStorage]:
        yield from super()._storages_of(value)
        for tensor in tensors_in(value) if self.is_fake else ():
            if hasattr(tensor, "fake_device") and tensor.fake_device.type == self._device.type:
                yield tensor.untyped_storage()

    def _follow(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._alive:
            self._alive[id(storage)] = self._allocate(self._op, storage.nbytes())
        super()._follow(storage)

    def _forget(self, key: int) -> None:
        self._alive.pop(key).until = self._allocated
        super()._forget(key)

    def _allocate(self, op: str, size: int) -> Allocation:
        self._allocations.append(Allocation(op, size, self._allocated))
        self._allocated += 1
        return self._allocations[-1]

    def _before(self, op: object) -> None:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        elif _PROFILED in str(op) and not (self.is_fake or _is_profiling()):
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
        if self._device.type != "cuda":
            return 0, self._profiled_scratch_bytes()
        kept_bytes = passing_bytes = 0
        if not self.is_fake:
            requested = torch.cuda.memory_stats_as_nested_dict(self._device)["requested_bytes"]["all"]
            kept_bytes = requested["current"] - self.live_bytes
            passing_bytes = requested["peak"] - requested["current"]
        if kept_bytes > self._workspace_bytes + MiB:
            self._allocate("workspace", kept_bytes - self._workspace_bytes)
            self._workspace_bytes = kept_bytes
        # Even if it is empty, so that steps of different sizes make the same allocations.
        scratch = self._allocate(SCRATCH + self._op, passing_bytes)
        scratch.until = self._allocated
        return kept_bytes, passing_bytes


def _is_profiling() -> bool:
    return torch._C._autograd._profiler_enabled()
