"""`torch.autograd.backward` is wrapped only for a script that calls it itself, and no pass is lost."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import paceline
import toy
from paceline.memory.monitor import MemoryMonitor
from paceline.report.assembly import load_run
from test_findings import MiB, block, findings
from test_timeline import Spike

TORCHS_BACKWARD = torch.autograd.backward


def is_wrapped():
    return torch.autograd.backward is not TORCHS_BACKWARD


class Script:
    """Two networks, each with an optimizer. Each way to take a step is a method, and so is its name."""

    def __init__(self, run, spike=lambda phase: None):
        self.run, self.spike = run, spike
        self.first, self.second = (nn.Linear(4, 4).to(run.device) for _ in range(2))
        self.one, self.two = (torch.optim.SGD(each.parameters()) for each in (self.first, self.second))
        run.attach(nn.ModuleList([self.first, self.second]), self.one, self.two)

    def first_loss(self, batch):
        return self.first(batch).sum()

    def second_loss(self, batch):
        return Spike.apply(self.second(batch), self.spike).sum()

    def run_step(self, batch):
        self.run.step(self.first_loss, batch, self.one)
        self.run.step(self.second_loss, batch, self.two)

    def run_step_with_reentrant_checkpoints(self, batch):
        inputs = batch.clone().requires_grad_()
        self.run.step(lambda _: checkpoint(self.second_loss, inputs, use_reentrant=True), batch, self.two)

    def run_backward(self, batch):
        with self.run.forward():
            loss = self.second_loss(batch)
        self.run.backward(loss, self.two)
        self.two.step()

    def run_backward_for_both_optimizers(self, batch):
        self.run.backward(self.first_loss(batch) + self.second_loss(batch), self.one)
        self.one.step()
        self.two.step()

    def own(self, batch):
        self.second_loss(batch).backward()
        self.two.step()

    def own_then_run_step(self, batch):
        self.own(batch)
        self.run.step(self.first_loss, batch, self.one)

    def own_inside_loss_fn(self, batch):
        self.run.step(
            lambda batch: self.second_loss(batch).backward() or self.first_loss(batch), batch, self.one
        )

    def run_step_then_own_in_run_forward(self, batch):
        self.run.step(self.first_loss, batch, self.one)
        with self.run.forward():
            loss = self.second_loss(batch)
        loss.backward()
        self.two.step()

    def run_step_then_own(self, batch):
        self.run.step(self.first_loss, batch, self.one)
        self.own(batch)

    def run_step_then_own_from_the_second_step(self, batch):
        self.run.step(self.first_loss, batch, self.one)
        if self.run.steps:
            self.own(batch)

    def run_backward_then_own_on_an_earlier_graph(self, batch):
        first_loss, second_loss = self.first_loss(batch), self.second_loss(batch)
        self.run.backward(first_loss, self.one)
        second_loss.backward()
        self.one.step()
        self.two.step()

    def run_backward_then_own_to_accumulate(self, batch):
        if self.run.steps:
            self.second_loss(batch).backward()
        else:
            self.run.backward(self.second_loss(batch), self.two)


def _train(name, phase=None, step=None, **settings):
    """Return whether backward was wrapped after `attach`, in the second network's passes, and at the end."""

    def spike(now):
        wrapped.append(is_wrapped())
        if (now, run.steps) == (phase, step):
            block(run, 16)

    with toy.new_run(sync=paceline.NoSync(), **settings) as run:
        script = Script(run, spike)
        wrapped = [is_wrapped()]
        for _ in run.epochs(2):
            for batch in run.batches(torch.ones(2, 4) for _ in range(3)):
                getattr(script, name)(batch)
    return [*wrapped, is_wrapped()]


def _train_each(names, **settings):
    return {name: _train(name, run_dir=name, **settings) for name in names}


@pytest.mark.parametrize("settings", [{}, {"memory": {"budget": "1GiB"}}], ids=["plain", "budget"])
def test_run_step_and_run_backward_train_with_torchs_own_backward(cpu, settings):
    names = ["run_step", "run_backward", "run_backward_for_both_optimizers"]
    (seen,) = cpu(
        _train_each, 1, names + ["run_step_with_reentrant_checkpoints"] * (not settings), **settings
    )
    for name, (at_attach, _in_first_forward, *later) in seen.items():
        assert len(later) > 10 and not at_attach and not any(later), name


# Each way, and the first step in which its own forward and backward passes are told apart.
SCRIPTS_WITH_OWN_PASSES = {
    "own": 0,
    "own_then_run_step": 0,
    "own_inside_loss_fn": 0,
    "run_step_then_own_in_run_forward": 0,
    "run_step_then_own": 1,
    "run_backward_then_own_on_an_earlier_graph": 1,
    "run_step_then_own_from_the_second_step": 2,
    "run_backward_then_own_to_accumulate": 2,
}


def _peaks_of(cases):
    peaks = []
    for number, case in enumerate(cases):
        at_attach, *_, at_the_end = _train(*case, run_dir=f"run{number}")
        record = load_run(Path(f"run{number}")).memory.ranks[0]
        peaks.append((case[0], record.peak_phase, record.peak_step, at_attach or at_the_end))
    return peaks


def test_a_scripts_own_passes_get_their_phases(cpu):
    cases = [
        (name, phase, step)
        for name, step in SCRIPTS_WITH_OWN_PASSES.items()
        for phase in ("forward", "backward")
    ]
    # These come before the wrapper is back, and are inferred at the optimizer step.
    cases += [("run_step_then_own", "backward", 0), ("run_step_then_own_from_the_second_step", "backward", 1)]
    assert cpu(_peaks_of, 1, cases) == [[(*case, False) for case in cases]]


def _run_out_in_an_unseen_pass():
    with toy.new_run(sync=paceline.NoSync()) as run:
        script = Script(run, lambda phase: phase == "backward" and block(run, 2**30))
        for batch in run.batches([torch.ones(4)]):
            script.run_step_then_own(batch)


def test_running_out_in_a_pass_that_was_not_seen_to_start_names_backward(cpu, tmp_path):
    cpu.outcomes(_run_out_in_an_unseen_pass)
    assert "at step 0, in the backward pass" in findings(tmp_path)["out_of_memory", 0]


def _train_deep(name, budget):
    """Return the weights and the peak of a script whose second network needs recomputing."""
    with toy.new_run(sync=paceline.NoSync(), memory={"budget": budget}, run_dir=f"{name}-{budget}") as run:
        script = Script(run)

        def deep_loss(batch):
            with run.forward():
                hidden = script.second(batch)
                for _ in range(24):
                    hidden = hidden.tanh()
                return hidden.mean()

        script.second_loss = deep_loss
        for batch in run.batches(torch.ones(2**14, 4) for _ in range(4)):
            getattr(script, name)(batch)
    (record,) = json.loads(Path(f"{name}-{budget}/memory.json").read_text())["ranks"]
    return toy.weights_of(script.second), record["peak_allocated_bytes"]


def _train_deep_with_and_without_a_budget(names):
    return [[_train_deep(name, budget) for budget in (None, "4MiB")] for name in names]


def test_a_budget_covers_a_scripts_own_passes(cpu):
    (results,) = cpu(_train_deep_with_and_without_a_budget, 1, ["own", "run_step_then_own"])
    for (plain_weights, plain_bytes), (weights, peak_bytes) in results:
        assert peak_bytes <= 4 * MiB < 6 * MiB < plain_bytes
        toy.assert_same(plain_weights, weights)


@pytest.fixture
def memory():
    monitor = MemoryMonitor(paceline.MemoryConfig(), torch.device("cpu"), rank=0, ranks_on_device=1)
    monitor.attach(nn.Linear(1, 1), [], lambda: 0)
    yield monitor
    monitor.close()


def test_a_backward_hook_surrounds_each_pass_once(memory):
    class Hook:
        def around_backward(self):
            passes.append(is_wrapped())
            return torch.enable_grad()

    passes, weight = [], torch.ones((), requires_grad=True)
    memory.add_backward_hook(Hook())
    memory.begin_step(0)
    checkpoint(torch.sin, weight, use_reentrant=True).backward()
    with memory.backward(loss := weight.sin()):
        loss.backward()
    assert passes == [True, True]


def test_another_librarys_wrapper_stays_in_place(memory, monkeypatch):
    monkeypatch.setattr(torch.autograd, "backward", TORCHS_BACKWARD)
    memory.begin_step(0)
    ours, weight = torch.autograd.backward, torch.ones((), requires_grad=True)
    torch.autograd.backward = theirs = lambda *args, **kwargs: ours(*args, **kwargs)
    with memory.backward(loss := 2 * weight):
        loss.backward()
    memory.close()
    assert torch.autograd.backward is theirs and weight.grad == 2
