"""The check of the GPUs, and of who holds them."""

import os

import psutil

from paceline.cli.doctor.machine import Machine
from paceline.cli.doctor.probes import Facts
from paceline.cli.doctor.verdict import INSTALL_TORCH, Verdict
from paceline.settings import format_bytes


def gpus(machine: Machine) -> Verdict:
    cards = machine.nvml.get("gpus", [])
    if not machine.gpus:
        return _without_gpus(machine, cards)
    cards = cards or [{}] * len(machine.gpus)
    details = []
    for index, (gpu, card) in enumerate(zip(machine.gpus, cards, strict=True)):
        details += _describe(f"cuda:{index}", card | gpu)
    summary = f"torch can use {len(cards)}"
    if held := [f"cuda:{index}" for index, card in enumerate(cards) if card.get("holders")]:
        return Verdict(
            "note",
            f"{summary}, but other processes hold {', '.join(held)}",
            "Choose free GPUs with CUDA_VISIBLE_DEVICES, or share these with memory.limit and "
            "memory.preallocate.",
            details,
        )
    return Verdict("ok", summary, details=details)


def _without_gpus(machine: Machine, cards: list[Facts]) -> Verdict:
    details = [line for index, card in enumerate(cards) for line in _describe(f"GPU {index}", card)]
    details += machine.torch.get("complaints", [])
    if "error" in machine.torch:
        return Verdict("note", f"NVML lists {len(cards)}, but torch does not load", details=details)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        advice = f"CUDA_VISIBLE_DEVICES={visible!r} hides any that there are. Unset it to use them."
    elif not cards:
        advice = "If this machine has one, install NVIDIA's driver, or start the container with --gpus all."
    else:
        built = f"is for CUDA {machine.torch['cuda']}" if machine.torch["cuda"] else "has no CUDA"
        advice = f"This torch {built}, and the driver runs up to CUDA {machine.nvml['cuda']}. {INSTALL_TORCH}"
        return Verdict("FAIL", f"The driver has {len(cards)}, but torch can use none", advice, details)
    return Verdict("note", "torch finds none, so training runs on the CPU", advice, details)


def _describe(label: str, card: Facts) -> list[str]:
    use = f"{_size(card.get('used_bytes'))} used of {_size(card['total_bytes'])}"
    if card.get("holders") is None:
        return [f"{label}: {card['name']}, {use}, holders unknown"]
    holders = [f"  process {pid} ({_owner(pid)}) holds {_size(held)}" for pid, held in card["holders"]]
    return [f"{label}: {card['name']}, {use}", *holders]


def _owner(pid: int) -> str:
    try:
        process = psutil.Process(pid)
        return f"{process.name()}, user {process.username()}"
    except psutil.Error:
        return "not visible from here"


def _size(count: int | None) -> str:
    return "an unknown amount" if count is None else format_bytes(count)
