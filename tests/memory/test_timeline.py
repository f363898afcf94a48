"""The timeline, the phase of the peak, modules' activations, times, and reports of unfinished runs."""

import copy
import io
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import paceline
import toy
from paceline.memory.cpu import CpuMeter
from paceline.memory.gpu import GpuMeter
from paceline.memory.timeline import MemoryTimeline, Sample
from paceline.records.summary import PHASES
from paceline.report.assembly import load_run
from test_findings import MiB, block, findings


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs, spike):
        context.spike = spike
        spike("forward")
        return inputs.clone()

    @staticmethod
    def backward(context, gradient):
        context.spike("backward")
        return gradient, None


def _spike_in(phase, step, own_loop):
    def spike(now):
        if (now, run.steps) == (phase, step):
            block(run, 100).fill_(1)

    class Spiking(torch.optim.SGD):
        def step(self):
            spike("optimizer")

    with toy.new_run(sync=paceline.Average(every=2, check_finite=False)) as run:
        model = nn.Linear(6, 3).to(run.device)
        run.attach(model, optimizer := Spiking(model.parameters()))

        def loss_fn(batch):
            return Spike.apply(model(batch[0]), spike).sum()

        for batch in run.batches(toy.stream(0, 8)):
            if own_loop:
                loss_fn(batch).backward()
                optimizer.step()
            else:
                run.step(loss_fn, batch)
            if run.steps == step:
                run.evaluate(lambda batch: {"x": spike("evaluation") or 0}, [0])
        return torch.cuda.max_memory_allocated() if run.device.type == "cuda" else None


def _check_spike(tmp_path, phase, step, size="allocated_bytes"):
    run = load_run(tmp_path / "run")
    assert (run.memory.ranks[0].peak_phase, run.memory.ranks[0].peak_step) == (phase, step)
    readings = run.history.timelines[0].readings
    assert {reading.phase for reading in readings} == set(PHASES)
    floor = sorted(getattr(reading, size) or 0 for reading in readings)[len(readings) // 2]
    assert [r[:2] for r in readings if (getattr(r, size) or 0) > floor + 90 * MiB] == [(step, phase)]


@pytest.mark.parametrize("own_loop", [False, True])
@pytest.mark.parametrize("phase", ["forward", "backward", "optimizer", "evaluation"])
def test_a_peak_on_a_gpu_is_placed_without_disturbing_torchs_counter(cuda, tmp_path, phase, own_loop):
    (peak,) = cuda(_spike_in, 1, phase, 6, own_loop, values=False)
    assert peak >= 100 * MiB
    _check_spike(tmp_path, phase, 6)


@pytest.mark.parametrize(("step", "size"), [(2, "allocated_bytes"), (6, "process_bytes")])
@pytest.mark.parametrize("phase", ["backward", "evaluation"])
def test_a_peak_on_cpu_is_placed(cpu, tmp_path, phase, step, size):
    cpu(_spike_in, 1, phase, step, True)
    _check_spike(tmp_path, phase, step, size)


def test_a_million_steps_keep_the_timeline_small_and_its_peak():
    timeline = MemoryTimeline()
    for step in range(0, 10**6, 37):
        for phase in PHASES:
            timeline.add(step, phase, Sample(900 if (step, phase) == (370_000, "sync") else 5, 1000, None))
    readings = timeline.readings()
    assert len(readings) <= 64 * len(PHASES) and readings[-1].step > 950_000
    assert [reading.phase for reading in readings if reading.allocated_bytes == 900] == ["sync"]
    assert (timeline.peak_phase, timeline.peak_step) == ("sync", 370_000)


def _train_a_wide_middle():
    backward = torch.autograd.backward
    with toy.new_run(sync=paceline.NoSync()) as run:
        middle = nn.Sequential(nn.Linear(64, 4096), nn.ReLU(), nn.Linear(4096, 1024), nn.GELU())
        model = nn.ModuleDict({"<b>": middle, "head": nn.Linear(1024, 1)}).to(run.device)
        run.attach(model, torch.optim.SGD(model.parameters()))
        for batch in run.batches(torch.ones(256, 64) for _ in range(3)):
            run.step(lambda batch: model["head"](middle(batch)).sum(), batch)
            torch.save(copy.deepcopy(model), io.BytesIO())
    hooks = torch.nn.modules.module._global_forward_pre_hooks | torch.nn.modules.module._global_forward_hooks
    return torch.autograd.backward is backward and not hooks


def _check_modules(tmp_path):
    modules = toy.read(tmp_path, "memory.json")["ranks"][0]["modules"]
    large = [(m["name"], m["type"], m["activation_bytes"]) for m in modules if m["activation_bytes"] > 4096]
    assert sorted(large) == [("<b>.1", "ReLU", 4 * MiB), ("<b>.2", "Linear", MiB), ("<b>.3", "GELU", MiB)]
    assert large[0][0] == "<b>.1"


def test_modules_are_charged_with_what_they_keep_and_no_hook_remains(cpu, tmp_path):
    assert cpu(_train_a_wide_middle) == [True]
    _check_modules(tmp_path)


def test_modules_on_a_gpu_are_charged_with_what_they_keep(cuda, tmp_path):
    assert cuda(_train_a_wide_middle, values=False) == [True]
    _check_modules(tmp_path)


def _count_compilations():
    graphs = []
    with toy.new_run() as run:
        model, _ = toy.attach(run)
        compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
        for _ in run.epochs(2):
            for batch in run.batches(toy.stream(0, 5)):
                run.step(lambda batch: toy.loss_of(compiled, batch), batch)
    return len(graphs)


def test_monitoring_causes_no_recompilation(cpu):
    assert cpu(_count_compilations) == [1]


def _count_compilations_of_a_whole_step():
    graphs = []
    with toy.new_run() as run:
        model = toy.make_model()
        run.attach(model, optimizer := torch.optim.SGD(model.parameters()))

        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
        def step(batch):
            optimizer.zero_grad()
            toy.loss_of(model, batch).backward()
            optimizer.step()

        return [step(batch) or len(graphs) for batch in run.batches(toy.stream(0, 12))]


def test_a_step_that_is_compiled_whole_settles(cpu):
    (counts,) = cpu(_count_compilations_of_a_whole_step)
    assert counts[1] == counts[-1] > 0


def _train_with_broken(part):
    def broken(*_):
        raise OSError("the meter broke")

    with toy.new_run(sync=paceline.Average(every=2)) as run:
        _, loss_fn = toy.attach(run)
        for meter in (CpuMeter, GpuMeter):
            setattr(meter, part, broken)
        for batch in run.batches(toy.stream(0, 5)):
            run.step(loss_fn, batch)
        return run.steps


@pytest.mark.parametrize("part", ["sample", "tensor_bytes", "warnings", "poll"])
def test_a_failure_in_monitoring_does_not_end_training(cpu, tmp_path, part):
    assert cpu(_train_with_broken, 1, part) == [5]
    assert "the meter broke" in findings(tmp_path)["measurement", 0]


def _log_while_rank_1_dawdles():
    with toy.new_run(sync=paceline.Average(every=1)) as run:
        toy.attach(run)
        for _ in run.batches(torch.ones(4) for _ in range(10)):
            time.sleep(0.05 * run.rank)
            run.log(loss=run.steps + 10 * run.rank, note="text", odd=float("nan"))


def test_curves_are_means_over_ranks_and_waiting_is_told_from_compute(cpu, tmp_path):
    cpu(_log_while_rank_1_dawdles, 2)
    run = load_run(tmp_path / "run")
    assert run.history.curves["loss"] == [(step, step + 5) for step in range(10)]
    assert run.history.latest["loss"] == 14 and not {"note", "odd"} & set(run.history.curves)
    assert run.summary.seconds.waiting >= 0.15 and run.summary.seconds.compute >= 0.25
    assert 0 < max(speed for _, speed in run.history.throughput) <= 2 * 2 * 4 / 0.05
    assert not (tmp_path / "run/live").exists()


def _look_and_be_killed():
    with toy.new_run() as run:
        _, loss_fn = toy.attach(run)
        for batch in run.batches(toy.stream(run.rank, 9)):
            run.step(loss_fn, batch)
            if run.steps == 4:
                run.gather(None)
                Path(f"status{run.rank}").write_text(load_run(run.dir).summary.status)
                run.gather(None)
                os.kill(os.getpid(), signal.SIGKILL)


def test_a_run_that_is_going_or_was_killed_can_be_reported(cpu, tmp_path):
    cpu.outcomes(_look_and_be_killed, 2)
    assert [(tmp_path / f"status{rank}").read_text() for rank in (0, 1)] == ["running"] * 2
    run = load_run(tmp_path / "run")
    assert (run.summary.status, run.summary.world_size) == ("killed", 2) and run.summary.steps >= 3
    assert [record.items["optimizer"] for record in run.memory.ranks] == [run.memory.parameter_bytes] * 2
