"""What one trial learns of a script: its peak memory as a function of the batch, and its speed."""

import bisect
from dataclasses import dataclass, field
from typing import NamedTuple

LARGEST_BATCH = 2**20


class Curve(NamedTuple):
    """The bytes that are live at one op, as a function of the examples in a pass."""

    constant: float
    linear: float
    quadratic: float

    def at(self, examples: int) -> float:
        return self.constant + examples * (self.linear + examples * self.quadratic)


@dataclass(frozen=True)
class Calibration:
    """All of it is for one device with no sync. `sync.footprint.sync_bytes` gives what a rule adds."""

    device: str
    device_name: str
    # fake: confirmed and extended on fake tensors. lines: from two real steps. aligned: from two real steps
    # whose ops differed, so less certain.
    method: str
    # Only the ops that are the highest at some batch size. `split_curves` are of a step in micro-batches.
    curves: list[Curve]
    split_curves: list[Curve]
    # What the process holds beside its tensors, and the most that it could have had.
    outside_bytes: int
    capacity_bytes: int
    parameter_bytes: int
    trained_bytes: int
    trained_tensors: int
    optimizer_bytes: int
    example_bytes: int
    # The data set's examples, where it has a length, and those in the source's own first batch.
    examples: int | None
    first_batch: int
    # The script's config, with dotted keys such as sync.name and sync.every.
    settings: dict[str, str] = field(default_factory=dict)
    # Pairs of a batch size and the seconds that its step took, and the seconds to load one example.
    step_seconds: list[tuple[int, float]] = field(default_factory=list)
    load_seconds: float = 0.0

    def peak_bytes(self, batch_size: int, micro_batch_size: int | None = None) -> int:
        """The predicted peak of allocated bytes."""
        if micro_batch_size is None or micro_batch_size >= batch_size or not self.split_curves:
            return round(max(curve.at(batch_size) for curve in self.curves))
        # Those curves were drawn with two parts, and the other parts' examples wait on the device.
        waiting_bytes = (batch_size - 2 * micro_batch_size) * self.example_bytes
        return round(max(curve.at(micro_batch_size) for curve in self.split_curves) + waiting_bytes)

    def largest(self, allocated_bytes: float, batch_size: int | None = None) -> int:
        """The largest batch within that many bytes, or micro-batch of `batch_size`. It may be 0."""
        if batch_size is None:
            return bisect.bisect(range(1, LARGEST_BATCH + 1), allocated_bytes, key=self.peak_bytes)
        if self.peak_bytes(batch_size) <= allocated_bytes:
            return batch_size
        return bisect.bisect(
            range(1, batch_size), allocated_bytes, key=lambda size: self.peak_bytes(batch_size, size)
        )
