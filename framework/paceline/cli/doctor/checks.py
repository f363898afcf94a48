"""Turns facts about the machine into verdicts, with advice."""

import importlib.metadata
import os
import platform
import re
import shutil
from collections.abc import Callable

from paceline.cli.doctor.gpus import gpus
from paceline.cli.doctor.machine import Machine
from paceline.cli.doctor.verdict import INSTALL_TORCH, Verdict
from paceline.settings import GiB, format_bytes

SHARED_MEMORY, LEAST_SHARED_BYTES = "/dev/shm", GiB
LEAST_TORCH = (2, 11)
_PACKAGES = (
    "highspy",
    "hydra-core",
    "jinja2",
    "numpy",
    "nvidia-ml-py",
    "psutil",
    "pyyaml",
    "rich",
    "safetensors",
    "xxhash",
)
_NEEDS_TORCH = Verdict("note", "Not checked, because torch does not load.")


def versions(machine: Machine) -> Verdict:
    found = {name: _version(name) for name in (*_PACKAGES, "tensorboard")}
    summary = f"paceline {_version('paceline')}, Python {platform.python_version()}, {platform.platform()}"
    details = [", ".join(f"{name} {version}" for name, version in found.items() if version)]
    if missing := [name for name in _PACKAGES if not found[name]]:
        details.append(f"Missing: {', '.join(missing)}")
        return Verdict("FAIL", summary, f"Run `pip install {' '.join(missing)}`.", details)
    return Verdict("ok", summary, details=details)


def torch(machine: Machine) -> Verdict:
    facts = machine.torch
    if "error" in facts:
        return Verdict("FAIL", f"torch does not load: {facts['error']}", INSTALL_TORCH)
    summary = f"{facts['version']}, built " + (
        f"for CUDA {facts['cuda']}" if facts["cuda"] else "without CUDA"
    )
    if tuple(map(int, re.findall(r"\d+", facts["version"])[:2])) < LEAST_TORCH:
        least = ".".join(map(str, LEAST_TORCH))
        return Verdict(
            "FAIL", summary, f"Paceline needs {least} or later. Run `pip install --upgrade torch`."
        )
    if not facts["distributed"]:
        return Verdict("FAIL", f"{summary}, and lacks torch.distributed", INSTALL_TORCH)
    return Verdict("ok", summary)


def nvml(machine: Machine) -> Verdict:
    facts = machine.nvml
    if "error" not in facts:
        return Verdict("ok", f"driver {facts['driver'] or 'of unknown version'}, up to CUDA {facts['cuda']}")
    summary = f"NVML does not load: {facts['error']}"
    if "pynvml" in facts["error"]:
        return Verdict("FAIL", summary, "Run `pip install --force-reinstall nvidia-ml-py`.")
    return Verdict(
        "FAIL" if machine.gpus else "note",
        summary,
        "Only GPUs need it: without it, a process's memory on a GPU is unknown. It comes with NVIDIA's "
        "driver, so see that `nvidia-smi` works, and reboot if the driver was just upgraded. In a "
        "container, add `utility` to NVIDIA_DRIVER_CAPABILITIES.",
    )


def nccl(machine: Machine) -> Verdict:
    if "error" in machine.torch:
        return _NEEDS_TORCH
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("NCCL_")]
    if machine.torch["nccl"]:
        return Verdict("ok", machine.torch["nccl"], details=settings)
    if not machine.gpus:
        return Verdict("note", "This torch has no NCCL, which only GPUs need.")
    return Verdict("FAIL", "This torch has no NCCL.", "Install a CUDA build on Linux, or set backend=gloo.")


def shared_memory(machine: Machine) -> Verdict:
    advice = (
        "NCCL, DataLoader workers and CPU ranks pass data through it. Start a container with --shm-size=1g "
        f"or more; in Kubernetes, mount an emptyDir with `medium: Memory` at {SHARED_MEMORY}."
    )
    try:
        usage = shutil.disk_usage(SHARED_MEMORY)
    except OSError as error:
        return Verdict("note", f"{SHARED_MEMORY} cannot be read: {error.strerror}", advice)
    summary = f"{SHARED_MEMORY} has {format_bytes(usage.free)} free of {format_bytes(usage.total)}"
    if not os.access(SHARED_MEMORY, os.W_OK):
        summary, advice = f"{summary}, but is not writable", f"Run `chmod 1777 {SHARED_MEMORY}` as root."
    elif usage.total >= LEAST_SHARED_BYTES:
        if usage.free >= LEAST_SHARED_BYTES // 2:
            return Verdict("ok", summary)
        advice = f"Delete what ended jobs left in {SHARED_MEMORY}, or enlarge it."
    # CPU ranks fall back on gloo, but NCCL may stop with an error.
    return Verdict("FAIL" if len(machine.gpus) > 1 else "note", summary, advice)


def collectives(machine: Machine) -> Verdict:
    if "error" in machine.torch:
        return _NEEDS_TORCH
    test = machine.self_test
    ranks = f"{len(test.ranks)} rank{'s' * (len(test.ranks) > 1)} over {test.backend}"
    if test.problem is None:
        return Verdict("ok", f"{ranks}: all_reduce, broadcast and all_gather gave the right values")
    if not any(test.ranks):
        advice = "No rank started. See that `python -m torch.distributed.run --help` works, and is quick."
    elif any("out of memory" in line for line in test.evidence):
        advice = "A GPU is full. Free it, or leave it out of CUDA_VISIBLE_DEVICES."
    elif test.backend == "nccl":
        advice = (
            "Run it again with NCCL_P2P_DISABLE=1: if it then passes, IOMMU or PCIe ACS blocks traffic "
            "between the GPUs. If NCCL_SHM_DISABLE=1 helps, enlarge /dev/shm. "
            "backend=gloo trains without NCCL."
        )
    else:
        advice = "See that the loopback interface is up (`ip link show lo`), and that no firewall blocks it."
    return Verdict("FAIL", f"{ranks}: torchrun {test.problem}", advice, test.evidence)


def process_memory(machine: Machine) -> Verdict:
    """NVML can be judged only by a process that is known to hold a GPU, so the self-test's ranks ask it."""
    if not machine.gpus or "error" in machine.nvml:
        return Verdict("note", "Not checked, because it needs a GPU and NVML.")
    listings = {rank["listing"] for rank in machine.self_test.ranks if "listing" in rank}
    if not listings:
        return Verdict("note", "Not checked, because no rank of the self-test opened its GPU.")
    if "unmeasured" in listings:
        return Verdict(
            "note",
            "NVML gives no figure for a process, as under WSL and in some containers.",
            "Paceline uses the growth of the whole GPU's use instead, so start one job at a time.",
        )
    if "other_id" in listings:
        return Verdict(
            "note",
            "NVML lists processes by ids from outside this container.",
            "Paceline infers which one is its own. For certainty, start the container with --pid=host.",
        )
    return Verdict("ok", "NVML gives each process's figure")


CHECKS: dict[str, Callable[[Machine], Verdict]] = {
    "Versions": versions,
    "torch": torch,
    "NVML": nvml,
    "GPUs": gpus,
    "NCCL": nccl,
    "Shared memory": shared_memory,
    "Collectives": collectives,
    "Process memory": process_memory,
}


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
