"""The settings with which Paceline makes its NCCL group, and the device memory that they cost."""

import contextlib
import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from paceline.settings import MiB

# NCCL connects every channel to every peer for an all-to-all, and NVSwitch has 32 channels for each.
_CHANNELS_VARIABLE, _CHANNELS = "NCCL_MAX_P2P_NCHANNELS", 2
# With NCCL's default buffers, a channel takes 10 MiB to receive from a peer and 2 MiB to send to it.
_CHANNEL_BYTES = 12 * MiB

LATE_CHANNELS = (
    "NCCL was started before this run, so Paceline cannot limit its channels, and compression's "
    f"all-to-all may take up to 384 MiB of each GPU for every other rank. Set {_CHANNELS_VARIABLE}="
    f"{_CHANNELS} in the environment."
)


def all_to_all_bytes(ranks: int) -> int:
    """Return the device memory that NCCL takes on each rank for all-to-all, with Paceline's channel limit."""
    return (ranks - 1) * _CHANNELS * _CHANNEL_BYTES


def has_channel_limit() -> bool:
    """Tell whether the limit is set, in the environment or in one of the files that NCCL reads."""
    if _CHANNELS_VARIABLE in os.environ:
        return True
    for name in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            if re.search(f"^{_CHANNELS_VARIABLE}=", Path(name).read_text(errors="replace"), re.MULTILINE):
                return True
    return False


def limit_channels() -> None:
    """Set the limit. NCCL reads it once, when the process makes its first communicator."""
    os.environ[_CHANNELS_VARIABLE] = str(_CHANNELS)


def group_options(timeout: timedelta) -> Any:
    """Give the group's stream priority, so that a collective does not queue behind backward's kernels."""
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timeout  # torch warns if it differs from the group's.
    return options
