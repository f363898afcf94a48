"""Measures one rank's GPU memory, from the allocator's counters and NVML, and drives the manager."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch
import torch.distributed as dist

from paceline.memory.allocator import Counters, read_counters
from paceline.memory.config import MemoryConfig
from paceline.memory.diagnosis import GpuDiagnosis
from paceline.memory.gauge import OutsideGauge
from paceline.memory.items import Settings, Usage
from paceline.memory.leaks import LEAST_LEAK_BYTES, Leaks, describe_leak
from paceline.memory.manager import Manager
from paceline.memory.oom import Room
from paceline.memory.timeline import Look
from paceline.settings import GiB, MiB, format_bytes

# Where the process cannot be measured, the settings take its context and communicator to be at most this.
MAX_ASSUMED_OUTSIDE_BYTES = GiB
# Tensors that grow in size and not in number are a leak from this share of the peak.
_SWELLING_SHARE = 0.2


class GpuMeter:
    # Devices whose peak counters hold an earlier run of this process.
    _used_devices: ClassVar[set[torch.device]] = set()

    def __init__(self, config: MemoryConfig, device: torch.device, ranks_on_device: int) -> None:
        self._config, self._device, self._ranks_on_device = config, device, ranks_on_device
        self._manager = Manager(config, device, ranks_on_device)
        self._gauge: OutsideGauge | None = None
        self._outside_bytes: int | None = None
        self._assumed_bytes: int | None = None
        self._context_bytes: int | None = None
        self._communicator_bytes = 0
        self._peak_allocated_bytes: int | None = None
        self._peak_reserved_bytes = self._peak_process_bytes = 0
        # The most that the allocator is known to have reserved since the last poll, and torch's own peak.
        self._recent_reserved_bytes = self._counted_reserved_bytes = 0
        self._counted_allocated_bytes = 0
        # The most allocated and reserved since the last look.
        self._unseen = (0, 0)
        self._diagnosis = GpuDiagnosis(device)
        self.leaks = Leaks(16 * MiB)

    @property
    def pid(self) -> int | None:
        return self._gauge.pid if self._gauge else None

    def know_ranks(self, pids: list[int | None]) -> None:
        self._diagnosis.know_ranks(pids)

    def before_binding(self) -> None:
        self._gauge = OutsideGauge(self._device, self._ranks_on_device)

    def bound(self) -> None:
        # This call needs the context, and so creates it.
        torch.cuda.mem_get_info(self._device)
        if self._device in self._used_devices:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self._device)
        self._used_devices.add(self._device)
        if self._gauge is not None:
            self._gauge.bound()
        self.poll()
        self._context_bytes = self._outside_bytes

    def connected(self) -> None:
        self._count_growth_as_communicator()
        if self._gauge is not None:
            self._gauge.settle()

    def apply_settings(self) -> None:
        config = self._config
        if all(
            each is None for each in (config.limit, config.preallocate, config.cache_fraction, config.budget)
        ):
            return
        outside_bytes = self._outside_bytes
        if outside_bytes is None:
            free_bytes, device_bytes = torch.cuda.mem_get_info(self._device)
            others_bytes = device_bytes - free_bytes - read_counters(self._device).reserved_bytes
            outside_bytes = self._assumed_bytes = min(others_bytes, MAX_ASSUMED_OUTSIDE_BYTES)
        self._manager.apply(outside_bytes)

    def begin_early_iteration(self, existing: list[torch.Tensor]) -> None:
        self._read_peaks()

    def end_step(self, step: int, own_blocks: int, was_probed: bool) -> Look | None:
        if not was_probed and self._manager.cache_threshold_bytes is None:
            return None
        counters = self._read_peaks()
        users_bytes = counters.allocated_bytes - own_blocks * LEAST_LEAK_BYTES
        self.leaks.add(step, users_bytes, counters.blocks - own_blocks)
        self._diagnosis.end_step(was_probed)
        self._manager.trim(counters)
        return self._look(counters, is_major=False)

    def look(self, sync_bytes: int) -> Look:
        return self._look(self._read_peaks(), is_major=True)

    def allocated_bytes(self) -> int:
        return read_counters(self._device).allocated_bytes

    def tensor_bytes(self) -> int | None:
        return self.allocated_bytes() - self._manager.reservation.pinned_bytes

    def cap_reserved(self, cap_bytes: int | None) -> None:
        self._manager.cap_reserved(cap_bytes)

    def room(self) -> Room:
        counters = read_counters(self._device)
        free_bytes, device_bytes = torch.cuda.mem_get_info(self._device)
        others_bytes = device_bytes - free_bytes - counters.reserved_bytes
        outside_bytes = self._outside_bytes or min(others_bytes, MAX_ASSUMED_OUTSIDE_BYTES)
        available_bytes = free_bytes + counters.reserved_bytes + outside_bytes
        capacity_bytes = min(available_bytes, self._manager.limit_bytes or available_bytes)
        return Room(
            capacity_bytes,
            outside_bytes,
            counters.allocated_bytes,
            counters.reserved_bytes - counters.allocated_bytes,
            others_bytes - outside_bytes,
            available_bytes - capacity_bytes,
        )

    def is_over_limit(self) -> bool:
        return False

    @contextmanager
    def syncing(self, existing: list[torch.Tensor]) -> Iterator[None]:
        del existing  # A sync may free the gradients among them, to borrow their memory.
        # NCCL connects peers and makes buffers when an algorithm is first used.
        self.poll()
        yield
        self._count_growth_as_communicator()

    def poll(self) -> None:
        reserved_bytes = self._read_peaks().reserved_bytes
        self._outside_bytes = self._gauge.read() if self._gauge else None
        if self._outside_bytes is not None:
            held_bytes = self._recent_reserved_bytes + self._outside_bytes
            self._peak_process_bytes = max(self._peak_process_bytes, held_bytes)
        self._recent_reserved_bytes = reserved_bytes
        if (outside_bytes := self._outside_bytes or self._assumed_bytes) is not None:
            self._manager.follow(outside_bytes)
        if self._manager.limit_bytes is not None:
            self._recent_reserved_bytes = read_counters(self._device).reserved_bytes

    def check_limit(self) -> None:
        """The allocator enforces the limit, with torch's own out-of-memory error."""

    def usage(self, sync_bytes: int) -> Usage:
        if self._peak_allocated_bytes is None:
            return Usage()
        if self._gauge is None or self._outside_bytes is None:
            return Usage(self._peak_allocated_bytes, self._peak_reserved_bytes)
        return Usage(
            self._peak_allocated_bytes,
            self._peak_reserved_bytes,
            self._peak_process_bytes,
            self._gauge.source,
            self._context_bytes,
            self._communicator_bytes,
        )

    def settings(self) -> Settings:
        manager = self._manager
        return Settings(manager.limit_bytes, manager.preallocated_bytes, manager.cache_threshold_bytes)

    def warnings(self) -> Iterator[tuple[str, str]]:
        yield from self._manager.warnings()
        if rate := self.leaks.rate(int(_SWELLING_SHARE * (self._peak_allocated_bytes or 0))):
            yield "leak", describe_leak("Tensors grow", rate)
        if self._gauge is not None:
            yield from self._diagnosis.company(self._gauge)
        manager = self._manager
        if self._peak_reserved_bytes > (manager.preallocated_bytes or 0):
            may_trim = not (manager.cache_threshold_bytes or manager.preallocated_bytes)
            yield from self._diagnosis.unused(
                self._peak_allocated_bytes or 0, self._peak_reserved_bytes, may_trim
            )
        if self._assumed_bytes is not None and self.settings() != Settings():
            yield (
                "process_unknown",
                "NVML gives no figure for this process, so the memory settings take its context and "
                f"communicator to be {format_bytes(self._assumed_bytes)}.",
            )
        limit_bytes = self._manager.limit_bytes
        if limit_bytes is not None and self._peak_process_bytes > limit_bytes:
            yield (
                "over_limit",
                f"The process reached {format_bytes(self._peak_process_bytes)}, above "
                f"memory.limit={self._config.limit}, with memory that torch's allocator cannot refuse or "
                "give back. Lower the limit, or memory.preallocate, by the difference.",
            )

    def close(self) -> None:
        if self._gauge is not None:
            self._gauge.close()
        self._manager.close()

    def _read_peaks(self) -> Counters:
        """Keep peaks of our own, because the user may reset torch's."""
        counters = read_counters(self._device)
        allocated_bytes = counters.peak_allocated_bytes - self._manager.reservation.pinned_bytes
        self._peak_allocated_bytes = max(self._peak_allocated_bytes or 0, allocated_bytes)
        self._peak_reserved_bytes = max(self._peak_reserved_bytes, counters.peak_reserved_bytes)
        moved = counters.peak_reserved_bytes != self._counted_reserved_bytes
        self._counted_reserved_bytes = counters.peak_reserved_bytes
        reached_bytes = counters.peak_reserved_bytes if moved else counters.reserved_bytes
        self._recent_reserved_bytes = max(self._recent_reserved_bytes, reached_bytes)
        moved = counters.peak_allocated_bytes != self._counted_allocated_bytes
        self._counted_allocated_bytes = counters.peak_allocated_bytes
        allocated_bytes = counters.peak_allocated_bytes if moved else counters.allocated_bytes
        self._unseen = (max(self._unseen[0], allocated_bytes), max(self._unseen[1], reached_bytes))
        return counters

    def _look(self, counters: Counters, is_major: bool) -> Look:
        if is_major:
            self._diagnosis.saw(counters)
        (allocated_bytes, reserved_bytes), outside_bytes = self._unseen, self._outside_bytes
        self._unseen = (counters.allocated_bytes, 0)
        process_bytes = None if outside_bytes is None else reserved_bytes + outside_bytes
        return Look(allocated_bytes - self._manager.reservation.pinned_bytes, reserved_bytes, process_bytes)

    def _count_growth_as_communicator(self) -> None:
        before = self._outside_bytes
        self.poll()
        if dist.is_initialized() and before is not None and self._outside_bytes is not None:
            self._communicator_bytes += max(0, self._outside_bytes - before)
