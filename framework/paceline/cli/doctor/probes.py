"""Asks torch or NVML about the machine, in a child process.

The child is `python -m paceline.cli.doctor.probes NAME ANSWER_FILE [UUID...]`.
"""

import contextlib
import json
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paceline.processes import run_python, scratch_folder

# With the key "error" alone, if the library gave no answer.
Facts = dict[str, Any]

_TIMEOUT_S = 120.0


def run_probe(name: str, *arguments: str) -> Facts:
    """Run the probe `torch` or `nvml` in a child process. A crash or a hang becomes an error."""
    with scratch_folder() as scratch:
        file = scratch / "answer.json"
        command = ["-m", "paceline.cli.doctor.probes", name, str(file), *arguments]
        result = run_python(command, scratch, _TIMEOUT_S)
        if file.exists():
            return dict(json.loads(file.read_text()))
    last_line = result.output.strip().splitlines()[-1:]
    return {"error": ": ".join([f"the process that loaded it {result.describe()}", *last_line])}


def probe_torch() -> Facts:
    """Describe torch and its GPUs. No CUDA context is made, so only other processes show on them."""
    import torch
    import torch.distributed as dist

    gpus, nccl = [], None
    # torch explains a missing or outdated driver in a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
                gpu = torch.cuda.get_device_properties(index)
                gpus.append({"name": gpu.name, "uuid": str(gpu.uuid), "total_bytes": gpu.total_memory})
        except Exception as error:
            warnings.warn(str(error), stacklevel=1)
    if dist.is_available() and dist.is_nccl_available():
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return {
        "version": str(torch.__version__),
        "cuda": torch.version.cuda,
        "distributed": dist.is_available(),
        "nccl": nccl,
        "gpus": gpus,
        "warnings": [str(warning.message) for warning in caught],
    }


def probe_nvml(*uuids: str) -> Facts:
    """Describe the GPUs that torch knows by these UUIDs, or without any, all that the driver has."""
    import pynvml

    def attempt(call: Callable[..., Any], *arguments: object) -> Any:
        with contextlib.suppress(pynvml.NVMLError):
            return None if None in arguments else call(*arguments)
        return None

    def describe(handle: object) -> Facts:
        memory = attempt(pynvml.nvmlDeviceGetMemoryInfo, handle)
        listed = attempt(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
        return {
            "name": attempt(pynvml.nvmlDeviceGetName, handle),
            "total_bytes": memory and memory.total,
            "used_bytes": memory and memory.used,
            "holders": listed and [(process.pid, process.usedGpuMemory or None) for process in listed],
        }

    pynvml.nvmlInit()
    by_uuid, by_index = pynvml.nvmlDeviceGetHandleByUUID, pynvml.nvmlDeviceGetHandleByIndex
    handles = [attempt(by_uuid, f"GPU-{uuid}") or attempt(by_uuid, f"MIG-{uuid}") for uuid in uuids]
    handles = handles or [attempt(by_index, index) for index in range(pynvml.nvmlDeviceGetCount())]
    cuda = attempt(pynvml.nvmlSystemGetCudaDriverVersion_v2)
    return {
        "driver": attempt(pynvml.nvmlSystemGetDriverVersion),
        "cuda": cuda and f"{cuda // 1000}.{cuda % 1000 // 10}",
        "gpus": [describe(handle) for handle in handles],
    }


def probe(name: str, *arguments: str) -> Facts:
    """Run a probe in this process."""
    try:
        return probe_torch() if name == "torch" else probe_nvml(*arguments)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(probe(sys.argv[1], *sys.argv[3:])))
