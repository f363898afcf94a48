"""The interface that the CPU and GPU meters share, and the figures that they return."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

from torch import Tensor

from paceline.memory.timeline import LeakDetector, Sample
from paceline.records.memory import ITEMS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Usage:
    """The peaks that a meter has measured. None means unknown."""

    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    process_bytes: int | None = None
    process_source: str | None = None
    context_bytes: int | None = None
    communicator_bytes: int | None = None

    def itemise(self, tensors: dict[str, int]) -> dict[str, int | None]:
        """Split the process's peak into the report's items, which sum to it.

        `tensors` gives the sizes of the parameters, gradients, optimizer and sync.
        """
        tensor_bytes = sum(tensors.values())
        known = dict(tensors)
        if self.peak_allocated_bytes is not None:
            known["activations"] = max(0, self.peak_allocated_bytes - tensor_bytes)
            known["cache"] = max(0, (self.peak_reserved_bytes or 0) - tensor_bytes - known["activations"])
        if self.process_bytes is None:
            return {name: known.get(name) for name in ITEMS}
        known["context"], known["communicator"] = self.context_bytes or 0, self.communicator_bytes or 0
        # On CPU the parts can exceed the whole: a model built before the run is in the context as well, and
        # pages that were never written are not resident. The least certain figures are cut first.
        excess = sum(known.values()) - self.process_bytes
        for name in ("cache", "context", "communicator", "activations", *reversed(tensors)):
            if excess > 0 and name in known:
                cut = min(excess, known[name])
                known[name] -= cut
                excess -= cut
        known["other"] = -excess
        return {name: known.get(name, 0) for name in ITEMS}


@dataclass
class AppliedSettings:
    """The `memory` settings as they took effect, each for the whole process."""

    limit_bytes: int | None = None
    preallocated_bytes: int | None = None
    cache_threshold_bytes: int | None = None


@dataclass(frozen=True)
class Headroom:
    """How much this process may hold on its device, and what takes up that space now."""

    capacity_bytes: int
    # Held outside the allocator: the context, NCCL and other libraries.
    outside_bytes: int
    allocated_bytes: int
    cached_bytes: int = 0
    other_processes_bytes: int = 0
    # Free on the device, but ruled out by memory.limit.
    beyond_limit_bytes: int = 0
    leaked_bytes: int = 0


class Meter(ABC):
    """Measures one device, and applies the `memory` settings to it. `MemoryMonitor` decides when."""

    def __init__(self, settings: AppliedSettings, leaks: LeakDetector) -> None:
        self.settings, self.leaks = settings, leaks
        # The most that syncing has held on the device. The monitor keeps it up to date.
        self.sync_bytes = 0
        self.is_probing_for_leaks = False
        # The ids by which NVML knows this process and all the ranks.
        self.pid: int | None = None
        self.rank_pids: list[int | None] | None = None

    @abstractmethod
    def before_binding(self) -> None:
        """Note the state of the device before this process uses it."""

    @abstractmethod
    def bound(self) -> None:
        """Create the context, and measure it."""

    @abstractmethod
    def connected(self) -> None:
        """Count the growth since `bound` as the communicator."""

    @abstractmethod
    def apply_settings(self) -> None:
        """Put the config into effect, or raise ConfigError."""

    @abstractmethod
    def begin_early_step(self, existing: list[Tensor]) -> None:
        """Begin one of the first steps, which are measured closely. `existing` are the known tensors."""

    def begin_later_step(self) -> None:  # noqa: B027
        """Begin a step that is not early. A device with counters has nothing to do."""

    @abstractmethod
    def end_step(self, step: int, logged_tensors: int, is_sampled: bool) -> Sample | None:
        """Check for leaks, and return a last sample if there is one. The logged tensors are no leak."""

    @abstractmethod
    def syncing(self, existing: list[Tensor]) -> AbstractContextManager[None]:
        """Return a context that measures one sync."""

    @abstractmethod
    def sample(self) -> Sample:
        """Return the peaks since the last sample."""

    @abstractmethod
    def poll(self) -> None:
        """Ask the system what the whole process holds, which can be slow."""

    @abstractmethod
    def tensor_bytes(self) -> int | None:
        """Return what tensors take now, if that is known."""

    @abstractmethod
    def headroom(self) -> Headroom: ...

    @abstractmethod
    def usage(self) -> Usage: ...

    @abstractmethod
    def warnings(self) -> Iterator[tuple[str, str]]:
        """Yield the kind and the message of each finding."""

    @abstractmethod
    def close(self) -> None:
        """Undo the settings."""

    def cap_reserved(self, cap_bytes: int | None) -> None:
        """Cap what the caching allocator reserves, on a device that has one."""
        return

    def limit_violation(self) -> str | None:
        """Describe how `memory.limit` was passed, on a device whose allocator does not enforce it."""
        return None


class ErrorTrap:
    """A reusable context that keeps a failure in measuring from ending training. The first one is logged."""

    def __init__(self) -> None:
        self.message: str | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception) and self.message is None:
            self.message = f"Measuring memory failed, so some figures may be missing or low: {error!r}."
            log.warning("%s Training goes on.", self.message)
            log.debug("The failure in measuring memory:", exc_info=error)
        return isinstance(error, Exception)
