"""Data-parallel training for PyTorch that syncs every N minibatches and explains each rank's memory."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.checkpoint.store import CheckpointConfig
    from paceline.config import Config
    from paceline.data.sharding import DataConfig
    from paceline.errors import ConfigError, PacelineError, PeerError
    from paceline.hydra.entry import main
    from paceline.launching import launch
    from paceline.memory.config import MemoryConfig
    from paceline.memory.tracking import track_memory
    from paceline.run import Run
    from paceline.sync.rules import (
        AsyncDownpour,
        AsyncEasgd,
        Average,
        CompressedGradient,
        Diloco,
        Downpour,
        Easgd,
        Gradient,
        NoSync,
        SlowLink,
        SparseLink,
        SyncRule,
    )
    from paceline.train.stopping import StopConfig

__all__ = [
    "AsyncDownpour",
    "AsyncEasgd",
    "Average",
    "CheckpointConfig",
    "CompressedGradient",
    "Config",
    "ConfigError",
    "DataConfig",
    "Diloco",
    "Downpour",
    "Easgd",
    "Gradient",
    "MemoryConfig",
    "NoSync",
    "PacelineError",
    "PeerError",
    "Run",
    "SlowLink",
    "SparseLink",
    "StopConfig",
    "SyncRule",
    "launch",
    "main",
    "track_memory",
]

# Names load on first use, so that `paceline report` does not wait for torch.
_HOMES = (
    "errors",
    "memory.config",
    "sync.rules",
    "checkpoint.store",
    "data.sharding",
    "train.stopping",
    "memory.tracking",
    "config",
    "run",
    "hydra.entry",
    "launching",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            module = importlib.import_module(f"{__name__}.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
