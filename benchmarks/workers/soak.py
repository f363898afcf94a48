"""Worker: reads memory, threads and file descriptors over many syncs, checkpoints and evaluations."""

import itertools
import sys

import psutil
import torch

import paceline
from benchlib.measuring import scratch_run, write_result

RULES = {
    "average": paceline.Average(every=1),
    "diloco, collective": paceline.Diloco(every=1, outer_lr=0.1, transport="collective"),
    "async_easgd": paceline.AsyncEasgd(every=1),
}


def main(rule: str, syncs: int) -> None:
    checkpoint, readings, process = paceline.CheckpointConfig(every=100), [], psutil.Process()
    with scratch_run(device="cpu", sync=RULES[rule], checkpoint=checkpoint) as run:
        model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(4)))
        inputs = torch.randn(8, 128)
        run.attach(model, torch.optim.AdamW(model.parameters(), fused=True))

        def loss_of(batch: torch.Tensor) -> torch.Tensor:
            return (model(batch) - torch.randn_like(batch)).square().mean()

        for _ in run.epochs(10):
            for batch in run.batches(itertools.repeat(inputs, syncs // 10)):
                run.log(loss=run.step(loss_of, batch))
            run.evaluate(lambda batch: {"held_out": loss_of(batch)}, inputs)
            readings.append((process.memory_info().rss, process.num_threads(), process.num_fds()))
    write_result(readings)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
