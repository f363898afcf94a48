"""Schedulers that the script steps on top of run.step."""

import pickle

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedules

import toy
from resuming import assert_all_resume_exactly, from_each_checkpoint

KINDS = {
    "step": lambda o: schedules.StepLR(o, 2, gamma=0.5),
    "cycle": lambda o: schedules.OneCycleLR(o, 0.1, total_steps=20),
    "chained": lambda o: schedules.ChainedScheduler([schedules.LinearLR(o), schedules.ExponentialLR(o, 0.9)]),
    "sequential": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o), schedules.ExponentialLR(o, 0.9)], [2]
    ),
    "slow": lambda o: schedules.StepLR(o, 5),
}
pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rates_of(run, kind, when):
    """The rate and momentum of each optimizer step. Without a run, in plain torch."""
    model, rates = nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler, group = KINDS[kind](optimizer), optimizer.param_groups[0]
    optimizer.register_step_pre_hook(lambda *_: rates.append((group["lr"], group["momentum"])))
    if run:
        run.attach(model, optimizer, scheduler=scheduler)

    def at(place):
        if place == when:
            scheduler.step()

    at("once")
    for epoch in run.epochs(3) if run else range(3):
        at("epoch start")
        for number, batch in enumerate((run.batches if run else iter)(iter(torch.ones(4, 1, 1)))):
            if when == "skips" and number == 2:
                scheduler.step()
                continue
            at("batch start")
            if run and not (when == "own loop" and epoch):
                run.step(lambda x: model(x).sum(), batch)
            else:
                optimizer.step()
                if when in ("once", "skips", "own loop"):
                    scheduler.step()
            at("batch end")
        at("epoch end")
    pickle.dumps(scheduler.state_dict())
    return rates


def beside_plain_torch(kind, when):
    with toy.new_run(device="cpu") as run:
        ours = rates_of(run, kind, when)
    return ours, rates_of(None, kind, when), [each.message for each in run._runtime.worker.findings.all()]


@pytest.mark.parametrize("kind", ["step", "cycle", "chained", "sequential"])
@pytest.mark.parametrize("when", ["batch start", "batch end", "once", "skips", "own loop"])
def test_a_scheduler_that_is_stepped_for_each_batch_gives_the_plain_rates(kind, when):
    ours, plain, warnings = beside_plain_torch(kind, when)
    assert ours == plain and warnings == []


@pytest.mark.parametrize(("kind", "wrong"), [("step", 2), ("cycle", 3), ("sequential", 3), ("slow", 0)])
def test_a_scheduler_that_is_stepped_by_epoch_is_plain_from_the_second(kind, wrong):
    ours, plain, warnings = beside_plain_torch(kind, "epoch end")
    assert ours[4:] == plain[4:] and sum(a != b for a, b in zip(ours, plain, strict=True)) == wrong
    assert [f"so {wrong} steps" in each for each in warnings] == [True] * bool(wrong)
    assert "step" not in vars(schedules.StepLR)


def by_epoch(run):
    model = toy.make_model()
    optimizer = toy.make_optimizer(model)
    warm, decay = schedules.LinearLR(optimizer, total_iters=5), schedules.ExponentialLR(optimizer, 0.5)
    run.attach(model, optimizer, warm_scheduler=warm, scheduler=decay)
    for _ in run.epochs(3):
        decay.step()
        for batch in run.batches(toy.make_data(16)):
            run.step(lambda batch: toy.loss_of(model, batch), batch)
    return {"weights": toy.weights_of(model), "lr": optimizer.param_groups[0]["lr"]}


def test_who_steps_a_scheduler_is_kept_across_a_resume(cpu):
    assert_all_resume_exactly(by_rank := cpu(from_each_checkpoint, 2, by_epoch))
    assert by_rank[0][0]["lr"] == pytest.approx(0.05 / 8)
