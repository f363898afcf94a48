"""What one trial learns of a script: its peak memory as a function of the batch, and its speed."""

from dataclasses import dataclass, field
from typing import NamedTuple

from paceline.autotune.packing import Request, packs
from paceline.recompute.trace import PassTrace

LARGEST_BATCH = 2**20
# Sizes are 1.6% to 3% apart, so that a few pages more or less of resident memory seldom change an answer.
_SIGNIFICANT_BITS = 6
# Packing is erratic, and a run has a little more room than its trial, so it has to work under all of these.
_CAPS = (0.99, 1.0, 1.02)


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
    takes_overrides: bool = True
    # Pairs of a batch size and the seconds that its step took, and the seconds to load one example.
    step_seconds: list[tuple[int, float]] = field(default_factory=list)
    load_seconds: float = 0.0
    # The standard deviation of a step's time, as a share of it.
    step_spread: float = 0.0
    # On a GPU, the allocations of the first steps, where they are regular and the allocator is the usual one.
    requests: list[Request] = field(default_factory=list)
    # Under a budget, and for a plan: each pass of a step at two batch sizes, where its ops were the same.
    passes: list[tuple[PassTrace, PassTrace]] = field(default_factory=list)

    def peak_bytes(self, batch_size: int, micro_batch_size: int | None = None) -> int:
        """The predicted peak of allocated bytes."""
        if micro_batch_size is None or micro_batch_size >= batch_size or not self.split_curves:
            return round(max(curve.at(batch_size) for curve in self.curves))
        # Those curves were drawn with two parts, and the other parts' examples wait on the device.
        waiting_bytes = (batch_size - 2 * micro_batch_size) * self.example_bytes
        in_step_bytes = max(curve.at(micro_batch_size) for curve in self.split_curves) + waiting_bytes
        # The next batch arrives while the loop still holds this one.
        state_bytes = self.parameter_bytes + self.trained_bytes + self.optimizer_bytes
        return round(max(in_step_bytes, state_bytes + 2 * batch_size * self.example_bytes))

    @property
    def grows(self) -> bool:
        """False where the batch that the script uses is not the one that it was fed."""
        return bool(self.curves) and self.peak_bytes(LARGEST_BATCH) - self.peak_bytes(1) >= 2**20

    def most_batch(self, ranks: int) -> int:
        """A batch need not be larger than a rank's share of the data."""
        return min(max(1, self.examples // ranks), LARGEST_BATCH) if self.examples else LARGEST_BATCH

    def fits(self, room_bytes: float, batch_size: int, micro_batch_size: int | None = None) -> bool:
        peak_bytes = self.peak_bytes(batch_size, micro_batch_size)
        if not room_bytes / 2 < peak_bytes <= room_bytes:
            return peak_bytes <= room_bytes
        # A step in parts is taken to pack as one part does, beside the gradients and examples that wait.
        size = min(micro_batch_size or batch_size, batch_size)
        waiting_bytes = peak_bytes - self.peak_bytes(size)
        return all(packs(self.requests, size, share * room_bytes - waiting_bytes) for share in _CAPS)

    def largest(self, room_bytes: float, batch_size: int | None = None, most: int = LARGEST_BATCH) -> int:
        """The largest batch that fits, or micro-batch of `batch_size`. It may be 0."""
        sizes = reversed(candidates(batch_size or most, are_parts=batch_size is not None))
        return next((size for size in sizes if self.fits(room_bytes, batch_size or size, size)), 0)


def candidates(most: int, are_parts: bool) -> list[int]:
    """The sizes worth trying, in order. Parts split a batch of `most` as evenly as their number allows."""
    mantissas = range(1, 2**_SIGNIFICANT_BITS)
    sizes = {size for shift in range(most.bit_length()) for m in mantissas if (size := m << shift) < most}
    return sorted({-(-most // -(-most // size)) if are_parts else size for size in sizes | {most}})
