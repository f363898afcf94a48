"""Findings about one rank's GPU: who else is on it, and memory that is held but not used."""

from collections.abc import Iterator

import torch

from paceline.memory.allocator import Counters
from paceline.memory.gauge import OutsideGauge, has_context
from paceline.memory.nvml import Card
from paceline.settings import MiB, format_bytes

FRAGMENTATION_ADVICE = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad batches to a few shapes."
_LEAST_CACHE_BYTES, _LEAST_FRAGMENTED_BYTES, _FRAGMENTED_SHARE = 256 * MiB, 128 * MiB, 0.2
_METHODS = {
    "nvml_inferred": "NVML does not list this process's id, as in a container. Its memory is taken from the "
    "one entry that can be this process. Docker's --pid=host makes that certain.",
    "device_delta": "NVML has no figure for this process, as under WSL. Its memory is taken to be the "
    "allocator's, plus what the device's use grew by at start-up.",
    None: "NVML cannot tell what this process holds, so only the allocator's counters are shown, without "
    "the context and NCCL. Run `paceline doctor` to see why.",
}


class GpuDiagnosis:
    def __init__(self, device: torch.device) -> None:
        self.neighbours: dict[int, int | None] = {}
        self._device = device
        self._rank_pids: list[int | None] | None = None
        # Free space inside used segments that lasted through a whole iteration, and through this one so far.
        self._stranded_bytes = 0
        self._least_split_bytes: int | None = None

    def know_ranks(self, pids: list[int | None]) -> None:
        self._rank_pids = pids

    def saw(self, counters: Counters) -> None:
        least = self._least_split_bytes
        self._least_split_bytes = counters.split_bytes if least is None else min(least, counters.split_bytes)

    def end_step(self, was_probed: bool) -> None:
        if was_probed:
            self._stranded_bytes = self._least_split_bytes or 0
        self._least_split_bytes = None

    def unused(self, allocated_bytes: int, reserved_bytes: int, may_trim: bool) -> Iterator[tuple[str, str]]:
        unused_bytes = reserved_bytes - allocated_bytes
        reserved, allocated = format_bytes(reserved_bytes), format_bytes(allocated_bytes)
        peaks = f"The allocator reserved {reserved}, but tensors peaked at {allocated}."
        lost_bytes = min(self._stranded_bytes, unused_bytes)
        if lost_bytes >= max(_LEAST_FRAGMENTED_BYTES, _FRAGMENTED_SHARE * reserved_bytes):
            gaps = f"{format_bytes(lost_bytes)} lies in gaps between live tensors, and cannot be given back."
            yield "fragmentation", f"{peaks} {gaps} {FRAGMENTATION_ADVICE}"
        elif unused_bytes >= max(_LEAST_CACHE_BYTES, allocated_bytes) and may_trim:
            device_bytes = torch.cuda.get_device_properties(self._device).total_memory
            share = min(1.0, (1.25 * allocated_bytes + 1024 * MiB) / device_bytes)
            yield (
                "cache",
                f"{peaks} nvidia-smi counts the other {format_bytes(unused_bytes)} too, which is cache. "
                f"On a shared GPU, set memory.limit={share:.2f} or memory.cache_fraction to give it back.",
            )

    def company(self, gauge: OutsideGauge) -> Iterator[tuple[str, str]]:
        if gauge.source in _METHODS:
            yield "nvml", _METHODS[gauge.source]
        for index in range(torch.cuda.device_count()):
            if index != self._device.index and has_context(other := torch.device("cuda", index)):
                yield "stray_context", self._describe_stray(other, gauge.pid)
        self._note_neighbours(gauge)
        if self.neighbours:
            listed = ", ".join(
                f"pid {pid} with {format_bytes(size) if size else 'an unknown amount'}"
                for pid, size in list(self.neighbours.items())[:4]
            )
            yield (
                "other_process",
                f"GPU {self._device.index} is shared with another process: {listed}. It takes time, and may "
                "take memory that this run needs later. Claim that at start with memory.preallocate, or "
                "choose a free GPU with CUDA_VISIBLE_DEVICES.",
            )

    def _describe_stray(self, other: torch.device, pid: int | None) -> str:
        card = Card(other)
        size = card.processes().get(pid or 0)
        card.close()
        return (
            f"This rank trains on GPU {self._device.index}, but also holds a context"
            f"{f' of {format_bytes(size)}' if size else ''} on GPU {other.index}. Make no CUDA call before "
            f'the run starts, write run.device for "{other}", and give torch.load a map_location.'
        )

    def _note_neighbours(self, gauge: OutsideGauge) -> None:
        if self._rank_pids is None:
            return
        listed = gauge.card.processes()
        # Where ranks do not know their ids, any that is new since the start may be one of them.
        unknown = None in self._rank_pids
        for pid in (listed.keys() & gauge.earlier_pids if unknown else listed.keys()) - {*self._rank_pids}:
            if not unknown or len(listed) > len(self._rank_pids):
                self.neighbours[pid] = max(self.neighbours.get(pid) or 0, listed[pid] or 0) or None
