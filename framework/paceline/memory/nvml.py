"""Reads NVML, which knows what each process holds on a GPU, as nvidia-smi shows it."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import pynvml
import torch

from paceline._torch import has_cuda_context
from paceline.memory.allocator import read_stats
from paceline.settings import format_bytes

_SOURCE_WARNINGS = {
    "nvml_inferred": "NVML does not list this process's id, as in a container. Its memory is taken from the "
    "one entry that can be this process. Docker's --pid=host makes that certain.",
    "device_delta": "NVML has no figure for this process, as under WSL. Its memory is taken to be the "
    "allocator's, plus what the device's use grew by at start-up.",
    None: "NVML cannot tell what this process holds, so only the allocator's counters are shown, without "
    "the context and NCCL. Run `paceline doctor` to see why.",
}


class Card:
    """One GPU as NVML sees it. Whatever NVML cannot tell is None, and no CUDA context is created.

    The GPU is found by UUID, because NVML's indices ignore CUDA_VISIBLE_DEVICES and CUDA's order.
    """

    def __init__(self, device: torch.device) -> None:
        self._handle: Any = None
        self._started = False
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._started = True
            self._handle = _find_handle(str(torch.cuda.get_device_properties(device).uuid))

    def processes(self) -> dict[int, int | None]:
        """Return the bytes that each process holds, by the id that the driver knows it by."""
        listed = self._query(pynvml.nvmlDeviceGetComputeRunningProcesses) or []
        # WSL gives None, and some drivers give 0 in a container.
        return {process.pid: process.usedGpuMemory or None for process in listed}

    def used_bytes(self) -> int | None:
        """Return what all processes and the driver hold together."""
        memory = self._query(pynvml.nvmlDeviceGetMemoryInfo)
        return None if memory is None else int(memory.used)

    def free_bytes(self) -> int | None:
        memory = self._query(pynvml.nvmlDeviceGetMemoryInfo)
        return None if memory is None else int(memory.free)

    def close(self) -> None:
        if self._started:
            self._handle, self._started = None, False
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()

    def _query(self, query: Callable[[Any], Any]) -> Any:
        if self._handle is not None:
            with contextlib.suppress(pynvml.NVMLError):
                return query(self._handle)
        return None


def _find_handle(uuid: str) -> Any:
    # torch gives the UUID bare. Under MIG it is the instance's.
    for prefix in ("GPU-", "MIG-"):
        with contextlib.suppress(pynvml.NVMLError):
            return pynvml.nvmlDeviceGetHandleByUUID(prefix + uuid)
    return None


class NvmlProcess:
    """Measures what this process holds outside torch's allocator: the context, NCCL and other libraries.

    Make it before the context exists. `identify` then chooses the best `source` that the machine offers:

    - `nvml`: NVML lists this process.
    - `nvml_inferred`: NVML lists ids from outside the container, and only one of them can be this process.
    - `device_delta`: NVML has no figure for the process, so the growth of the whole device's use stands in.
    - None: the process cannot be told from others on the GPU.
    """

    def __init__(self, device: torch.device, ranks_on_device: int) -> None:
        self.source: str | None = None
        self._device, self._nvml = device, Card(device)
        self._pid = os.getpid()
        # What appears on the GPU between now and `identify` is this process's, unless ranks share the GPU.
        is_there = has_cuda_context(device) or torch.cuda.memory_reserved(device) > 0
        self._arrives_alone = ranks_on_device == 1 and not is_there
        self._earlier_pids = set(self._nvml.processes())
        self._earlier_used_bytes = self._nvml.used_bytes()
        self._is_starting = True
        self._outside_bytes: int | None = None
        # The most that each process that is not a rank has been seen to hold.
        self._strangers: dict[int, int | None] = {}

    def identify(self) -> int | None:
        """Choose the source, once the context exists. Return the id by which NVML knows this process."""
        processes = self._nvml.processes()
        candidates = set(processes) - self._earlier_pids if self._arrives_alone else set(processes)
        is_inferred = self._pid not in processes and len(candidates) == 1
        if is_inferred:
            self._pid = candidates.pop()
        if processes.get(self._pid):
            self.source = "nvml_inferred" if is_inferred else "nvml"
        elif self._arrives_alone and self._earlier_used_bytes is not None:
            self.source = "device_delta"
        return self._pid if self._pid in processes else None

    def end_start_up(self) -> None:
        """Stop following the device's use, since over any longer time a change may be another process's."""
        self._is_starting = False

    def outside_bytes(self) -> int | None:
        """Return the present figure, or the last good one."""
        if self.source is None or (self.source == "device_delta" and not self._is_starting):
            return self._outside_bytes
        reserved_bytes = read_stats(self._device).reserved_bytes
        held_bytes = self._held_bytes()
        # Another thread may have grown the allocator between the two readings.
        is_steady = read_stats(self._device).reserved_bytes == reserved_bytes
        if is_steady and held_bytes is not None and held_bytes >= reserved_bytes:
            self._outside_bytes = held_bytes - reserved_bytes
        return self._outside_bytes

    def warnings(self, rank_pids: list[int | None] | None) -> Iterator[tuple[str, str]]:
        """Yield findings on an inexact source, a context on another GPU, and other processes on this one."""
        if self.source in _SOURCE_WARNINGS:
            yield "nvml", _SOURCE_WARNINGS[self.source]
        for index in range(torch.cuda.device_count()):
            if index != self._device.index and has_cuda_context(other := torch.device("cuda", index)):
                yield "stray_context", self._describe_stray_context(other)
        if rank_pids is not None:
            self._note_strangers(rank_pids)
        if self._strangers:
            listed = ", ".join(
                f"pid {pid} with {format_bytes(size) if size else 'an unknown amount'}"
                for pid, size in list(self._strangers.items())[:4]
            )
            yield (
                "other_process",
                f"GPU {self._device.index} is shared with another process: {listed}. It takes time, and may "
                "take memory that this run needs later. Claim that at start with memory.preallocate, or "
                "choose a free GPU with CUDA_VISIBLE_DEVICES.",
            )

    def close(self) -> None:
        self._nvml.close()

    def _held_bytes(self) -> int | None:
        if self.source != "device_delta":
            return self._nvml.processes().get(self._pid)
        now, earlier = self._nvml.used_bytes(), self._earlier_used_bytes
        return None if now is None or earlier is None else now - earlier

    def _describe_stray_context(self, other: torch.device) -> str:
        with contextlib.closing(Card(other)) as nvml:
            size = nvml.processes().get(self._pid)
        return (
            f"This rank trains on GPU {self._device.index}, but also holds a context"
            f"{f' of {format_bytes(size)}' if size else ''} on GPU {other.index}. Make no CUDA call before "
            f'the run starts, write run.device for "{other}", and give torch.load a map_location.'
        )

    def _note_strangers(self, rank_pids: list[int | None]) -> None:
        listed = self._nvml.processes()
        # Where ranks do not know their ids, any process that is new since the start may be one of them.
        is_unsure = None in rank_pids
        for pid in (listed.keys() & self._earlier_pids if is_unsure else listed.keys()) - {*rank_pids}:
            if not is_unsure or len(listed) > len(rank_pids):
                self._strangers[pid] = max(self._strangers.get(pid) or 0, listed[pid] or 0) or None
