"""One rank's memory over its run, by phase, and when it peaked."""

from typing import NamedTuple

from paceline.records.history import PHASES, Downsampler, Reading
from paceline.settings import MiB

_SPANS = 64
# A rise below this share of the peak does not take its name from the phase that is known.
_NOISE = 0.02
# Where tensors are not counted, the resident size has to rise this much to show a new peak.
_RESIDENT_RISE_BYTES = 64 * MiB


class Look(NamedTuple):
    """The most that a meter has seen since it was last asked."""

    allocated_bytes: int | None
    reserved_bytes: int | None
    process_bytes: int | None


class Timeline:
    def __init__(self) -> None:
        self.peak_phase: str | None = None
        self.peak_step: int | None = None
        # Where the whole process last grew past its own peak.
        self.resident_peak: tuple[int, str] = (0, "setup")
        self._peak = Look(0, 0, 0)
        self._spans = Downsampler[str, Look](_SPANS, _highest)

    def note(self, step: int, phase: str | None, look: Look, only_a_peak: bool = False) -> None:
        """The phase is None for an iteration that was not looked into."""
        if look.allocated_bytes is not None:
            is_peak = look.allocated_bytes > (self._peak.allocated_bytes or 0) * (1 if phase else 1 + _NOISE)
        else:
            is_peak = (look.process_bytes or 0) > (self._peak.process_bytes or 0) + _RESIDENT_RISE_BYTES
        if is_peak or self.peak_step is None:
            self.peak_phase, self.peak_step = phase, step
        if phase and (look.process_bytes or 0) > (self._peak.process_bytes or 0) + MiB:
            self.resident_peak = (step, phase)
        self._peak = _highest(self._peak, look)
        if phase and (is_peak or not only_a_peak):
            self._spans.add(step, phase, look)

    def readings(self) -> list[Reading]:
        readings = [Reading(step, phase, *look) for (step, phase), look in self._spans.values.items()]
        return sorted(readings, key=lambda reading: (reading.step, PHASES.index(reading.phase)))


def _highest(one: Look, other: Look) -> Look:
    return Look._make(
        [a if b is None or (a is not None and a > b) else b for a, b in zip(one, other, strict=True)]
    )
