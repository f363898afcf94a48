"""Worker: the training job that the `campaign` suite kills."""

import functools
import mmap
import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import paceline
from paceline.runtime.startup import Runtime
from paceline.runtime.teardown import Teardown
from paceline.sync.engine import SyncEngine
from paceline.sync.strategies.gradient import GradientStrategy
from paceline.train.resume.checkpointer import Checkpointer
from paceline.train.resume.saver import Saver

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
    "saving": [(Saver, "write")],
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


INPUTS, HELD_OUT = torch.randn(800, 64, generator=torch.Generator().manual_seed(0)).split(704)


def in_epochs(run: paceline.Run, epochs: int, source, step, score, open_epoch=lambda epoch: None) -> None:
    for epoch in run.epochs(epochs):
        open_epoch(epoch)
        for index, batch in enumerate(run.batches(source)):
            step(batch["row"] if isinstance(batch, dict) else batch, 1 + index / 100)
        score()


def restarting(run: paceline.Run, epochs: int, source, step, score, open_epoch) -> None:
    batches, steps = run.batches(source), epochs * run.steps_per_epoch(source)
    while run.steps < steps - 1:
        try:
            batch = next(batches)
        except StopIteration:
            batches = run.batches(source)
            batch = next(batches)
        step(batch, 1)
    batches.close()
    score()


def shuffled_stream():
    import datasets

    rows = datasets.Dataset.from_dict({"row": INPUTS.numpy()}).to_iterable_dataset(num_shards=4)
    return rows.shuffle(seed=0, buffer_size=64).with_format("torch")


def stateful_loader():
    import datasets
    from torchdata.stateful_dataloader import StatefulDataLoader

    rows = datasets.Dataset.from_dict({"row": INPUTS.numpy()}).to_iterable_dataset(num_shards=4)
    return StatefulDataLoader(rows.with_format("torch"), 16, num_workers=1)


# The loop and the source of each kind of script.
SCRIPTS = {
    "data set": (in_epochs, lambda: INPUTS),
    "next() on a loader": (restarting, lambda: DataLoader(INPUTS, 16, shuffle=True)),
    "shuffled stream": (in_epochs, shuffled_stream),
    "StatefulDataLoader": (in_epochs, stateful_loader),
}


def main(rule: str, script: str, epochs: int, run_dir: str) -> None:
    config = paceline.Config(
        run_dir=run_dir,
        device="cpu",
        sync=RULES[rule],
        data=paceline.DataConfig(batch_size=16),
        checkpoint=paceline.CheckpointConfig(every=5 if run_dir == "disturbed" else None),
        stop=paceline.StopConfig(metric="held_out"),
    )
    # The first optimizer and `datasets` import for seconds, where a kill tests nothing.
    torch.optim.AdamW([torch.zeros(1)])
    torch.manual_seed(0)
    loop, source = SCRIPTS[script][0], SCRIPTS[script][1]()
    show_phases()
    with paceline.Run(config) as run:
        hidden = [nn.Linear(64, 768), nn.BatchNorm1d(768), nn.Dropout(0.1), nn.Linear(768, 768), nn.Tanh()]
        model = nn.Sequential(*hidden, nn.Linear(768, 64).requires_grad_(False))
        model[0].requires_grad_(False)
        optimizer = torch.optim.AdamW(model[1:5].parameters())
        run.attach(model, optimizer, scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995))

        def loss_of(batch: torch.Tensor) -> torch.Tensor:
            return (model(batch) - batch).square().mean()

        def step(batch: torch.Tensor, factor: float) -> None:
            run.log(loss=run.step(lambda part: factor * loss_of(part), batch))

        def score() -> None:
            run.log(**run.evaluate(lambda batch: {"held_out": loss_of(batch)}, HELD_OUT))

        def open_epoch(epoch: int) -> None:
            if epoch == epochs // 2:
                optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
                model[2].p = 0.2

        loop(run, epochs, source, step, score, open_epoch)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])
