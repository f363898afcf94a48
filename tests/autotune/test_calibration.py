"""The predicted peak against a real run, and the model of the allocator against torch's own."""

import contextlib
import itertools
import json
import os
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import paceline
import toy
from paceline.autotune.calibration import AllocatorModel, Calibration
from paceline.memory.tensor_meter import allocator_changes
from paceline.records.schema import read_record

MiB = 2**20


class Net(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.head = kind, nn.Linear(*((512, 4) if kind == "deep lstm" else (64, 512)))
        self.body = {
            "lstm": nn.LSTM(64, 64, batch_first=True),
            "deep lstm": nn.LSTM(64, 512, 2, batch_first=True),
            "conv": nn.Sequential(nn.Conv1d(16, 16, 3, padding=1), nn.BatchNorm1d(16), nn.ReLU()),
        }.get(kind, nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)))

    def forward(self, batch):
        hidden = self.body(batch)[0] if "lstm" in self.kind else self.body(batch)
        if self.kind == "item":
            hidden = hidden / (1 + abs(hidden.max().item()))
        if self.kind == "branches" and len(batch) % 4:
            hidden = hidden.view(-1).view_as(hidden)
        if self.kind == "pairs":
            hidden = hidden.flatten(0, 1)
            return (hidden @ hidden.T).softmax(-1).square().mean()
        return F.log_softmax(self.head(hidden), -1).mean()


def train(kind, size, own_loop=False, micro=None, habit=None, **settings):
    data = {"batch_size": size, "micro_batch_size": micro}
    with toy.new_run(data=data, sync=paceline.NoSync(), **settings) as run:
        model = Net(kind).to(run.device)
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 4) if habit == "schedule" else None
        run.attach(model, optimizer, scheduler=schedule)
        if habit == "statistics first":
            sum(batch.sum() for batch in run.batches(iter([torch.ones(1)])))
        shape = (16, run.batch_size, 64) if habit == "time first" else (run.batch_size, 16, 64)
        for batch in run.batches(torch.ones(shape) for _ in range(4)):
            if own_loop:
                model(batch).backward()
                if run.steps % 2:
                    optimizer.step()
                    optimizer.zero_grad()
            else:
                run.log(loss=run.step(model, batch))


def _calibrate(*arguments, **settings):
    Path("trial").mkdir()
    request = {"purpose": "calibration", "folder": "trial", "parent_pid": os.getppid()}
    os.environ["PACELINE_TRIAL"] = json.dumps(request)
    train(*arguments, **settings)


def compare(launcher, tmp_path, kind, size, **settings):
    """The calibration's method, and the predicted peak as a share of the measured one."""
    launcher.outcomes(_calibrate, 1, kind, 4, **settings)
    calibration = read_record(Calibration, tmp_path / "trial/result.json")
    launcher(train, 1, kind, size, **settings)
    measured = toy.read(tmp_path, "memory.json")["ranks"][0]["peak_allocated_bytes"]
    return calibration.method, calibration.peak_bytes(size, settings.get("micro")) / measured


@pytest.mark.parametrize(
    ("kind", "settings", "method"),
    [
        ("mlp", {}, "fake"),
        ("mlp", {"precision": "bf16"}, "fake"),
        ("mlp", {"own_loop": True}, "fake"),
        ("mlp", {"habit": "schedule"}, "fake"),
        ("mlp", {"habit": "statistics first"}, "fake"),
        ("mlp", {"habit": "time first"}, "fake"),
        ("conv", {}, "fake"),
        ("pairs", {}, "fake"),
        ("item", {}, "lines"),
        ("branches", {}, "aligned"),
    ],
)
def test_the_peak_on_cpu_is_predicted_from_batches_of_two_and_four(cpu, tmp_path, kind, settings, method):
    assert compare(cpu, tmp_path, kind, 160, **settings) == (method, pytest.approx(1, abs=0.02))


def _profile_the_peak(*arguments):
    with torch.profiler.profile(profile_memory=True) as profile:
        train(*arguments)
    return max(itertools.accumulate(allocator_changes(profile)))


def test_the_scratch_space_of_an_lstm_on_cpu_is_predicted(cpu, tmp_path):
    cpu.outcomes(_calibrate, 1, "deep lstm", 4)
    calibration = read_record(Calibration, tmp_path / "trial/result.json")
    (measured,) = cpu(_profile_the_peak, 1, "deep lstm", 160)
    assert (calibration.method, calibration.peak_bytes(160)) == ("lines", pytest.approx(measured, rel=0.02))


@pytest.mark.parametrize("micro", [3, 50])
def test_the_peak_of_a_step_in_micro_batches_is_predicted(cpu, tmp_path, micro):
    assert compare(cpu, tmp_path, "mlp", 160, micro=micro)[1] == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("kind", "precision"), [("mlp", "fp32"), ("mlp", "fp16"), ("lstm", "bf16"), ("item", "bf16")]
)
def test_the_peak_on_a_gpu_is_predicted(cuda, tmp_path, kind, precision):
    ratio = compare(cuda, tmp_path, kind, 4000, precision=precision, values=False)[1]
    assert ratio == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("kind", ["mlp", "item"])
def test_a_gpus_calibration_ends_with_a_step_that_fills_much_of_it(sim, tmp_path, kind):
    (outcome,) = sim.outcomes(_calibrate_and_read_the_peak, 1, kind, values=False)
    assert 0.5 < outcome.value / (8 * 2**30) < 0.8


def _calibrate_and_read_the_peak(kind):
    with contextlib.suppress(SystemExit):
        _calibrate(kind, 4)
    return torch.cuda.memory_reserved()


def _allocate_at_random(seed):
    """After each request: the bytes reserved and whether it was met, by torch and by the model."""
    chance, cap_bytes, held, rows = random.Random(seed), 600 * MiB, [], []
    torch.cuda.set_per_process_memory_fraction((cap_bytes + 1) / torch.cuda.mem_get_info()[1])
    model = AllocatorModel(cap_bytes)
    for _ in range(600):
        if held and chance.random() < 0.45:
            model.free(held.pop(chance.randrange(len(held)))[0])
            continue
        size = int(2 ** chance.uniform(8, 27.5))
        block = model.allocate(size)
        try:
            held.append((block, torch.empty(size, dtype=torch.uint8, device="cuda")))
        except torch.OutOfMemoryError:
            rows.append(((torch.cuda.memory_reserved(), False), (model.reserved_bytes, bool(block))))
        else:
            rows.append(((torch.cuda.memory_reserved(), True), (model.reserved_bytes, bool(block))))
        if rows[-1][0] != rows[-1][1]:
            break
    return rows


@pytest.mark.parametrize("seed", range(4))
def test_the_model_of_the_allocator_reserves_and_refuses_as_torch_does(cuda, seed):
    (rows,) = cuda(_allocate_at_random, 1, seed, values=False)
    real, modelled = zip(*rows, strict=True)
    assert modelled == real and {was_met for _, was_met in real} == {True, False}
