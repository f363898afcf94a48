"""Measures one rank's memory on CPU: the resident size, and tensors op by op in the first iterations."""

import importlib
import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import psutil
import torch
import torch.distributed as dist

from paceline.errors import ConfigError, PacelineError
from paceline.memory.config import MemoryConfig
from paceline.memory.items import Settings, Usage
from paceline.memory.leaks import LEAST_LEAK_BYTES, Leaks, describe_leak
from paceline.memory.oom import Room
from paceline.memory.resident import Resident, read_resident, reset_peak, return_freed_tensors
from paceline.memory.tensor_meter import TensorMeter
from paceline.memory.timeline import Look
from paceline.settings import MiB, format_bytes

CPU = torch.device("cpu")
# Tensors that outlive their iteration by this many are taken to be kept for good.
_LEAK_ITERATIONS = 5
# malloc's own growth stays below this.
_LEAST_RESIDENT_LEAK_BYTES = 64 * MiB


class CpuMeter:
    # Whether the process's peak holds an earlier run.
    _has_run: ClassVar[bool] = False
    pid = None

    def __init__(self, config: MemoryConfig) -> None:
        self._config = config
        self._limit_bytes: int | None = None
        self._tensors = TensorMeter(CPU)
        self._metered = self._has_looked = False
        self._sync_peak_bytes = self._sync_bytes = 0
        self._resident: Resident | None = None
        self._start_heap_bytes = self._communicator_bytes = self._peak_bytes = 0
        self._tensor_peak_bytes = self._unseen_bytes = self._seen_peak_bytes = self._unmetered_iterations = 0
        # What each of the last two early iterations made, which shows what it left behind.
        self._made: deque[TensorMeter] = deque(maxlen=2)
        self.leaks = Leaks(_LEAST_RESIDENT_LEAK_BYTES)

    def know_ranks(self, pids: list[int | None]) -> None:
        pass

    def before_binding(self) -> None:
        if CpuMeter._has_run:
            reset_peak()
        CpuMeter._has_run = True

    def bound(self) -> None:
        _import_compiler()
        self._start_heap_bytes = self._read().heap_bytes

    def connected(self) -> None:
        heap_bytes = self._read().heap_bytes
        if dist.is_initialized():
            self._communicator_bytes = max(0, heap_bytes - self._start_heap_bytes)

    def apply_settings(self) -> None:
        if self._config.limit is not None:
            self._limit_bytes = self._config.limit_bytes(psutil.virtual_memory().total)
            return_freed_tensors(promptly=True)
        if self.is_over_limit():
            raise ConfigError(
                f"memory.limit={self._config.limit} is below the {format_bytes(self._peak_bytes)} that this "
                "process takes before training starts. On CPU the limit covers Python and torch too. "
                f"Raise it to {math.ceil(self._peak_bytes / MiB)}MiB plus what the model needs."
            )

    def begin_early_iteration(self, existing: list[torch.Tensor]) -> None:
        self._tensors.include(existing)
        if self._metered:
            self._made.append(TensorMeter(CPU))
        self._metered = True
        self._start()

    def end_step(self, step: int, own_blocks: int, was_probed: bool) -> Look | None:
        if self._tensors.running:
            try:
                return self.look(self._sync_bytes)
            finally:
                self._stop()
        self._unmetered_iterations += 1
        if was_probed and not self._has_looked:
            self._read()
        if was_probed and self._resident:
            self.leaks.add(step, self._resident.heap_bytes)
        self._has_looked = False
        return None

    def look(self, sync_bytes: int) -> Look:
        tensors, resident, self._sync_bytes = self._tensors, self._read(), sync_bytes
        self._has_looked = True
        moved, self._seen_peak_bytes = self._peak_bytes > self._seen_peak_bytes, self._peak_bytes
        process_bytes = self._peak_bytes if moved else resident.heap_bytes + resident.file_bytes
        counted_bytes = max(tensors.peak_bytes if tensors.running else 0, self._unseen_bytes)
        self._tensor_peak_bytes = max(self._tensor_peak_bytes, tensors.peak_bytes)
        tensors.peak_bytes, self._unseen_bytes = tensors.live_bytes, 0
        return Look(counted_bytes + sync_bytes if counted_bytes else None, None, process_bytes)

    def allocated_bytes(self) -> int:
        return self._tensors.live_bytes

    def tensor_bytes(self) -> int | None:
        return self._tensors.live_bytes if self._tensors.running else None

    def cap_reserved(self, cap_bytes: int | None) -> None:
        """A CPU has no cache of torch's to cap."""

    def room(self) -> Room:
        resident, machine = self._read(), psutil.virtual_memory()
        outside_bytes = self._start_heap_bytes + resident.file_bytes
        available_bytes = machine.available + resident.heap_bytes + resident.file_bytes
        capacity_bytes = min(available_bytes, self._limit_bytes or available_bytes)
        beyond_bytes = available_bytes - capacity_bytes
        return Room(capacity_bytes, outside_bytes, self._peak_bytes - outside_bytes, 0, 0, beyond_bytes)

    @contextmanager
    def syncing(self, existing: list[torch.Tensor]) -> Iterator[None]:
        self._tensors.include(existing)
        scratch = TensorMeter(CPU)
        with self._paused():
            scratch.start()
            try:
                yield
            finally:
                scratch.stop()
        # What outlives the sync is the sync part's own, and is in its `sync_bytes`.
        peak_bytes = self._tensors.live_bytes + scratch.peak_bytes - scratch.live_bytes
        self._sync_peak_bytes = max(self._sync_peak_bytes, peak_bytes)
        self._unseen_bytes = peak_bytes if self._tensors.running else 0

    def poll(self) -> None:
        self._read()

    def check_limit(self) -> None:
        if self.is_over_limit():
            raise PacelineError(self._over_limit_message())

    def usage(self, sync_bytes: int) -> Usage:
        allocated_bytes = None
        if self._metered and self._tensors.error is None:
            allocated_bytes = (
                max(self._tensor_peak_bytes, self._tensors.peak_bytes, self._sync_peak_bytes) + sync_bytes
            )
        if self._resident is None:
            return Usage(allocated_bytes)
        context_bytes = self._start_heap_bytes + self._resident.file_bytes
        return Usage(
            allocated_bytes, None, self._peak_bytes, "resident", context_bytes, self._communicator_bytes
        )

    def settings(self) -> Settings:
        return Settings(self._limit_bytes)

    def warnings(self) -> Iterator[tuple[str, str]]:
        for key in ("preallocate", "cache_fraction"):
            if (value := getattr(self._config, key)) is not None:
                yield "not_applicable", f"memory.{key}={value} does not apply on CPU, and had no effect."
        if self.is_over_limit():
            yield "over_limit", self._over_limit_message()
        left_bytes = min(made.live_bytes for made in self._made) if len(self._made) == 2 else 0
        has_lasted = self._unmetered_iterations >= _LEAK_ITERATIONS
        if has_lasted and left_bytes >= LEAST_LEAK_BYTES:
            yield "leak", describe_leak("Tensors grow", left_bytes)
        elif rate := self.leaks.rate():
            yield "leak", describe_leak("The resident size grows", rate)
        elif has_lasted and self.leaks.keeps_graphs():
            yield "leak", describe_leak("Each step's graph is kept, and beside it tensors grow", left_bytes)
        if self._tensors.error is not None:
            yield "measurement", f"Tensors could not be counted: {self._tensors.error!r}."

    def close(self) -> None:
        self._stop()
        if self._limit_bytes is not None:
            return_freed_tensors(promptly=False)

    def _start(self) -> None:
        for meter in (self._tensors, *list(self._made)[-1:]):
            meter.start()

    def _stop(self) -> None:
        for meter in (self._tensors, *self._made):
            meter.stop()

    @contextmanager
    def _paused(self) -> Iterator[None]:
        was_running = self._tensors.running
        self._stop()
        try:
            yield
        finally:
            if was_running:
                self._start()

    def _read(self) -> Resident:
        self._resident = read_resident()
        self._peak_bytes = max(self._peak_bytes, self._resident.peak_bytes)
        return self._resident

    def is_over_limit(self) -> bool:
        return self._limit_bytes is not None and self._peak_bytes > self._limit_bytes

    def _over_limit_message(self) -> str:
        return (
            f"memory.limit={self._config.limit} allows {format_bytes(self._limit_bytes or 0)}, but this "
            f"process's resident size reached {format_bytes(self._peak_bytes)}. "
            "Raise the limit, or lower data.batch_size or data.micro_batch_size."
        )


def _import_compiler() -> None:
    """Optimizers and the tensor meter both load this on first use. Loaded now, it counts as context."""
    importlib.import_module("torch._dynamo")
