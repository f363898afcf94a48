"""Worker: what a blocking sync and a gradient step ask of the simulated device."""

import sys

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gpusim
import paceline
from benchlib.launching import MiB
from benchlib.measuring import scratch_run, write_result
from paceline.distributed.host_group import HostGroup
from paceline.sync.rules import rules_by_name

TENSORS, ACTIVATIONS = 128, 32
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class TensorsWithActivations(nn.Module):
    """A model of equal tensors, whose loss needs as many bytes of activations as they take."""

    def __init__(self, size_bytes: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        numel, self._size_bytes = size_bytes // TENSORS // dtype.itemsize, size_bytes
        self.weights = nn.ParameterList(
            torch.zeros(numel, dtype=dtype, device=device) for _ in range(TENSORS)
        )

    def forward(self, _):
        nbytes, device = self._size_bytes // ACTIVATIONS, self.weights[0].device
        [torch.empty(nbytes, dtype=torch.uint8, device=device) for _ in range(ACTIVATIONS)]
        return torch.stack([weight[0] for weight in self.weights]).sum()


def attach_model(run: paceline.Run, dtype: str, size_bytes: int) -> nn.Module:
    model = TensorsWithActivations(size_bytes, DTYPES[dtype], run.device)
    run.attach(model, torch.optim.SGD(model.parameters(), lr=0.0))
    return model


def in_a_sync(case: str, size_bytes: int) -> dict[str, int]:
    """Count the second periodic sync. `case` is a rule, a codec and a dtype, such as diloco,int8,bf16."""
    name, compress, dtype = case.split(",")
    rule = rules_by_name()[name](every=2, compress=compress)
    # An asynchronous rule reads its check at once, and kernels that compute nothing would fail it.
    rule.check_finite = not rule.asynchronous
    with scratch_run(device="cuda", sync=rule) as run:
        loss_fn, after_step = attach_model(run, dtype, size_bytes), gpusim.counters()
        for step in run.batches(iter(range(5))):
            if step == 4:
                used, above_bytes = gpusim.counters() - after_step, torch.cuda.max_memory_allocated()
                break
            run.step(loss_fn, step)
            if step == 1:
                step_bytes = torch.cuda.max_memory_allocated()
            after_step = gpusim.counters()
    return {"launches": used.launches, "waits": used.syncs, "above_bytes": above_bytes - step_bytes}


def in_a_step(case: str, size_bytes: int) -> dict[str, int]:
    """Count a steady step, with `run.batches` around it. `case` is `alone`, `ddp` or a codec, and a dtype."""
    kind, dtype = case.split(",")
    rule = paceline.NoSync() if kind in ("alone", "ddp") else paceline.Gradient(every=100, compress=kind)
    gathers, gather = [], HostGroup.all_gather
    HostGroup.all_gather = lambda *arguments: gathers.append(None) or gather(*arguments)
    try:
        with scratch_run(device="cuda", sync=rule, data={"batch_size": 1}) as run:
            loss_fn, readings = attach_model(run, dtype, size_bytes), []
            if kind == "ddp":
                loss_fn = DistributedDataParallel(loss_fn, gradient_as_bucket_view=True)
            for batch in run.batches(torch.zeros(6 * run.world_size)):
                readings.append((gpusim.counters(), len(gathers)))
                gpusim.stall(True)
                run.step(loss_fn, batch)
            gpusim.stall(False)
    finally:
        HostGroup.all_gather = gather
    (before, gathers_before), (after, gathers_after) = readings[-2:]
    used = after - before
    return {
        "launches": used.launches,
        "collectives": used.nccl_launches,
        "waits": used.syncs,
        "gathers": gathers_after - gathers_before,
    }


if __name__ == "__main__":
    count = {"sync": in_a_sync, "step": in_a_step}[sys.argv[1]]
    write_result({case: count(case, 512 * MiB) for case in sys.argv[2:]})
