"""Measures one rank's memory on CPU: the resident size, and tensors op by op in the early steps."""

import ctypes
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar, NamedTuple

import psutil
import torch
import torch.distributed as dist

from paceline._torch import import_dynamo
from paceline.errors import ConfigError
from paceline.memory.config import MemoryConfig
from paceline.memory.meter import AppliedSettings, Headroom, Meter, Usage
from paceline.memory.tensor_meter import TensorMeter
from paceline.memory.timeline import MIN_LEAK_BYTES, LeakDetector, Sample, describe_leak
from paceline.settings import KiB, MiB, format_bytes

CPU = torch.device("cpu")
# malloc's own growth stays below this.
_MIN_RESIDENT_LEAK_BYTES = 64 * MiB
_M_MMAP_THRESHOLD = -3
_PROC_SIZES = re.compile(rb"VmHWM:\s*(\d+) kB\nVmRSS:\s*(\d+)(?:.*?RssFile:\s*(\d+))?", re.DOTALL)

# Tensors that outlive their step by this many steps are taken to be kept for good.
_LASTING_STEPS = 3


class Resident(NamedTuple):
    """The resident size of this process."""

    peak_bytes: int
    # Pages mapped from files, which are mostly the code of libraries, and all the other pages.
    file_bytes: int
    heap_bytes: int


class CpuMeter(Meter):
    """Reads the resident size throughout. Counting tensors slows every op, so only early steps do that."""

    # Whether the process's peak holds an earlier run.
    _has_run: ClassVar[bool] = False

    def __init__(self, config: MemoryConfig) -> None:
        super().__init__(AppliedSettings(), LeakDetector(_MIN_RESIDENT_LEAK_BYTES))
        self._config = config
        self._resident: Resident | None = None
        self._start_heap_bytes = self._communicator_bytes = 0
        self._peak_bytes = self._sampled_peak_bytes = 0
        self._tensors = TensorMeter(CPU)
        # The most that tensors have taken, and their peak in a sync that no sample has covered yet.
        self._tensor_peak_bytes = self._unsampled_sync_bytes = 0
        self._kept = KeptTensors(CPU, self.leaks)
        self._has_counted = self._step_has_sample = False

    def before_binding(self) -> None:
        if CpuMeter._has_run:
            _reset_resident_peak()
        CpuMeter._has_run = True

    def bound(self) -> None:
        # Optimizers and the tensor meter both load it on first use. Loaded now, it counts as context.
        import_dynamo()
        self._start_heap_bytes = self._read().heap_bytes

    def connected(self) -> None:
        heap_bytes = self._read().heap_bytes
        if dist.is_initialized():
            self._communicator_bytes = max(0, heap_bytes - self._start_heap_bytes)

    def apply_settings(self) -> None:
        if self._config.limit is not None:
            self.settings.limit_bytes = self._config.limit_bytes(psutil.virtual_memory().total)
            _return_freed_tensors(promptly=True)
        if self.limit_violation():
            raise ConfigError(
                f"memory.limit={self._config.limit} is below the {format_bytes(self._peak_bytes)} that this "
                "process takes before training starts. On CPU the limit covers Python and torch too. "
                f"Raise it to {math.ceil(self._peak_bytes / MiB)}MiB plus what the model needs."
            )

    def begin_early_step(self, existing: list[torch.Tensor]) -> None:
        self._tensors.include(existing)
        if self._has_counted:
            self._kept.begin_early_step()
        self._has_counted = True
        self._start_counting()

    def begin_later_step(self) -> None:
        if self._kept.begin_later_step() and self._kept.current:
            self.is_probing_for_leaks = True
            self._kept.current.start()

    def end_step(self, step: int, logged_tensors: int, is_sampled: bool) -> Sample | None:
        if self._tensors.running:
            try:
                return self.sample()
            finally:
                self._stop_counting()
        if self.is_probing_for_leaks:
            self._stop_counting()
        if is_sampled and not self._step_has_sample:
            self._read()
        if is_sampled and self._resident:
            self.leaks.add(step, self._resident.heap_bytes)
        self._step_has_sample = False
        return None

    @contextmanager
    def syncing(self, existing: list[torch.Tensor]) -> Iterator[None]:
        self._tensors.include(existing)
        scratch, was_counting = TensorMeter(CPU), self._tensors.running
        self._stop_counting()
        scratch.start()
        try:
            yield
        finally:
            scratch.stop()
            if was_counting:
                self._start_counting()
        # What outlives the sync is in `sync_bytes` already.
        peak_bytes = self._tensors.live_bytes + scratch.peak_bytes - scratch.live_bytes
        self._tensor_peak_bytes = max(self._tensor_peak_bytes, peak_bytes)
        self._unsampled_sync_bytes = peak_bytes if was_counting else 0

    def sample(self) -> Sample:
        tensors, resident = self._tensors, self._read()
        self._step_has_sample = True
        has_risen, self._sampled_peak_bytes = self._peak_bytes > self._sampled_peak_bytes, self._peak_bytes
        process_bytes = self._peak_bytes if has_risen else resident.heap_bytes + resident.file_bytes
        counted_bytes = max(tensors.peak_bytes if tensors.running else 0, self._unsampled_sync_bytes)
        self._tensor_peak_bytes = max(self._tensor_peak_bytes, tensors.peak_bytes)
        tensors.peak_bytes, self._unsampled_sync_bytes = tensors.live_bytes, 0
        return Sample(counted_bytes + self.sync_bytes if counted_bytes else None, None, process_bytes)

    def poll(self) -> None:
        self._read()

    def tensor_bytes(self) -> int | None:
        return self._tensors.live_bytes if self._tensors.running else None

    def headroom(self) -> Headroom:
        resident, machine = self._read(), psutil.virtual_memory()
        outside_bytes = self._start_heap_bytes + resident.file_bytes
        available_bytes = machine.available + resident.heap_bytes + resident.file_bytes
        capacity_bytes = min(available_bytes, self.settings.limit_bytes or available_bytes)
        return Headroom(
            capacity_bytes,
            outside_bytes,
            allocated_bytes=self._peak_bytes - outside_bytes,
            beyond_limit_bytes=available_bytes - capacity_bytes,
        )

    def usage(self) -> Usage:
        allocated_bytes = None
        if self._has_counted and self._tensors.error is None:
            allocated_bytes = max(self._tensor_peak_bytes, self._tensors.peak_bytes) + self.sync_bytes
        if self._resident is None:
            return Usage(allocated_bytes)
        context_bytes = self._start_heap_bytes + self._resident.file_bytes
        return Usage(
            allocated_bytes, None, self._peak_bytes, "resident", context_bytes, self._communicator_bytes
        )

    def limit_violation(self) -> str | None:
        if (limit_bytes := self.settings.limit_bytes) is None or self._peak_bytes <= limit_bytes:
            return None
        return (
            f"memory.limit={self._config.limit} allows {format_bytes(limit_bytes)}, but this "
            f"process's resident size reached {format_bytes(self._peak_bytes)}. "
            "Raise the limit, or lower data.batch_size or data.micro_batch_size."
        )

    def warnings(self) -> Iterator[tuple[str, str]]:
        for key in ("preallocate", "cache_fraction"):
            if (value := getattr(self._config, key)) is not None:
                yield "not_applicable", f"memory.{key}={value} does not apply on CPU, and had no effect."
        if violation := self.limit_violation():
            yield "over_limit", violation
        left_bytes, has_lasted = self._kept.bytes_per_step(), self._kept.is_confirmed
        if has_lasted and left_bytes >= MIN_LEAK_BYTES:
            yield "leak", describe_leak("Tensors grow", left_bytes)
        elif rate := self.leaks.rate():
            yield "leak", describe_leak("The resident size grows", rate)
        elif has_lasted and self.leaks.keeps_graphs():
            yield "leak", describe_leak("Each step's graph is kept, and beside it tensors grow", left_bytes)
        if self._tensors.error is not None:
            yield "measurement", f"Tensors could not be counted: {self._tensors.error!r}."

    def close(self) -> None:
        self._stop_counting()
        if self.settings.limit_bytes is not None:
            _return_freed_tensors(promptly=False)

    def _start_counting(self) -> None:
        for meter in filter(None, (self._tensors, self._kept.current)):
            meter.start()

    def _stop_counting(self) -> None:
        self.is_probing_for_leaks = False
        for meter in filter(None, (self._tensors, self._kept.current)):
            meter.stop()

    def _read(self) -> Resident:
        self._resident = read_resident()
        self._peak_bytes = max(self._peak_bytes, self._resident.peak_bytes)
        return self._resident


def read_resident() -> Resident:
    """Read the resident size. Where the system keeps no peak (Linux does), the present size stands in."""
    try:
        with open("/proc/self/status", "rb", buffering=0) as file:
            found = _PROC_SIZES.search(file.read(8192))
    except OSError:
        found = None
    if found is None:
        now_bytes = psutil.Process().memory_info().rss
        return Resident(now_bytes, 0, now_bytes)
    peak_bytes, now_bytes, file_bytes = int(found[1]) * KiB, int(found[2]) * KiB, int(found[3] or 0) * KiB
    return Resident(max(peak_bytes, now_bytes), file_bytes, now_bytes - file_bytes)


def _reset_resident_peak() -> None:
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _return_freed_tensors(promptly: bool) -> None:
    """Set whether glibc gives large freed blocks back to the system at once.

    Otherwise it keeps those of up to 32 MiB, and the resident size creeps far above the tensors' peak.
    """
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 * KiB if promptly else 32 * MiB)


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
