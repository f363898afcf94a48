"""Splits a process's peak memory into the items of the report."""

from dataclasses import dataclass

from paceline.records.memory import ITEMS


@dataclass(frozen=True)
class Usage:
    """What a device's meter found. None is unknown."""

    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    process_bytes: int | None = None
    process_source: str | None = None
    context_bytes: int | None = None
    communicator_bytes: int | None = None


@dataclass(frozen=True)
class Settings:
    """The settings that took effect, each for the whole process."""

    limit_bytes: int | None = None
    preallocated_bytes: int | None = None
    cache_threshold_bytes: int | None = None


def itemise(usage: Usage, tensors: dict[str, int]) -> dict[str, int | None]:
    """`tensors` gives the parameters, gradients, optimizer and sync. The result sums to the process."""
    tensor_bytes = sum(tensors.values())
    known = dict(tensors)
    if usage.peak_allocated_bytes is not None:
        known["activations"] = max(0, usage.peak_allocated_bytes - tensor_bytes)
        known["cache"] = max(0, (usage.peak_reserved_bytes or 0) - tensor_bytes - known["activations"])
    if usage.process_bytes is None:
        return {name: known.get(name) for name in ITEMS}
    known["context"], known["communicator"] = usage.context_bytes or 0, usage.communicator_bytes or 0
    # On CPU the parts can exceed the whole: a model built before the run is in the context as well, and
    # pages that were never written are not resident. The least certain figures give way first.
    excess = sum(known.values()) - usage.process_bytes
    for name in ("cache", "context", "communicator", "activations", *reversed(tensors)):
        if excess > 0 and name in known:
            cut = min(excess, known[name])
            known[name] -= cut
            excess -= cut
    known["other"] = -excess
    return {name: known.get(name, 0) for name in ITEMS}
