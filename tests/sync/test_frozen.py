"""Frozen parameters and equal replicas: what is read and moved for them, and that a change is still seen."""

import pytest
import torch
from torch import nn

import gpusim
import paceline
import resuming
import toy
from paceline.sync.checksums import FrozenChecksums

MiB = 2**20


def _note_reads():
    reads, read = [], FrozenChecksums._read
    FrozenChecksums._read = lambda watch: reads.append(None) or read(watch)
    return reads


def _adapter(run):
    model = nn.ParameterDict({"adapter": torch.zeros(8), "base": torch.zeros(1000)}).to(run.device)
    model["base"].requires_grad_(False)
    run.attach(model, torch.optim.SGD([model["adapter"]], lr=0.1))
    return model, lambda _: model["adapter"].sum()


def _reads_and_waits_by_step(rule):
    reads, readings = _note_reads(), []
    with toy.new_run(sync=rule) as run:
        _, loss_fn = _adapter(run)
        gpusim.stall(True)
        for batch in run.batches(iter(range(12))):
            readings.append((len(reads), gpusim.counters().syncs))
            run.step(loss_fn, batch)
        gpusim.stall(False)
    return [step + 1 for step in range(11) if readings[step + 1] != readings[step]]


@pytest.mark.parametrize("rule", [paceline.Average(every=3), paceline.Diloco(every=3, overlap_steps=2)])
def test_only_the_first_sync_reads_frozen_weights_or_waits(sim, rule):
    assert sim(_reads_and_waits_by_step, 2, rule) == [[3]] * 2


WRITES = {
    "in place": lambda weight, value: weight.detach()[:1].fill_(value),
    "through data": lambda weight, value: weight.data.fill_(value),
    "one element through data": lambda weight, value: weight.data[:1].fill_(value),
}


def _steps_at_which_ranks_agree():
    """The write comes in step 4, and the syncs after steps 1, 3, 5 and 7. Step 8 stands for the end."""
    found = {}
    for name, write in WRITES.items():
        with toy.new_run(run_dir=name, sync=paceline.Average(every=2)) as run:
            (model, loss_fn), seen = _adapter(run), []
            for step in run.batches(iter(range(8))):
                seen.append(model["base"][0].item())
                run.step(loss_fn, step)
                if step == 4:
                    write(model["base"], 1 + 2 * run.rank)
            found[name] = [*seen, model["base"][0].item()].index(2)
    return found


def test_a_late_change_is_averaged_at_the_next_sync_or_else_at_the_end(cpu):
    assert cpu(_steps_at_which_ranks_agree, 2) == [dict(zip(WRITES, (6, 6, 8), strict=True))] * 2


def test_a_late_change_is_averaged_over_nccl(cuda):
    assert cuda(_steps_at_which_ranks_agree, 2) == [dict(zip(WRITES, (6, 8, 8), strict=True))] * 2


def _writes_that_feed_back(run):
    model = nn.ParameterDict({name: torch.ones(100) for name in ("trained", *WRITES)})
    for name in WRITES:
        model[name].requires_grad_(False)
    run.attach(model, torch.optim.SGD([model["trained"]], lr=0.1))
    for step in run.batches(list(range(20)), collate_fn=len):
        run.step(lambda _: (model["trained"] * sum(model[name] for name in WRITES)).square().mean(), step)
        for at, (name, write) in zip((6, 4, 2), WRITES.items(), strict=True):
            if run.steps == at:
                write(model[name], run.rank)
    return {"weights": toy.weights_of(model)}


def test_a_resumed_run_notices_a_change_at_the_same_sync(cpu):
    settings = {"sync": paceline.Average(every=2), "data": paceline.DataConfig(batch_size=1)}
    resuming.assert_all_resume_exactly(
        cpu(resuming.from_each_checkpoint, 2, _writes_that_feed_back, **settings)
    )


def _evaluate(rule, steps, drifts=False):
    """Return the waits in an evaluation, and its score, which is the mean of the weights."""
    with toy.new_run(run_dir=f"{rule.name}{steps}{drifts}", sync=rule) as run:
        model = nn.ParameterList(torch.zeros(MiB // 16, device=run.device) for _ in range(40))
        model.register_buffer("count", torch.full((), float(run.rank), device=run.device))
        run.attach(model, torch.optim.SGD(model.parameters(), lr=1.0))
        for step in run.batches(iter(range(steps + 1))):
            if step == steps:
                model[0].data += 2 * run.rank * drifts
                own, before = toy.weights_of(model), gpusim.counters()
                scores = run.evaluate(lambda _: {"mean": model[0].mean()}, iter([0]))
                waits = (gpusim.counters() - before).syncs
                toy.assert_same(own, toy.weights_of(model))
            run.step(lambda _: -2 * run.rank * model[0].sum(), step)
        return waits < 10, scores["mean"]


def _evaluate_each():
    diloco = paceline.Diloco(every=2, outer_lr=1.0, outer_momentum=0.0)
    cases = [(paceline.Gradient(), 3), (paceline.Gradient(), 3, True), (diloco, 2), (diloco, 3)]
    return [_evaluate(*case) for case in cases]


def test_an_evaluation_moves_the_weights_only_where_they_are_not_the_consensus(sim):
    assert sim(_evaluate_each, 2) == [[(True, 3), (False, 4), (True, 2), (False, 2)]] * 2
