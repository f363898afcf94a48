"""Runs one rank of the self-test: torchrun -m THIS_MODULE BACKEND FOLDER TIMEOUT_S."""

import faulthandler
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from paceline.distributed.launch import Launch
from paceline.errors import PacelineError

# 4 MiB, so that the data takes the path of large messages.
_ELEMENTS = 2**20


class RankProgress:
    """A rank's report, saved at each stage so that it shows where a rank that hangs or dies had got to."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._facts: dict[str, object] = {}

    def save(self, **facts: object) -> None:
        self._facts |= facts
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps(self._facts))
        partial.replace(self._path)


def run_rank(backend: str, folder: Path) -> None:
    launch = Launch.read()
    progress = RankProgress(folder / f"rank{launch.rank}.json")
    try:
        device = torch.device("cpu")
        if backend == "nccl":
            progress.save(stage="opening its GPU")
            torch.cuda.set_device(device := torch.device("cuda", launch.local_rank))
            torch.cuda.mem_get_info(device)
            progress.save(listing=_nvml_listing(device))
        progress.save(stage="connecting")
        dist.init_process_group(
            backend,
            store=dist.FileStore(str(folder / "store"), launch.size),
            rank=launch.rank,
            world_size=launch.size,
            device_id=device if backend == "nccl" else None,
        )
        _check_collectives(launch.rank, launch.size, device, progress)
        progress.save(stage="disconnecting")
        dist.destroy_process_group()
        progress.save(stage="done")
    except Exception as error:
        progress.save(error=f"{type(error).__name__}: {error}")
        raise


def _check_collectives(rank: int, size: int, device: torch.device, progress: RankProgress) -> None:
    progress.save(stage="all_reduce")
    values = torch.full((_ELEMENTS,), rank + 1.0, device=device)
    dist.all_reduce(values)
    _expect("all_reduce", values, size * (size + 1) // 2)

    progress.save(stage="broadcast")
    dist.broadcast(values.fill_(rank + 1), src=size - 1)
    _expect("broadcast", values, size)

    progress.save(stage="all_gather")
    parts = [torch.zeros(1024, device=device) for _ in range(size)]
    dist.all_gather(parts, torch.full_like(parts[0], rank + 1))
    for source, part in enumerate(parts):
        _expect("all_gather", part, source + 1)


def _expect(collective: str, values: torch.Tensor, expected: int) -> None:
    values = values.cpu()
    if len(wrong := values[values != expected]):
        raise PacelineError(f"{collective} gave {wrong[0].item():g} in place of {expected}")


def _nvml_listing(device: torch.device) -> str:
    """Say how NVML lists this process, which is known to hold memory on the device."""
    try:
        from paceline.memory.nvml import Card
    except ImportError:
        return "unmeasured"
    processes = Card(device).processes()
    if processes.get(os.getpid()):
        return "own_id"
    return "other_id" if os.getpid() not in processes and any(processes.values()) else "unmeasured"


if __name__ == "__main__":
    faulthandler.enable()
    # Ends a stuck rank even if the doctor has been killed.
    faulthandler.dump_traceback_later(2 * float(sys.argv[3]), exit=True)
    run_rank(sys.argv[1], Path(sys.argv[2]))
