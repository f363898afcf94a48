"""A model whose activations outweigh its weights, and ways of training it with and without a budget."""

import json
import re
from typing import NamedTuple

import torch
from torch import nn

import paceline
from paceline.settings import parse_size
from toy import weights_of

WIDTH, EXAMPLES = 64, 2048


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(
            nn.Linear(WIDTH, 2 * WIDTH),
            nn.BatchNorm1d(2 * WIDTH),
            nn.ReLU(inplace=True),
            nn.Dropout(0.1),
            nn.Linear(2 * WIDTH, WIDTH),
        )

    def forward(self, hidden):
        return hidden + self.inner(hidden)


def make_model(depth=6):
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(depth)))


def batches(sizes, rank=0):
    generator = torch.Generator().manual_seed(rank)
    for size in sizes:
        yield torch.randn(size, WIDTH, generator=generator)


def loss_of(model, batch):
    return (model(batch) - batch.sin()).square().mean()


def with_run_step(run, model, optimizer, source):
    return [run.step(lambda batch: loss_of(model, batch), batch) for batch in run.batches(source)]


def with_own_loop(run, model, optimizer, source):
    """It still holds the last outputs and gradients during the next forward pass."""
    losses = []
    for batch in run.batches(source):
        with run.forward():
            outputs = model(batch)
            loss = (outputs - batch.sin()).square().mean()
        optimizer.zero_grad()
        run.scaler.scale(loss).backward()
        run.sync_gradients(optimizer)
        run.scaler.step(optimizer)
        run.scaler.update()
        losses.append(loss.detach())
    return losses


class Result(NamedTuple):
    state: dict
    record: dict
    warnings: list
    largest_peak_bytes: int

    @property
    def peak_bytes(self):
        return self.record["peak_allocated_bytes"]


def train(budget=None, loop=with_run_step, sizes=(EXAMPLES,) * 4, build=make_model, memory=None, **settings):
    """On CPU a meter of the test's own sees every step, where the run's sees the first three."""
    memory = {"budget": f"{int(budget)}B" if isinstance(budget, int | float) else budget, **(memory or {})}
    with (
        paceline.Run(paceline.Config(memory=memory, **settings)) as run,
        paceline.track_memory("cpu") as meter,
    ):
        model = build().to(run.device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        run.attach(model, optimizer)
        losses = loop(run, model, optimizer, batches(sizes, run.rank))
    report = json.loads((run.dir / "memory.json").read_text())
    record = report["ranks"][run.rank]
    if run.device.type == "cpu" and run.world_size == 1:
        record["peak_allocated_bytes"] = max(meter.peak_bytes, record["peak_allocated_bytes"] or 0)
    state = weights_of(model) | {
        "losses": torch.stack(losses).cpu(),
        "random": torch.rand(4, device=run.device).cpu(),
    }
    return Result(
        state,
        record,
        [each["kind"] for each in report["warnings"]],
        max(each["peak_allocated_bytes"] for each in report["ranks"]),
    )


def without_paceline(build, loss_fn, sizes):
    """With no run, and so with no dispatch mode."""
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for batch in batches(sizes):
        optimizer.zero_grad()
        loss_fn(model, batch).backward()
        optimizer.step()
    return weights_of(model)


def beside_plain(share, **options):
    """A plain run, and one with that share of its peak as the budget."""
    plain = train(**options)
    return plain, train(share * plain.largest_peak_bytes, **options)


def refusal(budget, **options):
    """The message, the lowest budget that it names, and its micro-batch if it has one."""
    try:
        train(budget, **options)
    except paceline.ConfigError as error:
        message = str(error)
    lowest = re.search(r"can is memory.budget=(\w+)", message)[1]
    micro = re.search(r"data.micro_batch_size=(\d+)", message)
    return message, int(parse_size("", lowest).amount), micro and int(micro[1])
