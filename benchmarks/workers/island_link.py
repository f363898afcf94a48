"""Worker: the bytes that leave this node's end of the link in a whole run, as the system counts them."""

import os
from functools import partial

import psutil
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from benchlib.measuring import scratch_run, write_result

WIDTH, LAYERS, STEPS = 1024, 4, 20
RULES = {
    "diloco, every 5": {"name": "diloco", "every": 5},
    "the same, int8 and overlap": {"name": "diloco", "every": 5, "compress": "int8", "overlap_steps": 1},
    "gradient, int8": {"name": "gradient", "compress": "int8"},
}


def sent_bytes() -> int:
    dist.barrier()
    return psutil.net_io_counters(pernic=True)[os.environ["GLOO_SOCKET_IFNAME"]].bytes_sent


def loss_of(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return (model(batch) - batch).square().mean()


def bytes_of_run(sync: dict[str, object], uses_fsdp: bool) -> int:
    before = sent_bytes()
    with scratch_run(device="cpu", sync=sync | {"island_size": "node"}, data={"batch_size": 2}) as run:
        model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
        for module in [*model, model] if uses_fsdp else ():
            fully_shard(module, mesh=run.island_mesh)
        examples = torch.randn(STEPS * 2 * run.world_size, WIDTH)
        run.attach(model, torch.optim.SGD(model.parameters(), lr=1e-3))
        for batch in run.batches(examples):
            run.step(partial(loss_of, model), batch)
    return sent_bytes() - before


def main() -> None:
    dist.init_process_group("gloo")
    kinds = [False, True] if dist.get_world_size() > 2 else [False]
    write_result(
        [{name: bytes_of_run(sync, uses_fsdp) for name, sync in RULES.items()} for uses_fsdp in kinds]
    )


if __name__ == "__main__":
    main()
