"""A small model and data set, and the plain way to train them under Paceline."""

import json
import runpy
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import paceline


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 3))


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def make_data(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 6, generator=generator)
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def stream(rank, count, epoch=0):
    """A rank's own batches."""
    for index in range(count):
        yield make_data(8, seed=10_000 * epoch + 1000 * rank + index).tensors


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def weights_of(model):
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in model.state_dict().items()}


def new_run(**settings):
    return paceline.Run(paceline.Config(**{"run_dir": "run", "timeout_s": 20} | settings))


def attach(run, **stateful):
    """Ranks start from different weights, which `attach` has to replace with rank 0's."""
    model = make_model(seed=run.rank).to(run.device)
    run.attach(model, make_optimizer(model), **stateful)
    return model, lambda batch: loss_of(model, batch)


def train(counts, epochs=1, **settings):
    """Rank r gets counts[r] batches in each epoch. Returns its final weights."""
    with new_run(**settings) as run:
        model, loss_fn = attach(run)
        for epoch in run.epochs(epochs):
            for batch in run.batches(stream(run.rank, counts[run.rank], epoch)):
                run.step(loss_fn, batch)
        return weights_of(model)


def run_as_main(path, *arguments):
    """A script on a forked rank, which is quicker than a new interpreter. Its trials are real processes."""
    sys.argv = [str(path), *map(str, arguments)]
    sys.orig_argv = [sys.executable, *sys.argv]
    sys.path.insert(0, str(Path(path).parent))
    runpy.run_path(str(path), run_name="__main__")


def read(folder, name, run_dir="run"):
    text = (folder / run_dir / name).read_text()
    return [json.loads(line) for line in text.splitlines()] if name.endswith(".jsonl") else json.loads(text)


def assert_same(first, *others):
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def assert_near(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_all_fail(outcomes, *phrases, within_s=15):
    for outcome in outcomes:
        assert outcome.exit_code == 1, outcome.output
        assert all(phrase in outcome.error for phrase in phrases), outcome.traceback
        assert outcome.seconds < within_s
