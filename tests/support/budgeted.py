"""A model whose activations outweigh its weights, and ways of training it with and without a budget."""

import json
import re
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn

import paceline
from paceline.recompute.executor import PlanExecutor
from paceline.recompute.values import can_checksum
from paceline.settings import parse_size
from taping import CPU, differences, dropping, everything_after
from toy import weights_of

WIDTH, EXAMPLES = 64, 2048
VARIED = "got another result from the same inputs"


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


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def with_everything_dropped(model, loss_fn, dtype=None, device=CPU):
    """What differs from a plain pass, the ops that were replayed, and those that were found to vary."""
    tape = dropping(1.0, checks=can_checksum(device), device=device)
    policy = tape.policy
    plain, taped = (everything_after(model, loss_fn, each, dtype, device) for each in (None, tape))
    return differences(plain, taped), policy.replayed, policy.varied


class Passes(NamedTuple):
    """For each step: its loss, gradients, buffers and random state, and the ops that it replayed."""

    states: list
    replayed: list
    record: dict
    log: str


def passes(budget_bytes, build, batch, steps=4, **settings):
    """Runs a model that returns its loss. No weight is updated, so one step's rounding stays in that step."""
    states, replayed, replay = [], [], PlanExecutor.replay

    def noted(executor, recipe, call):
        replayed[-1].append(recipe.kind.name)
        return replay(executor, recipe, call)

    memory = {"budget": budget_bytes and f"{int(budget_bytes)}B"}
    config = paceline.Config(memory=memory, sync=paceline.NoSync(), **settings)
    with mock.patch.object(PlanExecutor, "replay", noted), paceline.Run(config) as run:
        torch.manual_seed(0)
        run.attach(model := build().to(run.device))
        for inputs in run.batches(batch for _ in range(steps)):
            replayed.append([])
            model.zero_grad()
            with run.forward():
                loss = model(inputs)
            loss.backward()
            state = {"loss": loss.detach(), "random": torch.rand(4, device=run.device)}
            state |= {f"gradient of {name}": each.grad for name, each in model.named_parameters()}
            states.append(
                {name: each.cpu().clone() for name, each in [*state.items(), *model.named_buffers()]}
            )
    (record,) = json.loads((run.dir / "memory.json").read_text())["ranks"]
    return Passes(states, replayed, record, (run.dir / "rank0.log").read_text())


class Attending(nn.Module):
    """All that it saves is made by attention, so no budget can be met without replaying that."""

    def __init__(self, attend, width, depth):
        super().__init__()
        self.attend, self.depth, self.gain = attend, depth, nn.Parameter(torch.ones(width))

    def forward(self, heads):
        heads = heads * self.gain.to(heads.dtype)
        for _ in range(self.depth):
            heads = self.attend(heads)
        return heads.mean(2).float().square().mean()


class Convolving(nn.Sequential):
    """Half of what it saves is made by convolutions, and half by BatchNorm."""

    def __init__(self, channels, depth):
        super().__init__()
        for _ in range(depth):
            convolution = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
            self.extend([convolution, nn.BatchNorm2d(channels), nn.ReLU(inplace=True)])

    def forward(self, images):
        return super().forward(images).mean((2, 3)).float().square().sum()
