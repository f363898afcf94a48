"""Puts `memory.limit`, `memory.preallocate` and `memory.cache_fraction` into effect on a GPU.

Each setting speaks of the whole process, while torch's allocator knows only its own share. So every
figure given to the allocator is the setting less `outside_bytes`: the context, NCCL and other libraries.
"""

import math
from collections.abc import Iterator

import torch

from paceline.errors import ConfigError
from paceline.memory import allocator
from paceline.memory.allocator import MEDIUM_SEGMENT_BYTES, SMALL_SEGMENT_BYTES, Preallocation
from paceline.memory.config import MemoryConfig
from paceline.memory.meter import AppliedSettings
from paceline.settings import MiB, format_bytes

# Of the limit, kept from the allocator: libraries grow between two readings.
LIMIT_MARGIN = 0.01
# Of the limit, kept from the preallocation: other streams cannot use it, and small requests may need more.
_LIMIT_HEADROOM = 0.01
# Of the limit, held only as the spare segment: libraries load their kernels in the first steps.
_GROWTH_SHARE, _MAX_GROWTH_BYTES = 0.25, 1024 * MiB
# Above the retained segments, what other streams and small requests get even if that passes the limit.
_MIN_HEADROOM_BYTES = 64 * MiB
# Of the device, kept from the preallocation, for NCCL's later connections and for kernels that load late.
_DEVICE_HEADROOM, _MAX_DEVICE_HEADROOM_BYTES = 0.04, 1024 * MiB
# Of the preallocation, for requests of up to 1 MiB.
_SMALL_SHARE, _MAX_SMALL_BYTES = 0.025, 1024 * MiB
# Giving the cache back after this many steps in a row means that each of them needs it.
_THRASHING_STEPS = 5


class GpuLimits:
    """Applies the settings to one GPU's allocator, and keeps to them as `outside_bytes` changes."""

    def __init__(self, config: MemoryConfig, device: torch.device, ranks_on_device: int) -> None:
        self.settings = AppliedSettings()
        self.preallocation = Preallocation(device)
        self._config, self._device, self._ranks_on_device = config, device, ranks_on_device
        self._device_bytes = self._outside_bytes = 0
        # What the allocator has to hold for `preallocate`: in all, and in retained segments, which stay.
        self._claimed_bytes = self._retained_bytes = 0
        self._retries = 0
        self._user_fraction = 1.0
        self._own_fraction: float | None = None
        self._user_options: allocator.AllocatorOptions | None = None
        self._own_options: allocator.AllocatorOptions | None = None
        self._max_split_bytes: int | None = None
        self._pass_cap_bytes: int | None = None
        self._after_trim: tuple[int, int] | None = None
        self._trims_in_a_row = self._most_trims_in_a_row = 0

    def apply(self, outside_bytes: int) -> None:
        """Put the settings into effect, or raise ConfigError where one cannot be met."""
        config = self._config
        self._outside_bytes = outside_bytes
        self._device_bytes = torch.cuda.mem_get_info(self._device)[1]
        asked_bytes = config.preallocate_bytes(self._device_bytes)
        if (limit_bytes := config.limit_bytes(self._device_bytes)) is not None:
            if asked_bytes is not None and asked_bytes > limit_bytes:
                raise config.above_limit()
            self._set_limit(limit_bytes)
        if asked_bytes is not None:
            self._preallocate(asked_bytes)
        if (share := config.cache_share()) is not None:
            self._set_cache_threshold(share)
        if config.budget is not None and asked_bytes is None and allocator.may_choose_segments():
            # Whole segments with gaps in them can take a quarter more than the budget.
            self._add_option("expandable_segments:True")

    def cap_reserved(self, cap_bytes: int | None) -> None:
        """Set a further cap, for one pass under a budget. What was preallocated stays in reach."""
        self._pass_cap_bytes = cap_bytes and max(cap_bytes, self._claimed_bytes + MEDIUM_SEGMENT_BYTES)
        self._cap_allocator()

    def update(self, outside_bytes: int) -> None:
        """Keep the process within its limit as the memory outside the allocator changes."""
        changed, self._outside_bytes = outside_bytes != self._outside_bytes, outside_bytes
        if self.settings.limit_bytes is not None:
            self._cap_allocator()
            # A lower cap frees nothing by itself.
            if is_over := changed and self._process_bytes() > self.settings.limit_bytes:
                torch.cuda.empty_cache()
            if self._claimed_bytes > self._retained_bytes:
                self._renew_spare(was_released=is_over)

    def trim_cache(self, stats: allocator.AllocatorStats) -> None:
        """Give back the cache if it is above the threshold.

        The allocator's own collection runs only on a cache miss, and never on expandable segments.
        """
        if self.settings.cache_threshold_bytes is None:
            return
        above = stats.reserved_bytes + self._outside_bytes > self.settings.cache_threshold_bytes
        # Emptying waits for the GPU, so it is not repeated while it could free nothing new.
        if self._after_trim is not None:
            allocated_bytes, reserved_bytes = self._after_trim
            above &= stats.reserved_bytes > reserved_bytes or stats.allocated_bytes < allocated_bytes
        self._trims_in_a_row = self._trims_in_a_row + 1 if above else 0
        if above:
            torch.cuda.empty_cache()
            after = allocator.read_stats(self._device)
            self._after_trim = (after.allocated_bytes, after.reserved_bytes)
            self._most_trims_in_a_row = max(self._most_trims_in_a_row, self._trims_in_a_row)

    def warnings(self) -> Iterator[tuple[str, str]]:
        """Yield the kind and the message of each finding about the settings."""
        if self._max_split_bytes is not None:
            yield (
                "max_split_size",
                f"Under the allocator's max_split_size_mb, tensors of about "
                f"{format_bytes(self._max_split_bytes)} or more cannot use memory.preallocate, and come on "
                "top of it. Unset that option to let them.",
            )
        if self.preallocation.has_starved_small_requests():
            yield (
                "small_tensors",
                f"An allocation failed, and tensors of up to 1 MiB had outgrown their {_SMALL_SHARE:.1%} of "
                f"memory.preallocate={self._config.preallocate}. They cannot use the rest of it, so lower "
                "memory.preallocate to leave them room.",
            )
        if self._most_trims_in_a_row >= _THRASHING_STEPS:
            yield (
                "cache_thrashing",
                f"memory.cache_fraction={self._config.cache_fraction} is below what one iteration needs, so "
                "the cache was given back and fetched again at every step. Raise it to train faster.",
            )

    def close(self) -> None:
        """Undo the settings, but for any that the user has changed since."""
        self.preallocation.release()
        self._claimed_bytes = self._retained_bytes = 0
        if self._own_fraction is not None and self._fraction() == self._own_fraction:
            torch.cuda.set_per_process_memory_fraction(self._user_fraction, self._device)
        if self._user_options is not None and allocator.read_options() == self._own_options:
            self._user_options.apply()
        self._own_fraction = self._user_options = None

    def _set_limit(self, limit_bytes: int) -> None:
        setting, index = f"memory.limit={self._config.limit}", self._device.index
        if limit_bytes > self._device_bytes:
            raise ConfigError(
                f"{setting} is more than the {format_bytes(self._device_bytes)} of GPU {index}. "
                "Lower it, or give a fraction of the device, such as 0.9."
            )
        if self._process_bytes() > limit_bytes:
            torch.cuda.empty_cache()
        held_bytes = self._process_bytes()
        least_bytes = (held_bytes + MEDIUM_SEGMENT_BYTES + SMALL_SEGMENT_BYTES) / (1 - LIMIT_MARGIN)
        if limit_bytes < least_bytes:
            raise ConfigError(
                f"{setting} leaves no room for tensors: it allows {format_bytes(limit_bytes)}, and the "
                f"process already holds {format_bytes(held_bytes)} on GPU {index}, of which the context and "
                f"the communicator take {format_bytes(self._outside_bytes)}. "
                f"Raise it to {math.ceil(least_bytes / MiB)}MiB plus what the model needs."
            )
        self.settings.limit_bytes = limit_bytes
        self._cap_allocator()

    def _preallocate(self, asked_bytes: int) -> None:
        setting = f"memory.preallocate={self._config.preallocate}"
        if not allocator.is_native():
            raise ConfigError(
                f"{setting} needs torch's native allocator, not {torch.cuda.get_allocator_backend()}. "
                "Remove the backend option from PYTORCH_CUDA_ALLOC_CONF, or unset memory.preallocate."
            )
        # Cached segments could be given back later, so they must not count as preallocated.
        torch.cuda.empty_cache()
        available_bytes = self._available_bytes()
        if asked_bytes > available_bytes:
            raise self._not_free_error(asked_bytes)
        user_cap_bytes = self._user_cap_bytes()
        if asked_bytes - self._outside_bytes > user_cap_bytes:
            raise ConfigError(
                f"{setting} needs {format_bytes(asked_bytes)}, but torch's per-process memory fraction "
                f"is {self._user_fraction:g}, or {format_bytes(user_cap_bytes)}. Lower memory.preallocate, "
                "or use memory.limit in place of that fraction."
            )
        device_headroom = min(_DEVICE_HEADROOM * self._device_bytes, _MAX_DEVICE_HEADROOM_BYTES)
        retained_bytes = reserved_bytes = min(
            math.ceil((asked_bytes - self._outside_bytes) / SMALL_SEGMENT_BYTES) * SMALL_SEGMENT_BYTES,
            _preallocatable_bytes(self._cap_bytes()),
            int(available_bytes - self._outside_bytes - device_headroom),
        )
        if (limit_bytes := self.settings.limit_bytes) is not None:
            growth_bytes = int(min(_GROWTH_SHARE * limit_bytes, _MAX_GROWTH_BYTES))
            retained_bytes = min(reserved_bytes, self._room_in_limit(limit_bytes) - growth_bytes)
        try:
            self.preallocation.claim(retained_bytes, int(min(_SMALL_SHARE * asked_bytes, _MAX_SMALL_BYTES)))
        except torch.OutOfMemoryError:
            self.preallocation.release()
            raise self._not_free_error(asked_bytes) from None
        self._retained_bytes = allocator.read_stats(self._device).reserved_bytes
        self.preallocation.claim_spare(reserved_bytes, may_reset_peaks=True)
        self.settings.preallocated_bytes = self._process_bytes()
        self._claimed_bytes = self.settings.preallocated_bytes - self._outside_bytes
        self._max_split_bytes = allocator.read_options().max_split_bytes

    def _renew_spare(self, was_released: bool) -> None:
        """Claim what the limit still allows of the spare. The allocator gives it back when it retries."""
        retries = allocator.read_stats(self._device).retries
        was_released, self._retries = was_released or retries != self._retries, retries
        # A script may empty the cache at every step, which must not reset its peaks as often.
        reserved_bytes = min(self._claimed_bytes, _preallocatable_bytes(self._cap_bytes()))
        self.preallocation.claim_spare(reserved_bytes, may_reset_peaks=was_released)

    def _not_free_error(self, asked_bytes: int) -> ConfigError:
        available_bytes = self._available_bytes()
        shared = f" for each of its {self._ranks_on_device} ranks" if self._ranks_on_device > 1 else ""
        fraction = math.floor(100 * available_bytes / self._device_bytes) / 100
        return ConfigError(
            f"memory.preallocate={self._config.preallocate} needs {format_bytes(asked_bytes)}, but "
            f"GPU {self._device.index} has {format_bytes(available_bytes)} free{shared}. "
            f"Lower it to {fraction or f'{available_bytes // MiB}MiB'}, or free the GPU."
        )

    def _set_cache_threshold(self, share: float) -> None:
        whole_bytes = self.settings.limit_bytes or self._device_bytes
        threshold_bytes = max(int(share * whole_bytes), self.settings.preallocated_bytes or 0)
        self.settings.cache_threshold_bytes = threshold_bytes
        if not allocator.is_native() or allocator.read_options().collects_garbage:
            return
        # The allocator collects only under a cap, and takes the threshold as a share of that cap.
        self._cap_allocator()
        threshold = (threshold_bytes - self._outside_bytes) / self._cap_bytes()
        if threshold < 0.999:
            self._add_option(f"garbage_collection_threshold:{max(threshold, 0.001):.6f}")

    def _add_option(self, option: str) -> None:
        options = allocator.read_options()
        options.apply(option)
        self._user_options, self._own_options = self._user_options or options, allocator.read_options()

    def _cap_allocator(self) -> None:
        torch.cuda.set_per_process_memory_fraction(self._cap_bytes() / self._device_bytes, self._device)
        self._own_fraction = self._fraction()

    def _cap_bytes(self) -> int:
        """Return the most that the allocator may reserve. The device's whole size would mean no cap."""
        cap_bytes = min(self._user_cap_bytes(), self._device_bytes - SMALL_SEGMENT_BYTES)
        cap_bytes = min(cap_bytes, self._pass_cap_bytes or cap_bytes)
        if self.settings.limit_bytes is not None:
            # A cap below the retained segments would free nothing, and refuse all that cannot use them.
            least_bytes = self._retained_bytes and self._retained_bytes + _MIN_HEADROOM_BYTES
            cap_bytes = min(cap_bytes, max(self._room_in_limit(self.settings.limit_bytes), least_bytes))
        return max(cap_bytes, SMALL_SEGMENT_BYTES)

    def _room_in_limit(self, limit_bytes: int) -> int:
        return int(limit_bytes * (1 - LIMIT_MARGIN)) - self._outside_bytes

    def _user_cap_bytes(self) -> int:
        """Return the cap that the script has set with torch's per-process memory fraction."""
        if (fraction := self._fraction()) != self._own_fraction:
            self._user_fraction = fraction
        return int(self._user_fraction * self._device_bytes)

    def _fraction(self) -> float:
        return torch.cuda.get_per_process_memory_fraction(self._device)

    def _process_bytes(self) -> int:
        return allocator.read_stats(self._device).reserved_bytes + self._outside_bytes

    def _available_bytes(self) -> int:
        free_bytes = torch.cuda.mem_get_info(self._device)[0]
        return min(free_bytes + self._process_bytes(), self._device_bytes // self._ranks_on_device)


def _preallocatable_bytes(cap_bytes: int) -> int:
    """Return the most that the preallocation may take under that cap."""
    return int(cap_bytes - max(_LIMIT_HEADROOM * cap_bytes, MEDIUM_SEGMENT_BYTES))
