"""Stopping early, and what a user's own code does with all ranks."""

import itertools
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import paceline
import toy
from gpu_processes import gpus_of_this_process

RULES = [paceline.Average(every=500), paceline.Gradient(), paceline.NoSync(), paceline.AsyncEasgd(every=3)]


def _train_until_stopped(rule, source, stopper=None, **settings):
    with toy.new_run(sync=rule, data=paceline.DataConfig(batch_size=4), **settings) as run:
        model, loss_fn = toy.attach(run)
        epochs = evaluations = 0
        for _ in run.epochs(1000):
            epochs += 1
            for batch in run.batches(toy.make_data(96) if source == "set" else toy.stream(run.rank, 10**6)):
                time.sleep(0.003 * run.rank)
                if run.due(2):
                    run.evaluate(lambda batch: {"loss": loss_fn(batch)}, toy.make_data(6))
                    evaluations += 1
                run.step(loss_fn, batch)
                if not rule.asynchronous:
                    dist.all_reduce(torch.ones(1))
                if run.rank == stopper and run.steps == 10:
                    run.stop()
        assert run.stopped and not list(run.batches(toy.make_data(96)))
        return run.steps, (epochs, evaluations), toy.weights_of(model)


@pytest.mark.parametrize("source", ["set", "stream"])
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_one_rank_stops_all_amid_evaluations_and_own_collectives(cpu, tmp_path, rule, source):
    steps, counts, weights = zip(*cpu(_train_until_stopped, 3, rule, source, stopper=1), strict=True)
    assert len(set(counts)) == 1
    assert rule.asynchronous or (len(set(steps)) == 1 and 11 <= steps[0] <= 13)
    assert max(steps) < 40
    toy.assert_same(
        *weights[: 1 if rule.name == "none" else None], load_file(tmp_path / "run/model.safetensors")
    )
    assert toy.read(tmp_path, "summary.json")["status"] == "stopped"


@pytest.mark.parametrize("source", ["set", "stream"])
@pytest.mark.parametrize("rule", RULES[::3], ids=lambda rule: rule.name)
def test_max_steps_runs_on_across_epochs(cpu, tmp_path, rule, source):
    steps, counts, _ = zip(*cpu(_train_until_stopped, 2, rule, source, stop={"max_steps": 17}), strict=True)
    assert max(steps) == 17 and (rule.asynchronous or min(steps) == 17)
    assert counts[0] == counts[1]
    assert toy.read(tmp_path, "summary.json")["status"] == "stopped"


def _stop_at(step):
    with toy.new_run() as run:
        toy.attach(run)
        for epoch in run.epochs(5):
            for _ in run.batches(iter(range(4))):
                if run.steps == step:
                    run.stop()
            if step is None and run.rank == run.world_size - 1:
                run.stop()
            last_epoch = epoch
        return last_epoch, run.steps


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize(("step", "expected"), [(5, (1, 6)), (None, (0, 4))])
def test_a_stop_on_all_ranks_or_between_passes_is_exact(cpu, world, step, expected):
    assert cpu(_stop_at, world, step) == [expected] * world


def _loop_past_the_stop():
    with toy.new_run(stop=paceline.StopConfig(max_steps=2)) as run:
        toy.attach(run)
        while run.steps < 5:
            list(run.batches(iter(range(5))))


def test_a_loop_that_ignores_the_stop_does_not_spin_for_ever(cpu):
    toy.assert_all_fail(cpu.outcomes(_loop_past_the_stop, 1), "run.stopped")


def _stop_by_score(scores, inside, **stop):
    with toy.new_run(stop=paceline.StopConfig(**stop), sync=paceline.Average(every=100)) as run:
        model = nn.ParameterList([torch.zeros(1)])
        run.attach(model)
        upcoming = iter(scores)

        def evaluate():
            score = next(upcoming)
            run.evaluate(lambda _: {"other": 0.0}, [0])
            run.evaluate(lambda _: {"score": score}, [0])

        for _ in run.epochs(1 if inside else len(scores)):
            for _ in run.batches(iter(range(len(scores) if inside else 1))):
                model[0].data += 2 * run.rank
                if inside:
                    evaluate()
            if not inside:
                evaluate()
        return run.steps


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_early_stopping_keeps_the_best_consensus_model(cpu, tmp_path, inside, mode, sign):
    scores = [sign * score for score in (torch.nan, 5, 6, 3, 3, torch.nan, 1, 1)]
    assert cpu(_stop_by_score, 2, scores, inside, metric="score", mode=mode, patience=2) == [6, 6]
    assert load_file(tmp_path / "run/best.safetensors")["0"].item() == 4
    assert load_file(tmp_path / "run/model.safetensors")["0"].item() == 6
    summary = toy.read(tmp_path, "summary.json")
    assert (summary["status"], summary["best_score"]) == ("stopped", 3 * sign)


def test_a_metric_that_never_comes_is_named_and_the_model_is_kept(cpu, tmp_path):
    toy.assert_all_fail(cpu.outcomes(_stop_by_score, 2, [1], False, metric="scor"), "Did you mean score?")
    assert (tmp_path / "run/model.safetensors").exists()


def _use_collectives():
    with toy.new_run() as run:
        with run.main_first():
            found = Path("download").exists()
            time.sleep(0.2 * (not found))
            Path("download").touch()
        own = (torch.arange(6.0, device=run.device).view(2, 3) + run.rank).t()[::2]
        before = own.clone()
        ops = ["sum", "mean", "max", dist.ReduceOp.MIN, "prod", dist.ReduceOp.AVG]
        reduced = [run.all_reduce(own, op)[1, 0].item() for op in ops]
        near_overflow = torch.tensor(60_000, dtype=torch.float16, device=run.device)
        numbers = [
            run.all_reduce(run.rank, "mean"),
            run.all_reduce(2**60 + 1),
            run.all_reduce(near_overflow, "mean"),
        ]
        gathered = run.gather({"rank": run.rank, "rows": torch.ones(run.rank * 500, device=run.device)})
        assert torch.equal(own, before) and all(part["rows"].device == run.device for part in gathered)
        gpus = gpus_of_this_process() if run.device.type == "cuda" else [run.rank]
        sizes = [(part["rank"], len(part["rows"])) for part in gathered]
        return found, reduced, [number.item() for number in numbers], sizes, gpus


EXPECTED = [
    (rank > 0, [5, 2.5, 3, 2, 6, 2.5], [0.5, 2**61 + 2, 60_000], [(0, 0), (1, 500)], [rank])
    for rank in (0, 1)
]


def test_all_reduce_gather_and_main_first(cpu):
    assert cpu(_use_collectives, 2) == EXPECTED


def test_collectives_on_gpus_open_no_other_context(cuda):
    results = cuda(_use_collectives, 2)
    assert [result[:4] for result in results] == [result[:4] for result in EXPECTED]
    assert not cuda.simulated or results == EXPECTED


def test_collectives_work_on_one_rank(cpu):
    assert cpu(_use_collectives) == [(False, [2] * 6, [0, 2**60 + 1, 60_000], [(0, 0)], [0])]


def _misuse(how):
    with toy.new_run() as run:
        if how == "shape":
            run.all_reduce(torch.ones(1 + run.rank))
        elif how == "alone" and run.rank == 1:
            run.gather(1)
        elif how == "unpicklable":
            run.gather(itertools.count if run.rank == 0 else lambda: 0)
        elif how == "op":
            run.all_reduce(1, "median")


@pytest.mark.parametrize(
    ("how", "phrase"),
    [
        ("shape", "shape is (1,) on rank 0, but (2,) on rank 1"),
        ("alone", "rank 1 is in run.gather"),
        ("unpicklable", "run.gather cannot send this function"),
        ("op", "sum, mean, max, min, prod"),
    ],
)
def test_a_misused_collective_is_named(cpu, how, phrase):
    toy.assert_all_fail(cpu.outcomes(_misuse, 2, how), phrase)
