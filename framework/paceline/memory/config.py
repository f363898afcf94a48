"""The `memory` group of the config."""

from dataclasses import dataclass

from paceline.errors import ConfigError
from paceline.settings import check_choice, check_flag, parse_size

_SHARDS = {"false": "none", "off": "none", "gradient": "gradients"}


@dataclass(kw_only=True)
class MemoryConfig:
    """The memory settings. A size is a fraction of the device (`0.9`, `90%`) or has a unit (`20GiB`)."""

    # The most that the whole process may hold on its device, as nvidia-smi counts it.
    limit: float | str | None = None
    # How much the process claims at start and keeps, its context and communicator included.
    preallocate: float | str | None = None
    # The share of the limit, or of the device, above which unused cached blocks go back.
    cache_fraction: float | str | None = None
    # Whether to measure the same script on one device as well.
    baseline: bool = False
    # The most that tensors may take in a step. Activations are recomputed to stay under it.
    budget: float | str | None = None
    # What the ranks divide among them: none, the optimizer's state, or the gradients as well.
    shard: str = "none"
    # Whether the optimizer's state stays in host memory, and is stepped there.
    offload_optimizer: bool = False

    def __post_init__(self) -> None:
        self.baseline = check_flag("memory.baseline", self.baseline)
        self.shard = check_choice("memory.shard", self.shard, ("none", "optimizer", "gradients"), _SHARDS)
        self.offload_optimizer = check_flag("memory.offload_optimizer", self.offload_optimizer)
        self.cache_share()
        self.budget_bytes(1)
        limit = None if self.limit is None else parse_size("memory.limit", self.limit)
        claim = None if self.preallocate is None else parse_size("memory.preallocate", self.preallocate)
        if limit and claim and limit.is_fraction == claim.is_fraction and claim.amount > limit.amount:
            raise self.above_limit()

    def limit_bytes(self, device_bytes: int) -> int | None:
        return _bytes("memory.limit", self.limit, device_bytes)

    def preallocate_bytes(self, device_bytes: int) -> int | None:
        return _bytes("memory.preallocate", self.preallocate, device_bytes)

    def budget_bytes(self, device_bytes: int) -> int | None:
        return _bytes("memory.budget", self.budget, device_bytes)

    def cache_share(self) -> float | None:
        """Return `cache_fraction` as a number."""
        if self.cache_fraction is None:
            return None
        try:
            size = parse_size("memory.cache_fraction", self.cache_fraction)
        except ConfigError:
            size = None
        if size is None or not size.is_fraction:
            raise ConfigError(
                f"memory.cache_fraction={self.cache_fraction} is not allowed. "
                "Give a share above 0 and at most 1, such as 0.8 or 80%."
            )
        return size.amount

    def above_limit(self) -> ConfigError:
        """Return the error for a preallocation above the limit."""
        return ConfigError(
            f"memory.preallocate={self.preallocate} is above memory.limit={self.limit}. "
            f"Lower memory.preallocate to {self.limit} or less, or raise the limit."
        )


def _bytes(key: str, value: float | str | None, device_bytes: int) -> int | None:
    return None if value is None else parse_size(key, value).bytes_of(device_bytes)
