"""What ranks can run on: the CPU, simulated GPUs or real ones."""

import os
from pathlib import Path

import pytest
import torch

from harness.zygote import Zygote

ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
TORCHRUN_PREFIXES = ("TORCHELASTIC_", "MASTER_", "GROUP_", "ROLE_")
TORCHRUN_NAMES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def inherited_environment() -> dict[str, str]:
    """This process's environment, less anything that would tell a rank where it runs."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name not in TORCHRUN_NAMES and not name.startswith((*TORCHRUN_PREFIXES, "GPUSIM_"))
    }
    return kept | ONE_THREAD | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class Platform:
    """Lasts for the whole test run, and owns the zygote that its ranks are forked from."""

    simulated = False

    def __init__(self, scratch: Path) -> None:
        self.zygote = Zygote(self.environment(world=1, scratch=scratch))

    def environment(self, world: int, scratch: Path) -> dict[str, str]:
        """The variables for one launch, which may keep state in the empty folder `scratch`."""
        return inherited_environment()

    def script_environment(self, world: int, scratch: Path, values: bool) -> dict[str, str]:
        return self.environment(world, scratch)

    def require(self, world: int) -> None:
        """Skip the test if `world` ranks cannot run here."""


class Cpu(Platform):
    def environment(self, world: int, scratch: Path) -> dict[str, str]:
        return inherited_environment() | {"CUDA_VISIBLE_DEVICES": ""}


class RealGpus(Platform):
    def require(self, world: int) -> None:
        found = torch.cuda.device_count()
        if found < world:
            pytest.skip(f"needs {world} real GPU(s), found {found}")


class SimulatedGpus(Platform):
    simulated = True

    def __init__(self, scratch: Path) -> None:
        pytest.skip("the simulated GPU is not available")
