"""Worker: the training job that the `campaign` suite kills."""

import functools
import mmap
import os
import sys
from pathlib import Path

import torch
from torch import nn

import paceline
from paceline.runtime import Runtime
from paceline.sync.engine import SyncEngine
from paceline.sync.strategies.gradient import GradientStrategy
from paceline.teardown import Teardown
from paceline.train.checkpointing import Checkpointer

RULES = {
    "average": paceline.Average(every=3, warmup_steps=4),
    "diloco": paceline.Diloco(every=2, transport="collective"),
    "gradient": paceline.Gradient(),
    "easgd": paceline.Easgd(every=2),
    "downpour": paceline.Downpour(every=3, reduce="mean"),
}
PHASES = {
    "starting": [(Runtime, "start")],
    "resuming": [(Checkpointer, "resume")],
    "syncing": [(SyncEngine, "sync"), (GradientStrategy, "_exchange_after_backward")],
    "saving": [(Checkpointer, "_write")],
    "evaluating": [(paceline.Run, "evaluate")],
    "finishing": [(Teardown, "finish")],
}


def show_phases() -> None:
    """Keep this rank's current phase in a mapped file, which can still be read after it is killed."""
    path = Path(f"phase-{os.getpid()}")
    path.write_bytes(b"training".ljust(16))
    with open(path, "r+b") as file:
        shown = mmap.mmap(file.fileno(), 0)

    def showing(phase: str, method):
        @functools.wraps(method)
        def wrapper(*args, **kwargs):
            before, shown[:] = shown[:], phase.encode().ljust(16)
            try:
                return method(*args, **kwargs)
            finally:
                shown[:] = before

        return wrapper

    for phase, methods in PHASES.items():
        for owner, name in methods:
            setattr(owner, name, showing(phase, getattr(owner, name)))


def main(rule: str, epochs: int, run_dir: str) -> None:
    config = paceline.Config(
        run_dir=run_dir,
        device="cpu",
        sync=RULES[rule],
        data=paceline.DataConfig(batch_size=16),
        checkpoint=paceline.CheckpointConfig(every=5 if run_dir == "disturbed" else None),
        stop=paceline.StopConfig(metric="held_out"),
    )
    # The first optimizer imports for seconds, where a kill tests nothing.
    torch.optim.AdamW([torch.zeros(1)])
    show_phases()
    with paceline.Run(config) as run:
        inputs = torch.randn(800, 64)
        hidden = [nn.Linear(64, 768), nn.BatchNorm1d(768), nn.Dropout(0.1), nn.Linear(768, 768), nn.Tanh()]
        model = nn.Sequential(*hidden, nn.Linear(768, 64))
        optimizer = torch.optim.AdamW(model.parameters())
        run.attach(model, optimizer, scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995))

        def loss_of(batch: torch.Tensor) -> torch.Tensor:
            return (model(batch) - batch).square().mean()

        for _ in run.epochs(epochs):
            for batch in run.batches(inputs[:704]):
                run.log(loss=run.step(loss_of, batch))
            run.log(**run.evaluate(lambda batch: {"held_out": loss_of(batch)}, inputs[704:]))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
