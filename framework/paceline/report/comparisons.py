"""Findings that come from comparing the ranks' records with each other and with the baseline."""

from paceline.records.memory import Finding, MemoryRecord
from paceline.settings import MiB, format_bytes

# Smaller differences are not worth a user's time.
_LEAST_UNUSED_BYTES, _LEAST_UNEQUAL_BYTES = 256 * MiB, 32 * MiB
_UNUSED_SHARE, _UNEQUAL_RATIO = 0.25, 1.25


def compare_ranks(
    records: list[MemoryRecord], baseline: MemoryRecord | None, has_failed: bool
) -> list[Finding]:
    """The ranks of a failed run stopped at different points, so their peaks say nothing of each other."""
    findings = [_preallocation(record, baseline) for record in records]
    return [finding for finding in [*findings, None if has_failed else _unequal(records)] if finding]


def _preallocation(record: MemoryRecord, baseline: MemoryRecord | None) -> Finding | None:
    claimed, allocated = record.preallocated_bytes, record.peak_allocated_bytes
    if claimed is None or allocated is None:
        return None
    held = record.process_bytes or claimed
    unused = record.unused_claim_bytes() or 0
    if unused < max(_LEAST_UNUSED_BYTES, _UNUSED_SHARE * held):
        return None
    alone = baseline.process_bytes if baseline else None
    against = f", {held / alone:.1f} times the baseline's {format_bytes(alone)}" if alone else ""
    return Finding(
        "preallocation",
        record.rank,
        f"The process holds {format_bytes(held)}{against}. {format_bytes(unused)} of that is "
        f"memory.preallocate, which no tensor used: they peaked at {format_bytes(allocated)}. "
        f"To hold less, unset it, or set memory.preallocate={int(1.2 * (held - unused) / MiB)}MiB.",
    )


def _unequal(records: list[MemoryRecord]) -> Finding | None:
    peaks = sorted(
        (r.peak_allocated_bytes, index) for index, r in enumerate(records) if r.peak_allocated_bytes
    )
    if not peaks or peaks[-1][0] < max(_UNEQUAL_RATIO * peaks[0][0], peaks[0][0] + _LEAST_UNEQUAL_BYTES):
        return None
    least, most = records[peaks[0][1]], records[peaks[-1][1]]
    item = max(
        ("parameters", "gradients", "optimizer", "activations", "sync"),
        key=lambda name: (most.items.get(name) or 0) - (least.items.get(name) or 0),
    )
    phase = f", in {most.peak_phase}" if most.peak_phase else ""
    return Finding(
        "unequal_ranks",
        most.rank,
        f"Tensors peak at {format_bytes(peaks[-1][0])} on rank {most.rank}{phase}, but at "
        f"{format_bytes(peaks[0][0])} on rank {least.rank}. Most of the difference is {item}. The fullest "
        "rank limits the batch, so even out the examples' lengths, and move what only that rank keeps "
        "to the CPU.",
    )
