"""What ranks can run on: the CPU, simulated GPUs or real ones."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch

import gpusim
from gpusim.adapt import adapt_torch
from harness.zygote import Zygote

STARTUP = Path(__file__).with_name("startup")
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
TORCHRUN_PREFIXES = ("TORCHELASTIC_", "MASTER_", "GROUP_", "ROLE_")
TORCHRUN_NAMES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
# Tests have fixed budgets and tolerances. So cuBLAS gets the workspaces that it has on the simulator, which
# are a quarter of an H100's, and fp32 is not rounded to TF32.
LIKE_THE_SIMULATOR = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:2:16:8",
    "CUBLASLT_WORKSPACE_SIZE": "1024",
    "NVIDIA_TF32_OVERRIDE": "0",
}
# malloc then asks for huge pages where the system has them, which spares the tests most page faults.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# What takes a rank longer to import than to train with.
LIBRARIES = (
    "datasets",
    "lightning",
    "peft",
    "torchdata.stateful_dataloader",
    "torchvision",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.trainer",
    "trl.trainer.sft_trainer",
)
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
# torch then looks for GPUs without starting CUDA, which a fork could not use.
FORK_SAFE = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
USERS_TUNING = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")


def inherited_environment() -> dict[str, str]:
    """Return this process's environment, less what would tell a rank where it runs or how to allocate."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name not in TORCHRUN_NAMES + USERS_TUNING and not name.startswith((*TORCHRUN_PREFIXES, "GPUSIM_"))
    }
    # Without bytecode, each new process would compile Paceline again.
    kept.pop("PYTHONDONTWRITEBYTECODE", None)
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return _with_startup(kept | ONE_THREAD | HUGE_PAGES | OFFLINE | loopback)


def _with_startup(env: dict[str, str]) -> dict[str, str]:
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, [str(STARTUP), env.get("PYTHONPATH")]))}


class Platform:
    """A kind of device for ranks. One instance lasts for the whole test run, and owns their zygote."""

    simulated = False

    def __init__(self, scratch: Path, has_libraries: bool = False) -> None:
        """With `has_libraries`, the zygote also imports the `LIBRARIES` that are installed."""
        env = self.environment(world=1, scratch=scratch, values=False)
        # Ranks differ in this, so each adapts torch to the simulator after the fork.
        env.pop("GPUSIM_VALUES", None)
        self.zygote = Zygote(env | FORK_SAFE, LIBRARIES) if has_libraries else Zygote(env)

    def environment(self, world: int, scratch: Path, values: bool) -> dict[str, str]:
        """Return the variables for one launch, which may keep state in the empty folder `scratch`."""
        return inherited_environment()

    def require(self, world: int) -> None:
        """Skip the test if `world` ranks cannot each have a device here."""

    def has_devices_for(self, world: int) -> bool:
        return True

    def adapted(self, fn: Callable[..., Any], world: int) -> Callable[..., Any]:
        """Return what a rank calls in the place of `fn`."""
        return fn


class Cpu(Platform):
    """The CPU, with any GPUs hidden."""

    def environment(self, world: int, scratch: Path, values: bool) -> dict[str, str]:
        return inherited_environment() | {"CUDA_VISIBLE_DEVICES": ""}


class RealGpus(Platform):
    """Whatever GPUs pytest itself can see. Under `python tests/gpusim`, that is a rehearsal."""

    def __init__(self, scratch: Path, has_libraries: bool = False) -> None:
        super().__init__(scratch)  # A library may start the real driver, which does not survive a fork.

    def environment(self, world: int, scratch: Path, values: bool) -> dict[str, str]:
        rehearsal = {name: value for name, value in os.environ.items() if name.startswith("GPUSIM_")}
        if "GPUSIM_DIR" in rehearsal:
            rehearsal["GPUSIM_VALUES"] = str(int(values))
        return inherited_environment() | LIKE_THE_SIMULATOR | rehearsal

    def require(self, world: int) -> None:
        if not self.has_devices_for(world):
            pytest.skip(f"needs {world} real GPU(s), found {torch.cuda.device_count()}")

    def has_devices_for(self, world: int) -> bool:
        return world <= torch.cuda.device_count()

    def adapted(self, fn: Callable[..., Any], world: int) -> Callable[..., Any]:
        return partial(_on_real_gpus, fn, not self.has_devices_for(world))


def _on_real_gpus(fn: Callable[..., Any], is_shared: bool, /, *args: Any, **kwargs: Any) -> Any:
    if "GPUSIM_DIR" in os.environ:
        adapt_torch()
    if is_shared:
        from paceline.distributed import device, topology

        topology.choose_backend = lambda _, identities: device.choose_backend("gloo", identities)
    return fn(*args, **kwargs)


class SimulatedGpus(Platform):
    """At least two simulated GPUs, which are new in each launch."""

    simulated = True

    def environment(self, world: int, scratch: Path, values: bool) -> dict[str, str]:
        try:
            simulator = gpusim.environment(scratch, values=values)
        except gpusim.Unavailable as reason:
            if os.environ.get("PACELINE_REQUIRE_SIMULATOR") == "1":
                pytest.fail(f"PACELINE_REQUIRE_SIMULATOR=1, but {reason}", pytrace=False)
            pytest.skip(str(reason))
        env = _with_startup(inherited_environment() | simulator) | {"GPUSIM_DEVICES": str(max(2, world))}
        # An inherited value speaks of the real GPUs.
        env.pop("CUDA_VISIBLE_DEVICES", None)
        return env
