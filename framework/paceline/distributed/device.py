"""Which device and backend each rank uses."""

import re
import socket

import psutil
import torch

from paceline.distributed.launch import Launch
from paceline.errors import ConfigError


def check_device(value: object) -> str:
    name = str(value).strip().lower().replace("gpu", "cuda")
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ConfigError(f"device={value} is not allowed. Choose one of: auto, cpu, cuda, cuda:INDEX.")
    return name


def choose_device(name: str, launch: Launch) -> torch.device:
    """Creates no CUDA context."""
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


def identify(device: torch.device) -> tuple[str, str]:
    """The same on two ranks exactly when they share a device."""
    card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"
    return socket.gethostname(), card


def choose_backend(name: str, identities: list[tuple[str, str]]) -> str:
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
    """What a fraction of the device is a fraction of. It creates no CUDA context."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return psutil.virtual_memory().total
