"""Measures one rank's memory on CPU: the resident size, and tensors op by op in the first iterations."""

import importlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import psutil
import torch
import torch.distributed as dist

from paceline.errors import ConfigError, PacelineError
from paceline.memory.config import MemoryConfig
from paceline.memory.items import Settings, Usage
from paceline.memory.resident import Resident, read_resident, reset_peak
from paceline.settings import MiB, format_bytes
from paceline.tracing import TensorMeter

CPU = torch.device("cpu")


class CpuMeter:
    # Whether the process's peak holds an earlier run.
    _has_run: ClassVar[bool] = False

    def __init__(self, config: MemoryConfig) -> None:
        self._config = config
        self._limit_bytes: int | None = None
        self._tensors = TensorMeter(CPU)
        self._metered = False
        self._sync_peak_bytes = 0
        self._resident: Resident | None = None
        self._start_heap_bytes = self._communicator_bytes = self._peak_bytes = 0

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
        if self._over_limit():
            raise ConfigError(
                f"memory.limit={self._config.limit} is below the {format_bytes(self._peak_bytes)} that this "
                "process takes before training starts. On CPU the limit covers Python and torch too. "
                f"Raise it to {math.ceil(self._peak_bytes / MiB)}MiB plus what the model needs."
            )

    def begin_early_iteration(self, existing: list[torch.Tensor]) -> None:
        self._tensors.include(existing)
        self._tensors.start()
        self._metered = True

    def end_iteration(self) -> None:
        if self._tensors.running:
            self._tensors.stop()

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

    def poll(self) -> None:
        self._read()

    def check_limit(self) -> None:
        if self._over_limit():
            raise PacelineError(self._over_limit_message())

    def usage(self, sync_bytes: int) -> Usage:
        allocated_bytes = None
        if self._metered and self._tensors.error is None:
            allocated_bytes = max(self._tensors.peak_bytes, self._sync_peak_bytes) + sync_bytes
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
        if self._over_limit():
            yield "over_limit", self._over_limit_message()
        if self._tensors.error is not None:
            yield "measurement", f"Tensors could not be counted: {self._tensors.error!r}."

    def close(self) -> None:
        self._tensors.stop()

    @contextmanager
    def _paused(self) -> Iterator[None]:
        was_running = self._tensors.running
        self.end_iteration()
        try:
            yield
        finally:
            if was_running:
                self._tensors.start()

    def _read(self) -> Resident:
        self._resident = read_resident()
        self._peak_bytes = max(self._peak_bytes, self._resident.peak_bytes)
        return self._resident

    def _over_limit(self) -> bool:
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
