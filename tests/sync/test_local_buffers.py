"""Buffers that each rank keeps as its own, and the warning of those that should be."""

import pytest
import torch
from torch import nn

import paceline
import resuming
import toy

ROWS = 64


def _ring(buffer, keys, step):
    buffer[4 * step % len(buffer) :][:4] = keys
    return buffer


def _rows(step, count):
    return torch.randperm(ROWS, generator=torch.Generator().manual_seed(0))[count * step % ROWS :][:count]


def _noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


# By name: the first value, and the next one from the buffer, four keys of this rank's, and the step.
SUSPECT = {
    "shifted": (torch.zeros(ROWS, 6), lambda b, keys, _: torch.cat([b, keys])[-ROWS:]),
    "prepended": (_noise(5000, 6), lambda b, keys, _: torch.cat([keys, b])[:5000]),
    "growing": (torch.zeros(0, 6), lambda b, keys, _: torch.cat([b, keys])[-ROWS:]),
    "ring": (torch.zeros(ROWS, 6), _ring),
    "columns": (_noise(6, ROWS), lambda b, keys, step: _ring(b.T, keys, step).T),
    "bank": (_noise(ROWS, 6), lambda b, keys, step: b.index_copy(0, _rows(step, 4), keys)),
    "float_counts": (torch.zeros(6), lambda b, keys, _: b + (keys > 0).sum(0)),
    "tokens": (torch.tensor(0), lambda b, keys, _: b + (keys * 100).abs().sum().long()),
}
HARMLESS = {
    "constant": (_noise(9), lambda b, *_: b),
    "causal": (torch.full((4, 4), -torch.inf).triu(1), lambda b, *_: b),
    "mask": (torch.zeros(4, 6), lambda _, keys, __: (keys > 0).float()),
    "ema": (torch.zeros(6), lambda b, keys, _: b.lerp(keys.mean(0), 0.1)),
    "half_ema": (torch.ones(6).bfloat16(), lambda b, keys, _: b.lerp(keys.var(0).bfloat16(), 0.1)),
    "class_ema": (_noise(ROWS, 6), lambda b, keys, s: b.index_add(0, _rows(s, 4), keys / 10)),
    "new_class_ema": (torch.zeros(ROWS, 6), lambda b, keys, s: b.index_add(0, _rows(s, 4), keys / 10)),
    "maximum": (torch.zeros(6), lambda b, keys, _: b.maximum(keys.amax(0))),
    "steps": (torch.tensor(0), lambda b, *_: b + 1),
    "gathered": (torch.zeros(ROWS, 6), lambda b, _, step: _ring(b, _noise(4, 6) + step, step)),
}


def _train(run, names, steps=5):
    model = toy.make_model().to(run.device)
    for name in names:
        model.register_buffer(name, (SUSPECT | HARMLESS)[name][0].to(run.device, copy=True))
    run.attach(model, toy.make_optimizer(model))
    for batch in run.batches(toy.stream(run.rank, steps)):
        run.step(lambda batch: toy.loss_of(model, batch), batch)
        for name in names:
            setattr(model, name, (SUSPECT | HARMLESS)[name][1](getattr(model, name), batch[0][:4], run.steps))
    return [(each.kind, each.message) for each in run._runtime.worker.findings.all()]


def _warnings(cases):
    results = []
    for number, (rule, names) in enumerate(cases):
        with toy.new_run(run_dir=f"run{number}", sync=rule) as run:
            results.append(_train(run, names))
    return results


def test_queues_and_counts_are_warned_of_and_statistics_are_not(cpu):
    names = [*SUSPECT, *HARMLESS]
    warning = [paceline.Gradient(), paceline.Average(every=1), paceline.AsyncEasgd()]
    quiet = [paceline.Average(local_buffers=[*SUSPECT]), paceline.NoSync()]
    results = cpu(_warnings, 2, [(rule, names) for rule in warning + quiet])[0]
    for ((kind, message),) in results[:3]:
        assert kind == "blended_buffer"
        assert message.endswith(f"sync.local_buffers=[{','.join(sorted(SUSPECT))}].")
    assert results[3:] == [[], []]


def test_a_queue_on_a_gpu_is_warned_of(cuda):
    (((_, message),),), _ = cuda(_warnings, 2, [(paceline.Average(every=2), ["shifted", "ema"])])
    assert message.endswith("sync.local_buffers=[shifted].")


def test_a_pattern_that_matches_nothing_is_warned_of(cpu):
    (((kind, message),),) = cpu(_warnings, 1, [(paceline.Average(local_buffers="rin"), ["ring"])])[0]
    assert kind == "local_buffers"
    assert "Did you mean ring?" in message


def _with_a_queue(run):
    model = nn.ModuleDict({"net": toy.make_model(), "queue": nn.Module()})
    model["queue"].register_buffer("sums", torch.tensor([10.0 * run.rank]))
    model["queue"].register_buffer("count", torch.tensor(2**40 + run.rank))
    queue = model["queue"]
    run.attach(model, toy.make_optimizer(model))

    def score(_):
        return {"sums": queue.sums.add_(1000) - 1000}

    for batch in run.batches(toy.make_data(32)):
        run.step(lambda batch: toy.loss_of(model["net"], batch), batch)
        queue.sums += run.rank + 1
        run.log(**run.evaluate(score, iter([0])))
    return {"own": (queue.sums.item(), queue.count.item() - 2**40)}


def test_local_buffers_stay_local_in_syncs_evaluations_and_checkpoints(cpu):
    rule = paceline.Diloco(every=2, local_buffers=["queue.*"])
    by_rank = cpu(resuming.from_each_checkpoint, 2, _with_a_queue, sync=rule)
    resuming.assert_all_resume_exactly(by_rank)
    assert [undisturbed["own"] for undisturbed, _ in by_rank] == [(4, 0), (18, 1)]


def _resume_with(rule, **settings):
    return resuming.outcome_of(_with_a_queue, sync=rule, checkpoint=resuming.every(1), **settings)["own"]


def test_the_key_may_be_set_on_resuming_and_resharding_keeps_each_ranks_own(cpu):
    cpu(_resume_with, 2, paceline.AsyncEasgd(), stop=paceline.StopConfig(max_steps=1))
    cpu(_resume_with, 2, paceline.AsyncEasgd(local_buffers=["queue.*"]), run_dir="own")
    assert [
        count
        for _, count in cpu(_resume_with, 2, paceline.AsyncEasgd(local_buffers=["*count"]), run_dir="own")
    ] == [0, 1]
    assert [count for _, count in cpu(_resume_with, 2, paceline.AsyncEasgd(local_buffers=["queue.*"]))] == [
        0,
        0,
    ]


def test_patterns_come_from_an_override(cpu, tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import paceline\n"
        "@paceline.main()\n"
        "def train(run, cfg):\n"
        "    print(run._runtime.config.sync.local_buffers, cfg.sync.local_buffers)\n"
        "train()\n"
    )
    (outcome,) = cpu.outcomes(
        toy.run_as_main, 1, script, "sync=diloco", "sync.local_buffers=[queue.*,*.count]"
    )
    assert "['queue.*', '*.count'] ['queue.*', '*.count']" in outcome.output


@pytest.mark.parametrize("value", [3, [1], [""], {"queue": True}])
def test_other_values_are_refused(value):
    with pytest.raises(paceline.ConfigError, match="is not a list of name patterns"):
        paceline.Config(sync={"local_buffers": value})
