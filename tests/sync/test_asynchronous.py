"""The asynchronous rules: scripted against the oracle, and running freely."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

import oracle
import paceline
import toy
from test_average import Odd
from test_cuda_path import _gpus_holding_this_process

RULES = [paceline.AsyncEasgd, paceline.AsyncDownpour]
ORDERS = {1: [0] * 5, 2: [0, 0, 1, 0, 0, 1, 1, 0, 0, 0], 3: [2, 0, 0, 2, 0, 2, 2, 0, 2]}


def _await(name):
    deadline = time.monotonic() + 20
    while not Path(name).exists():
        assert time.monotonic() < deadline, f"nobody made {name}"
        time.sleep(0.002)


def _train_in_order(rule, order):
    """A turn lasts until the next batch is drawn, so it includes the iteration's exchange."""

    def in_turns(rank):
        turns = [turn for turn, whose in enumerate(order) if whose == rank]
        for turn, batch in zip(turns, toy.stream(rank, len(turns)), strict=True):
            if turn:
                _await(f"turn{turn - 1}")
            yield batch
            Path(f"turn{turn}").touch()

    with toy.new_run(sync=rule) as run:
        model, loss_fn = toy.attach(run)
        for batch in run.batches(in_turns(run.rank)):
            run.step(loss_fn, batch)
    assert "paceline-centre" not in [thread.name for thread in threading.enumerate()]
    return toy.weights_of(model)


SCRIPTED = [
    (paceline.AsyncEasgd(every=2), {"rule": "easgd"}),
    (paceline.AsyncEasgd(every=2, alpha=0.8, offload=True), {"rule": "easgd", "alpha": 0.8}),
    (paceline.AsyncDownpour(every=2), {"rule": "downpour", "reduce": "sum"}),
    (paceline.AsyncDownpour(every=2, reduce="mean"), {"rule": "downpour", "reduce": "mean"}),
]


def _check_script(launcher, tmp_path, world, rule, keys):
    weights = launcher(_train_in_order, world, rule, ORDERS[world])
    toy.assert_near(weights, oracle.Asynchronous(world, every=2, **keys).train_in_order(ORDERS[world]), 1e-4)
    toy.assert_same(*weights, load_file(tmp_path / "run/model.safetensors"))


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize(("rule", "keys"), SCRIPTED)
def test_scripted_exchanges_equal_the_oracle(cpu, tmp_path, world, rule, keys):
    _check_script(cpu, tmp_path, world, rule, keys)


@pytest.mark.parametrize(("rule", "keys"), SCRIPTED[::2])
def test_scripted_exchanges_equal_the_oracle_on_gpus(cuda, tmp_path, rule, keys):
    _check_script(cuda, tmp_path, 2, rule, keys)


def test_the_centre_opens_no_second_context(sim):
    held = sim(_gpus_holding_this_process, 2, sync=paceline.AsyncEasgd(every=1))
    assert [gpus for gpus, _, _ in held] == [[0], [1]]


def _all_add_at_once():
    with toy.new_run(sync=paceline.AsyncDownpour(every=1)) as run:
        model, expected = Odd("cpu"), Odd("cpu")
        for tensor in [*model.parameters(), *expected.parameters()]:
            tensor.data.zero_()
        run.attach(model)
        for _ in run.batches(iter(range(4))):
            model.drift(1 + run.rank)
        expected.drift(4 * 6)
        return toy.weights_of(model), toy.weights_of(expected)


def test_no_change_is_lost_when_ranks_exchange_at_once(cpu):
    for actual, expected in cpu(_all_add_at_once, 3):
        del actual["ema"], expected["ema"]
        toy.assert_same(expected, actual)


def _learn_freely(rule):
    with toy.new_run(sync=rule(every=2), data=paceline.DataConfig(batch_size=16)) as run:
        model = toy.make_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        data = toy.make_data(800)
        # It raises an error if it is stepped too often.
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.3, total_steps=4 * run.steps_per_epoch(data), cycle_momentum=False
        )
        run.attach(model, optimizer, scheduler=schedule)

        def score(batch):
            return {"accuracy": (model(batch[0]).argmax(1) == batch[1]).float().mean()}

        scores = []
        for _ in run.epochs(4):
            for batch in run.batches(data):
                time.sleep(0.01 * (run.rank == 1))
                run.step(lambda batch: toy.loss_of(model, batch), batch)
                if run.due(7):
                    scores.append(run.evaluate(score, toy.make_data(50, seed=1))["accuracy"])
        final = run.evaluate(score, toy.make_data(300, seed=1))["accuracy"]
        return scores, final, 4 * run.steps_per_epoch(data) - schedule.last_epoch


@pytest.mark.parametrize("rule", RULES)
def test_free_running_ranks_converge_and_are_due_together(cpu, rule):
    results = cpu(_learn_freely, 3, rule)
    scores, final, _ = results[0]
    assert all(result[:2] == (scores, final) for result in results)
    assert len(scores) == 9 and final > 0.85
    assert min(unused_schedule for _, _, unused_schedule in results) == 0


def _draw_while_one_rank_is_held_up(workers):
    with toy.new_run(sync=paceline.AsyncEasgd(every=1), data=paceline.DataConfig(batch_size=4)) as run:
        toy.attach(run)
        numbers = list(range(101))
        source = DataLoader(numbers, 4, shuffle=True, num_workers=workers) if workers else numbers
        seen = []
        for epoch in run.epochs(2):
            seen.append([])
            for batch in run.batches(source):
                seen[-1] += batch.tolist()
                if run.rank == 1:
                    _await(f"most{epoch}")
                elif len(seen[-1]) >= 80:
                    Path(f"most{epoch}").touch()
        return seen


@pytest.mark.parametrize("workers", [0, 1])
def test_a_fast_rank_takes_more_and_each_example_is_used_once(cpu, workers):
    for fast, slow in zip(*cpu(_draw_while_one_rank_is_held_up, 2, workers), strict=True):
        assert sorted(fast + slow) == list(range(101))
        assert len(fast) >= 80


def _fail_on_rank_1(fault):
    with toy.new_run(sync=paceline.AsyncDownpour(every=1)) as run:
        model = nn.Linear(600, 600)
        run.attach(model)
        for _ in run.batches(iter(int, 1)):
            if (run.rank, run.steps) == (1, 3):
                if fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                model.bias.data[0] = torch.nan if fault == "nan" else 1 / 0


@pytest.mark.parametrize(
    ("fault", "phrase"), [("kill", "rank 1"), ("nan", "on rank 1 at step 4"), ("raise", "division by zero")]
)
def test_a_fault_on_one_rank_ends_the_others(cpu, fault, phrase):
    toy.assert_all_fail(cpu.outcomes(_fail_on_rank_1, 3, fault)[::2], phrase)


def _many_short_passes():
    with toy.new_run(sync=paceline.AsyncEasgd(every=1), stop={"max_steps": 12}) as run:
        model = toy.make_model()
        model[0].requires_grad_(False)
        optimizer = toy.make_optimizer(model)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)
        run.attach(model, optimizer, scheduler=schedule)
        evaluations = 0
        for _ in run.epochs(100):
            for batch in run.batches(DataLoader(toy.make_data(24), batch_size=8, num_workers=1)):
                model.requires_grad_(True)
                run.step(lambda batch: toy.loss_of(model, batch), batch)
                if run.due(2):
                    run.evaluate(lambda batch: {"loss": toy.loss_of(model, batch)}, toy.make_data(4))
                    evaluations += 1
        return evaluations, schedule.last_epoch


def test_short_passes_still_fall_due_and_keep_within_the_schedule(cpu, tmp_path):
    first, second = cpu(_many_short_passes, 2)
    assert first[0] == second[0] >= 5 and max(first[1], second[1]) == 12
    assert (tmp_path / "run/rank0.log").read_text().count("unfrozen during this epoch") == 1
