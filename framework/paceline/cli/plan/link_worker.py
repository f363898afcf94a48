"""Runs one of the two ranks that time syncs: torchrun -m THIS_MODULE FOLDER DEVICE BYTES TENSORS."""

import faulthandler
import json
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from paceline.cli.plan.measurement import LINK_FILE, LINK_TIMEOUT_S, TIMED_RULES, LinkSeconds
from paceline.config import Config
from paceline.distributed.launch import Launch
from paceline.memory.monitor import EARLY_BATCHES
from paceline.run import Run
from paceline.sync.rules import rules_by_name

_SYNCS = 5


def time_syncs(folder: Path, device: str, size_bytes: int, tensors: int) -> None:
    """Time each rule on each transport with a dummy model. Rank 0 writes the seconds into `folder`."""
    launch = Launch.read()
    store = dist.FileStore(str(folder / "store"), launch.size)
    dist.init_process_group("gloo", store=store, rank=launch.rank, world_size=launch.size)
    model = nn.ParameterList(torch.ones(max(1, size_bytes // 4 // tensors)) for _ in range(tensors))
    seconds: LinkSeconds = {}
    for transport in ("auto", "collective") if device == "cpu" else ("auto",):
        for name in TIMED_RULES:
            # Under sync=gradient the period is that of the buffers, which cost little.
            rule = rules_by_name()[name](every=1000 if name == "gradient" else 1, transport=transport)
            with Run(Config(run_dir=folder / f"{transport}-{name}", device=device, sync=rule)) as run:
                seconds.setdefault(transport, {})[name] = _step_seconds(run, model, name == "gradient")
    if launch.rank == 0:
        (folder / LINK_FILE).write_text(json.dumps(seconds))
    dist.destroy_process_group()


def _step_seconds(run: Run, model: nn.Module, syncs_gradients: bool) -> float:
    """Return the median seconds of a step that only syncs.

    Whole steps are timed, since ranks also coordinate and keep records at each sync.
    """
    optimizer = torch.optim.SGD(model.to(run.device).parameters(), lr=0.0)
    run.attach(model, optimizer)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter) if syncs_gradients else None
    seconds, ended_s = [], time.perf_counter()
    for _ in run.batches(torch.zeros(1) for _ in range(EARLY_BATCHES + 1 + _SYNCS)):
        if syncs_gradients:
            run.sync_gradients(optimizer)
        if run.device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - ended_s)
        # Memory is watched closely, and slowly, until the optimizer has stepped.
        if run.steps < EARLY_BATCHES:
            optimizer.step()
        ended_s = time.perf_counter()
    return statistics.median(seconds[-_SYNCS:])


if __name__ == "__main__":
    # Ends a stuck rank even if the plan has been killed.
    faulthandler.dump_traceback_later(2 * LINK_TIMEOUT_S, exit=True)
    time_syncs(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
