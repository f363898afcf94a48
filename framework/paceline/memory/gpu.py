"""Measures one rank's GPU memory, from the caching allocator's statistics and from NVML."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch
import torch.distributed as dist

from paceline.memory.allocator import FRAGMENTATION_ADVICE, AllocatorStats, read_stats
from paceline.memory.config import MemoryConfig
from paceline.memory.limits import GpuLimits
from paceline.memory.meter import AppliedSettings, Headroom, Meter, Usage
from paceline.memory.nvml import NvmlProcess
from paceline.memory.timeline import MIN_LEAK_BYTES, LeakDetector, Sample, describe_leak
from paceline.settings import GiB, MiB, format_bytes

# Where the process cannot be measured, the settings take its context and communicator to be at most this.
_MAX_ASSUMED_OUTSIDE_BYTES = GiB
# Tensors that grow in size and not in number are a leak from this size, and this share of the peak.
_MIN_GROWTH_BYTES, _MIN_GROWTH_SHARE = 16 * MiB, 0.2
_MIN_CACHE_BYTES, _MIN_FRAGMENTED_BYTES, _MIN_FRAGMENTED_SHARE = 256 * MiB, 128 * MiB, 0.2


class GpuMeter(Meter):
    """Measures a GPU, and tells `GpuLimits` how much the process holds outside the allocator.

    The meter keeps peaks of its own, because torch's are the script's to read and to reset.
    """

    # Devices whose peak counters hold an earlier run of this process.
    _used_devices: ClassVar[set[torch.device]] = set()

    def __init__(self, config: MemoryConfig, device: torch.device, ranks_on_device: int) -> None:
        self._limits = GpuLimits(config, device, ranks_on_device)
        super().__init__(self._limits.settings, LeakDetector(_MIN_GROWTH_BYTES))
        self._config, self._device, self._ranks_on_device = config, device, ranks_on_device
        self._process: NvmlProcess | None = None
        self._outside_bytes: int | None = None
        self._assumed_outside_bytes: int | None = None
        self._context_bytes: int | None = None
        self._communicator_bytes = 0
        self._last_stats = AllocatorStats()
        self._peak_allocated_bytes: int | None = None
        self._peak_reserved_bytes = self._peak_process_bytes = 0
        # The most that the allocator is known to have held since the last poll, and since the last sample.
        self._unpolled_reserved_bytes = self._unsampled_allocated_bytes = self._unsampled_reserved_bytes = 0
        # Gaps in used segments: those that lasted through a whole step, and through this one so far.
        self._fragmented_bytes = 0
        self._step_gap_bytes: int | None = None

    def before_binding(self) -> None:
        self._process = NvmlProcess(self._device, self._ranks_on_device)

    def bound(self) -> None:
        # This call needs the context, and so creates it.
        torch.cuda.mem_get_info(self._device)
        if self._device in self._used_devices:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self._device)
        self._used_devices.add(self._device)
        if self._process is not None:
            self.pid = self._process.identify()
        self.poll()
        self._context_bytes = self._outside_bytes

    def connected(self) -> None:
        self._count_growth_as_communicator()
        if self._process is not None:
            self._process.end_start_up()

    def apply_settings(self) -> None:
        config = self._config
        if all(
            each is None for each in (config.limit, config.preallocate, config.cache_fraction, config.budget)
        ):
            return
        outside_bytes = self._outside_bytes
        if outside_bytes is None:
            free_bytes, device_bytes = torch.cuda.mem_get_info(self._device)
            others_bytes = device_bytes - free_bytes - read_stats(self._device).reserved_bytes
            outside_bytes = self._assumed_outside_bytes = min(others_bytes, _MAX_ASSUMED_OUTSIDE_BYTES)
        self._limits.apply(outside_bytes)

    def begin_early_step(self, existing: list[torch.Tensor]) -> None:
        self._read_peaks()

    def end_step(self, step: int, logged_tensors: int, is_sampled: bool) -> Sample | None:
        if not is_sampled and self.settings.cache_threshold_bytes is None:
            return None
        stats = self._read_peaks()
        held_bytes = stats.allocated_bytes - logged_tensors * MIN_LEAK_BYTES
        self.leaks.add(step, held_bytes, stats.blocks - logged_tensors)
        if is_sampled:
            self._fragmented_bytes = self._step_gap_bytes or 0
        self._step_gap_bytes = None
        self._limits.trim_cache(stats)
        return self._take_sample(stats)

    @contextmanager
    def syncing(self, existing: list[torch.Tensor]) -> Iterator[None]:
        del existing  # A sync may free the gradients among them, to borrow their memory.
        # NCCL connects peers and makes buffers when an algorithm is first used.
        self.poll()
        yield
        self._count_growth_as_communicator()

    def sample(self) -> Sample:
        stats, gap_bytes = self._read_peaks(), self._step_gap_bytes
        self._step_gap_bytes = stats.gap_bytes if gap_bytes is None else min(gap_bytes, stats.gap_bytes)
        return self._take_sample(stats)

    def poll(self) -> None:
        reserved_bytes = self._read_peaks().reserved_bytes
        self._outside_bytes = self._process.outside_bytes() if self._process else None
        if self._outside_bytes is not None:
            held_bytes = self._unpolled_reserved_bytes + self._outside_bytes
            self._peak_process_bytes = max(self._peak_process_bytes, held_bytes)
        self._unpolled_reserved_bytes = reserved_bytes
        if (outside_bytes := self._outside_bytes or self._assumed_outside_bytes) is not None:
            self._limits.update(outside_bytes)
        if self.settings.limit_bytes is not None:
            self._unpolled_reserved_bytes = read_stats(self._device).reserved_bytes

    def tensor_bytes(self) -> int:
        return read_stats(self._device).allocated_bytes - self._limits.preallocation.keepalive_bytes

    def cap_reserved(self, cap_bytes: int | None) -> None:
        self._limits.cap_reserved(cap_bytes)

    def headroom(self) -> Headroom:
        stats = read_stats(self._device)
        free_bytes, device_bytes = torch.cuda.mem_get_info(self._device)
        others_bytes = device_bytes - free_bytes - stats.reserved_bytes
        outside_bytes = self._outside_bytes or min(others_bytes, _MAX_ASSUMED_OUTSIDE_BYTES)
        available_bytes = free_bytes + stats.reserved_bytes + outside_bytes
        capacity_bytes = min(available_bytes, self.settings.limit_bytes or available_bytes)
        return Headroom(
            capacity_bytes,
            outside_bytes,
            stats.allocated_bytes,
            cached_bytes=stats.reserved_bytes - stats.allocated_bytes,
            other_processes_bytes=others_bytes - outside_bytes,
            beyond_limit_bytes=available_bytes - capacity_bytes,
        )

    def usage(self) -> Usage:
        if self._peak_allocated_bytes is None:
            return Usage()
        if self._process is None or self._outside_bytes is None:
            return Usage(self._peak_allocated_bytes, self._peak_reserved_bytes)
        return Usage(
            self._peak_allocated_bytes,
            self._peak_reserved_bytes,
            self._peak_process_bytes,
            self._process.source,
            self._context_bytes,
            self._communicator_bytes,
        )

    def warnings(self) -> Iterator[tuple[str, str]]:
        settings = self.settings
        yield from self._limits.warnings()
        if rate := self.leaks.rate(int(_MIN_GROWTH_SHARE * (self._peak_allocated_bytes or 0))):
            yield "leak", describe_leak("Tensors grow", rate)
        if self._process is not None:
            yield from self._process.warnings(self.rank_pids)
        if self._peak_reserved_bytes > (settings.preallocated_bytes or 0):
            yield from self._unused_memory_warnings()
        if self._assumed_outside_bytes is not None and settings != AppliedSettings():
            yield (
                "process_unknown",
                "NVML gives no figure for this process, so the memory settings take its context and "
                f"communicator to be {format_bytes(self._assumed_outside_bytes)}.",
            )
        if settings.limit_bytes is not None and self._peak_process_bytes > settings.limit_bytes:
            yield (
                "over_limit",
                f"The process reached {format_bytes(self._peak_process_bytes)}, above "
                f"memory.limit={self._config.limit}, with memory that torch's allocator cannot refuse or "
                "give back. Lower the limit, or memory.preallocate, by the difference.",
            )

    def close(self) -> None:
        if self._process is not None:
            self._process.close()
        self._limits.close()

    def _read_peaks(self) -> AllocatorStats:
        """Read the allocator's statistics, and raise this meter's peaks by them."""
        stats, last = read_stats(self._device), self._last_stats
        self._last_stats = stats
        tensor_bytes = stats.peak_allocated_bytes - self._limits.preallocation.keepalive_bytes
        self._peak_allocated_bytes = max(self._peak_allocated_bytes or 0, tensor_bytes)
        self._peak_reserved_bytes = max(self._peak_reserved_bytes, stats.peak_reserved_bytes)
        reserved_bytes = stats.most_reserved_since(last)
        self._unpolled_reserved_bytes = max(self._unpolled_reserved_bytes, reserved_bytes)
        self._unsampled_reserved_bytes = max(self._unsampled_reserved_bytes, reserved_bytes)
        self._unsampled_allocated_bytes = max(
            self._unsampled_allocated_bytes, stats.most_allocated_since(last)
        )
        return stats

    def _take_sample(self, stats: AllocatorStats) -> Sample:
        tensor_bytes = self._unsampled_allocated_bytes - self._limits.preallocation.keepalive_bytes
        reserved_bytes, outside_bytes = self._unsampled_reserved_bytes, self._outside_bytes
        self._unsampled_allocated_bytes, self._unsampled_reserved_bytes = stats.allocated_bytes, 0
        process_bytes = None if outside_bytes is None else reserved_bytes + outside_bytes
        return Sample(tensor_bytes, reserved_bytes, process_bytes)

    def _count_growth_as_communicator(self) -> None:
        before = self._outside_bytes
        self.poll()
        if dist.is_initialized() and before is not None and self._outside_bytes is not None:
            self._communicator_bytes += max(0, self._outside_bytes - before)

    def _unused_memory_warnings(self) -> Iterator[tuple[str, str]]:
        allocated_bytes, reserved_bytes = self._peak_allocated_bytes or 0, self._peak_reserved_bytes
        unused_bytes = reserved_bytes - allocated_bytes
        reserved, allocated = format_bytes(reserved_bytes), format_bytes(allocated_bytes)
        peaks = f"The allocator reserved {reserved}, but tensors peaked at {allocated}."
        lost_bytes = min(self._fragmented_bytes, unused_bytes)
        is_managed = self.settings.cache_threshold_bytes or self.settings.preallocated_bytes
        if lost_bytes >= max(_MIN_FRAGMENTED_BYTES, _MIN_FRAGMENTED_SHARE * reserved_bytes):
            gaps = f"{format_bytes(lost_bytes)} lies in gaps between live tensors, and cannot be given back."
            yield "fragmentation", f"{peaks} {gaps} {FRAGMENTATION_ADVICE}"
        elif unused_bytes >= max(_MIN_CACHE_BYTES, allocated_bytes) and not is_managed:
            device_bytes = torch.cuda.get_device_properties(self._device).total_memory
            share = min(1.0, (1.25 * allocated_bytes + GiB) / device_bytes)
            yield (
                "cache",
                f"{peaks} nvidia-smi counts the other {format_bytes(unused_bytes)} too, which is cache. "
                f"On a shared GPU, set memory.limit={share:.2f} or memory.cache_fraction to give it back.",
            )
