"""Chooses each rank's device and backend, and the settings of its NCCL communicator."""

import contextlib
import os
import re
import socket
from pathlib import Path

import psutil
import torch

from paceline._torch import has_cuda_context
from paceline.distributed.launch import Launch
from paceline.errors import ConfigError
from paceline.settings import MiB

# NCCL connects every channel to every peer for an all-to-all, and NVSwitch has 32 channels for each.
_CHANNELS_VARIABLE, _CHANNELS = "NCCL_MAX_P2P_NCHANNELS", 2
# With NCCL's default buffers, a channel takes 10 MiB to receive from a peer and 2 MiB to send to it.
_CHANNEL_BYTES = 12 * MiB

LATE_CHANNELS = (
    "The script or an earlier run has started NCCL, so its channels cannot be limited, and compression's "
    f"all-to-all may take up to 384 MiB of each GPU for every other rank. Set {_CHANNELS_VARIABLE}="
    f"{_CHANNELS} in the environment."
)


def check_device(value: object) -> str:
    name = str(value).strip().lower().replace("gpu", "cuda")
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ConfigError(f"device={value} is not allowed. Choose one of: auto, cpu, cuda, cuda:INDEX.")
    return name


def choose_device(name: str, launch: Launch) -> torch.device:
    """Return this rank's device, without creating a CUDA context."""
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if not count:
        if name.startswith("cuda"):
            raise ConfigError(
                f"device={name}, but torch finds no GPU. Check the driver, CUDA_VISIBLE_DEVICES and "
                "that torch is a CUDA build, or set device=cpu."
            )
        return torch.device("cpu")
    # A launcher may show each rank only its own GPU, so ranks that collide are found by UUID instead.
    index = int(name.partition(":")[2] or launch.local_rank % count)
    if index >= count:
        raise ConfigError(f"device={name}, but the last GPU here is cuda:{count - 1}. Set device=cuda.")
    return torch.device("cuda", index)


def scripts_gpu() -> int | None:
    """Return the GPU to which the script has bound its default group or this thread, if it has used one."""
    if (group := torch.distributed.group.WORLD) and (bound := group.bound_device_id):
        return bound.index
    if not torch.cuda.is_initialized():
        return None
    index = torch.cuda.current_device()
    return index if index or has_cuda_context(torch.device("cuda", 0)) else None


def identify(device: torch.device) -> tuple[str, str]:
    """Return a value that is equal on two ranks exactly when they share a device."""
    card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"
    return socket.gethostname(), card


def choose_backend(name: str, identities: list[tuple[str, str]]) -> str:
    """Return nccl or gloo, given every rank's `identify`."""
    on_cpu = [rank for rank, (_, card) in enumerate(identities) if card == "cpu"]
    if on_cpu and len(on_cpu) < len(identities):
        raise ConfigError(
            f"Rank {on_cpu[0]} finds no GPU, though other ranks do. "
            "Check its driver and CUDA_VISIBLE_DEVICES, or set device=cpu."
        )
    if on_cpu and name == "nccl":
        raise ConfigError("backend=nccl needs GPUs, and this run is on the CPU. Set backend=auto.")
    if on_cpu or name == "gloo":
        return "gloo"
    for host in dict(identities):
        cards = [card for other, card in identities if other == host]
        if len(set(cards)) < len(cards):
            raise ConfigError(
                f"{host} has more ranks ({len(cards)}) than GPUs for them ({len(set(cards))}), and NCCL "
                "needs one GPU per rank. Pass --nproc-per-node gpu to torchrun, or set backend=gloo to share."
            )
    return "nccl"


def total_bytes_of(device: torch.device) -> int:
    """Return the device's whole memory, without creating a CUDA context."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return psutil.virtual_memory().total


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
