"""Runs the doctor's checks, each of which turns facts about the machine into a result with advice."""

import importlib.metadata
import json
import os
import platform
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import psutil

from paceline.cli.doctor.probes import Facts, run_probe
from paceline.processes import run_torchrun, scratch_folder
from paceline.settings import GiB, format_bytes

SHARED_MEMORY, _MIN_SHARED_BYTES = "/dev/shm", GiB
_MIN_TORCH = (2, 11)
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
_INSTALL_TORCH = "Install the build for this machine from https://pytorch.org/get-started/locally/."
_INDENT = " " * 22
TIMEOUT_S = 120.0
WORKER = ["-m", "paceline.cli.doctor.selftest_worker"]
_SHOWN_LINES, _LINE_LENGTH = 6, 300


class SelfTestResult(NamedTuple):
    """How the self-test ended."""

    backend: str
    # Each rank's last report, which is empty if it made none.
    ranks: list[Facts]
    # How torchrun ended, if not well.
    problem: str | None
    error_lines: list[str]


class CheckResult(NamedTuple):
    """What one check found."""

    status: Literal["ok", "note", "FAIL"]
    summary: str
    advice: str = ""
    details: Sequence[str] = ()


_NEEDS_TORCH = CheckResult("note", "Not checked, because torch does not load.")


class Machine:
    """The facts that the checks share, each gathered on first use."""

    @cached_property
    def torch(self) -> Facts:
        return run_probe("torch")

    @cached_property
    def nvml(self) -> Facts:
        return run_probe("nvml", *(gpu["uuid"] for gpu in self.gpus))

    @property
    def gpus(self) -> list[Facts]:
        """The GPUs that torch can use."""
        return list(self.torch.get("gpus", []))

    @cached_property
    def self_test(self) -> SelfTestResult:
        return run_self_test("nccl", len(self.gpus)) if self.gpus else run_self_test("gloo", 2)


def run_doctor() -> int:
    """Print each check as it ends, and return the exit code: 1 if any failed."""
    machine = Machine()
    statuses = []
    for title, check in CHECKS.items():
        result = _run_check(check, machine)
        statuses.append(result.status)
        _print_line(f"{result.status:<6}{title}".ljust(len(_INDENT)) + result.summary)
        for line in result.details:
            _print_line(f"{_INDENT}  {line}")
        if result.advice:
            _print_line(f"{_INDENT}Advice: {result.advice}")
    print(f"\n{statuses.count('ok')} ok, {statuses.count('note')} noted, {statuses.count('FAIL')} failed.")
    return int("FAIL" in statuses)


def _run_check(check: Callable[[Machine], CheckResult], machine: Machine) -> CheckResult:
    """Run a check. An error in it is a failure, and stops no other check."""
    try:
        return check(machine)
    except Exception as error:
        return CheckResult(
            "FAIL",
            f"The check itself stopped: {type(error).__name__}: {error}",
            "If that names nothing you can mend, report it as a bug in Paceline, with this output.",
        )


def _print_line(line: str) -> None:
    # Other users choose their processes' names, which must not steer this terminal.
    text = "".join(character if character.isprintable() else " " for character in line)
    encoding = sys.stdout.encoding or "ascii"
    print(text.encode(encoding, "replace").decode(encoding), flush=True)


def check_versions(machine: Machine) -> CheckResult:
    found = {name: _version(name) for name in (*_PACKAGES, "tensorboard")}
    system = f"{platform.system()} {platform.release()} on {platform.machine()}"
    summary = f"paceline {_version('paceline')}, Python {platform.python_version()}, {system}"
    details = [", ".join(f"{name} {version}" for name, version in found.items() if version)]
    if missing := [name for name in _PACKAGES if not found[name]]:
        details.append(f"Missing: {', '.join(missing)}")
        return CheckResult("FAIL", summary, f"Run `pip install {' '.join(missing)}`.", details)
    return CheckResult("ok", summary, details=details)


def check_torch(machine: Machine) -> CheckResult:
    facts = machine.torch
    if "error" in facts:
        return CheckResult("FAIL", f"torch does not load: {facts['error']}", _INSTALL_TORCH)
    summary = f"{facts['version']}, built " + (
        f"for CUDA {facts['cuda']}" if facts["cuda"] else "without CUDA"
    )
    if tuple(map(int, re.findall(r"\d+", facts["version"])[:2])) < _MIN_TORCH:
        least = ".".join(map(str, _MIN_TORCH))
        return CheckResult(
            "FAIL", summary, f"Paceline needs {least} or later. Run `pip install --upgrade torch`."
        )
    if not facts["distributed"]:
        return CheckResult("FAIL", f"{summary}, and lacks torch.distributed", _INSTALL_TORCH)
    return CheckResult("ok", summary)


def check_nvml(machine: Machine) -> CheckResult:
    facts = machine.nvml
    if "error" not in facts:
        return CheckResult(
            "ok", f"driver {facts['driver'] or 'of unknown version'}, up to CUDA {facts['cuda']}"
        )
    summary = f"NVML does not load: {facts['error']}"
    if "pynvml" in facts["error"]:
        return CheckResult("FAIL", summary, "Run `pip install --force-reinstall nvidia-ml-py`.")
    return CheckResult(
        "FAIL" if machine.gpus else "note",
        summary,
        "Only GPUs need it: without it, a process's memory on a GPU is unknown. It comes with NVIDIA's "
        "driver, so see that `nvidia-smi` works, and reboot if the driver was just upgraded. In a "
        "container, add `utility` to NVIDIA_DRIVER_CAPABILITIES.",
    )


def check_gpus(machine: Machine) -> CheckResult:
    """List the GPUs, and the processes that hold them."""
    cards = machine.nvml.get("gpus", [])
    if not machine.gpus:
        return _without_gpus(machine, cards)
    cards = cards or [{}] * len(machine.gpus)
    details = []
    for index, (gpu, card) in enumerate(zip(machine.gpus, cards, strict=True)):
        details += _describe_gpu(f"cuda:{index}", card | gpu)
    summary = f"torch can use {len(cards)}"
    if held := [f"cuda:{index}" for index, card in enumerate(cards) if card.get("holders")]:
        return CheckResult(
            "note",
            f"{summary}, but other processes hold {', '.join(held)}",
            "Choose free GPUs with CUDA_VISIBLE_DEVICES, or share these with memory.limit and "
            "memory.preallocate.",
            details,
        )
    return CheckResult("ok", summary, details=details)


def check_nccl(machine: Machine) -> CheckResult:
    if "error" in machine.torch:
        return _NEEDS_TORCH
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("NCCL_")]
    if machine.torch["nccl"]:
        return CheckResult("ok", machine.torch["nccl"], details=settings)
    if not machine.gpus:
        return CheckResult("note", "This torch has no NCCL, which only GPUs need.")
    return CheckResult(
        "FAIL", "This torch has no NCCL.", "Install a CUDA build on Linux, or set backend=gloo."
    )


def check_shared_memory(machine: Machine) -> CheckResult:
    advice = (
        "NCCL, DataLoader workers and CPU ranks pass data through it. Start a container with --shm-size=1g "
        f"or more; in Kubernetes, mount an emptyDir with `medium: Memory` at {SHARED_MEMORY}."
    )
    try:
        usage = shutil.disk_usage(SHARED_MEMORY)
    except OSError as error:
        return CheckResult("note", f"{SHARED_MEMORY} cannot be read: {error.strerror}", advice)
    summary = f"{SHARED_MEMORY} has {format_bytes(usage.free)} free of {format_bytes(usage.total)}"
    if not os.access(SHARED_MEMORY, os.W_OK):
        summary, advice = f"{summary}, but is not writable", f"Run `chmod 1777 {SHARED_MEMORY}` as root."
    elif usage.total >= _MIN_SHARED_BYTES:
        if usage.free >= _MIN_SHARED_BYTES // 2:
            return CheckResult("ok", summary)
        advice = f"Delete what ended jobs left in {SHARED_MEMORY}, or enlarge it."
    # CPU ranks fall back on gloo, but NCCL may stop with an error.
    return CheckResult("FAIL" if len(machine.gpus) > 1 else "note", summary, advice)


def check_collectives(machine: Machine) -> CheckResult:
    if "error" in machine.torch:
        return _NEEDS_TORCH
    test = machine.self_test
    ranks = f"{len(test.ranks)} rank{'s' * (len(test.ranks) > 1)} over {test.backend}"
    if test.problem is None:
        return CheckResult("ok", f"{ranks}: all_reduce, broadcast and all_gather gave the right values")
    if not any(test.ranks):
        advice = "No rank started. See that `python -m torch.distributed.run --help` works, and is quick."
    elif any("out of memory" in line for line in test.error_lines):
        advice = "A GPU is full. Free it, or leave it out of CUDA_VISIBLE_DEVICES."
    elif test.backend == "nccl":
        advice = (
            "Run it again with NCCL_P2P_DISABLE=1: if it then passes, IOMMU or PCIe ACS blocks traffic "
            "between the GPUs. If NCCL_SHM_DISABLE=1 helps, enlarge /dev/shm. "
            "backend=gloo trains without NCCL."
        )
    else:
        advice = "See that the loopback interface is up (`ip link show lo`), and that no firewall blocks it."
    return CheckResult("FAIL", f"{ranks}: torchrun {test.problem}", advice, test.error_lines)


def check_process_memory(machine: Machine) -> CheckResult:
    """Check that NVML reports each process's memory.

    Only a process that is known to hold a GPU can tell, so the self-test's ranks ask it.
    """
    if not machine.gpus or "error" in machine.nvml:
        return CheckResult("note", "Not checked, because it needs a GPU and NVML.")
    listings = {rank["listing"] for rank in machine.self_test.ranks if "listing" in rank}
    if not listings:
        return CheckResult("note", "Not checked, because no rank of the self-test opened its GPU.")
    if "unmeasured" in listings:
        return CheckResult(
            "note",
            "NVML gives no figure for a process, as under WSL and in some containers.",
            "Paceline uses the growth of the whole GPU's use instead, so start one job at a time.",
        )
    if "other_id" in listings:
        return CheckResult(
            "note",
            "NVML lists processes by ids from outside this container.",
            "Paceline infers which one is its own. For certainty, start the container with --pid=host.",
        )
    return CheckResult("ok", "NVML gives each process's figure")


CHECKS: dict[str, Callable[[Machine], CheckResult]] = {
    "Versions": check_versions,
    "torch": check_torch,
    "NVML": check_nvml,
    "GPUs": check_gpus,
    "NCCL": check_nccl,
    "Shared memory": check_shared_memory,
    "Collectives": check_collectives,
    "Process memory": check_process_memory,
}


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _without_gpus(machine: Machine, cards: list[Facts]) -> CheckResult:
    details = [line for index, card in enumerate(cards) for line in _describe_gpu(f"GPU {index}", card)]
    details += machine.torch.get("warnings", [])
    if "error" in machine.torch:
        return CheckResult("note", f"NVML lists {len(cards)}, but torch does not load", details=details)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        advice = f"CUDA_VISIBLE_DEVICES={visible!r} hides any that there are. Unset it to use them."
    elif not cards:
        advice = "If this machine has one, install NVIDIA's driver, or start the container with --gpus all."
    else:
        built = f"is for CUDA {machine.torch['cuda']}" if machine.torch["cuda"] else "has no CUDA"
        advice = (
            f"This torch {built}, and the driver runs up to CUDA {machine.nvml['cuda']}. {_INSTALL_TORCH}"
        )
        return CheckResult("FAIL", f"The driver has {len(cards)}, but torch can use none", advice, details)
    return CheckResult("note", "torch finds none, so training runs on the CPU", advice, details)


def _describe_gpu(label: str, card: Facts) -> list[str]:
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


def run_self_test(backend: str, size: int) -> SelfTestResult:
    with scratch_folder() as scratch:
        result = run_torchrun([*WORKER, backend, str(scratch), str(TIMEOUT_S)], size, scratch, TIMEOUT_S)
        files = [scratch / f"rank{rank}.json" for rank in range(size)]
        ranks: list[Facts] = [json.loads(file.read_text()) if file.exists() else {} for file in files]
    if result.exit_code == 0 and all(rank.get("stage") == "done" for rank in ranks):
        return SelfTestResult(backend, ranks, None, [])
    return SelfTestResult(backend, ranks, result.describe(), _error_lines(ranks, result.output))


def _error_lines(ranks: list[Facts], output: str) -> list[str]:
    """Pick the few lines that best explain a failure."""
    # A rank's own error is likelier to be the cause than another's silence.
    lines = [f"rank {rank}: {report['error']}" for rank, report in enumerate(ranks) if "error" in report]
    if not lines:
        stages = enumerate(report.get("stage", "start-up") for report in ranks)
        lines = [f"rank {rank} stopped in {stage}" for rank, stage in stages if stage != "done"]
    marks = ("NCCL WARN", "Fatal Python") if any(ranks) else ("Error", "Fatal Python")
    printed = [line.strip() for line in output.splitlines() if any(mark in line for mark in marks)]
    return [
        line[:_LINE_LENGTH] for line in lines[:_SHOWN_LINES] + list(dict.fromkeys(printed))[:_SHOWN_LINES]
    ]
