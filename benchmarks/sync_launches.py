"""Worker: what one blocking sync of 512 MiB asks of the simulated device, after steps with as many activations."""

import gc
import sys

import torch
from torch import nn

import gpusim
import paceline
from launching import MiB
from measuring import hand_back, scratch_run
from paceline.sync.rule import rules_by_name

MODEL_BYTES = ACTIVATION_BYTES = 512 * MiB
TENSORS, EVERY = 128, 3
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def launches_in_a_sync(rule: paceline.SyncRule, dtype: torch.dtype, model_bytes: int, activation_bytes: int):
    """Count the second periodic sync, and return that with the peaks of a step and of the whole run."""
    with scratch_run(device="cuda", sync=rule) as run:
        numel = model_bytes // TENSORS // dtype.itemsize
        model = nn.ParameterList(torch.zeros(numel, dtype=dtype, device=run.device) for _ in range(TENSORS))
        run.attach(model, torch.optim.SGD(model.parameters(), lr=0.0))

        def loss_fn(_):
            activations = [torch.empty(activation_bytes // 32, dtype=torch.uint8, device=run.device) for _ in range(32)]
            del activations
            return torch.stack([weight[0] for weight in model]).sum()

        after_step = gpusim.counters()
        for step in run.batches(iter(range(2 * rule.every + 1))):
            used, after_step = gpusim.counters() - after_step, None
            run.step(loss_fn, step)
            if step == 1:
                step_bytes = torch.cuda.max_memory_allocated()
            after_step = gpusim.counters()
        return used, torch.cuda.max_memory_allocated() - step_bytes


def main(cases: list[str]) -> None:
    found = {}
    for case in cases:
        name, compress, dtype = case.split(",")
        rule = rules_by_name()[name](every=EVERY, compress=compress, check_finite=not name.startswith("async"))
        used, above = launches_in_a_sync(rule, DTYPES[dtype], MODEL_BYTES, ACTIVATION_BYTES)
        found[case] = {"launches": used.launches, "waits": used.syncs, "above_bytes": above, "res": torch.cuda.max_memory_reserved()>>20}
        if torch.distributed.get_rank() == 0: print(case, found[case], flush=True)
        gc.collect()
    hand_back(found)


if __name__ == "__main__":
    main(sys.argv[1:])
