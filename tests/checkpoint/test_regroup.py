"""Resuming on another number of ranks, and under an asynchronous rule."""

import os
import signal
from functools import partial
from itertools import chain
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import paceline
from resuming import every, make_parts
from toy import assert_near, assert_same, loss_of, make_data, new_run, read, weights_of

EXAMPLES = 48
NUMBERED = TensorDataset(*make_data(EXAMPLES).tensors, torch.arange(EXAMPLES))
SOURCES = {
    "data_set": lambda run: NUMBERED,
    "loader": lambda run: DataLoader(NUMBERED, 4, shuffle=True),
    "distributed_sampler": lambda run: DataLoader(
        NUMBERED, 4, sampler=DistributedSampler(NUMBERED, run.world_size, run.rank)
    ),
}


def train(source="data_set", stop_at=None, run_dir="run", checkpoint=None, **settings):
    """The model at the first and after the last step, and each epoch's examples."""
    stop, data = paceline.StopConfig(max_steps=stop_at), paceline.DataConfig(batch_size=4)
    seen, first = {0: [], 1: []}, None
    with new_run(
        run_dir=run_dir, stop=stop, data=data, checkpoint=checkpoint or every(100), **settings
    ) as run:
        model, optimizer, scheduler = make_parts(run)
        run.attach(model, optimizer, scheduler=scheduler)
        for epoch in run.epochs(2):
            for batch in run.batches(SOURCES[source](run)):
                first = first or weights_of(model)
                seen[epoch] += batch[2].tolist()
                run.step(partial(loss_of, model), batch)
        return {"first": first, "last": weights_of(model), "seen": seen}


def examples_of(epoch, *launches):
    return sorted(number for ranks in launches for rank in ranks for number in rank["seen"][epoch])


def parameters_of(weights):
    return {name: tensor for name, tensor in weights.items() if "num_batches" not in name}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(("before", "after"), [(2, 3), (2, 1), (1, 2)])
def test_no_example_is_lost_or_repeated_on_other_ranks(cpu, tmp_path, source, before, after):
    launches = cpu(train, before, source, stop_at=3), cpu(train, after, source)
    assert examples_of(0, *launches) == examples_of(1, *launches) == list(range(EXAMPLES))
    assert read(tmp_path, "summary.json")["samples"] == 2 * EXAMPLES
    assert_same(*(rank["last"] for rank in launches[1]))


def _examples_of_a_loader_with_one_left_over(stop_at):
    with new_run(stop={"max_steps": stop_at}, checkpoint=every(100)) as run:
        run.attach(*make_parts(run)[:2])
        return [n for batch in run.batches(DataLoader(range(33), 8, shuffle=True)) for n in batch.tolist()]


def test_sparing_batch_norm_repeats_none_of_a_lone_ranks_examples(cpu):
    before = cpu(_examples_of_a_loader_with_one_left_over, 1, 4)
    after = cpu(_examples_of_a_loader_with_one_left_over, 2, None)
    assert sorted(chain(*before, *after)) == list(range(33))


def test_no_example_is_lost_when_the_ranks_change_twice_in_one_epoch(cpu):
    launches = cpu(train, 3, stop_at=1), cpu(train, 1, stop_at=3), cpu(train, 2)
    assert examples_of(0, *launches) == list(range(EXAMPLES))


@pytest.mark.parametrize(
    "rule",
    [
        paceline.Average(every=3),
        paceline.Gradient(),
        paceline.Easgd(every=3, alpha=0.2),
        paceline.Downpour(every=3),
        paceline.Diloco(every=3),
        paceline.Diloco(every=3, warmup_steps=5),
    ],
    ids=lambda rule: rule.name,
)
def test_other_ranks_go_on_from_the_consensus_model(cpu, rule):
    """The first run's closing sync comes after its checkpoint, and leaves the consensus."""
    consensus = cpu(train, 2, stop_at=4, sync=rule)[0]["last"]
    for rank in cpu(train, 3, sync=rule):
        assert_near(parameters_of(rank["first"]), parameters_of(consensus))


def test_other_gpus_go_on_from_the_consensus_model(cuda):
    rule = paceline.Diloco(every=3)
    consensus = cuda(train, 2, stop_at=4, sync=rule)[0]["last"]
    assert_near(parameters_of(cuda(train, 1, sync=rule)[0]["first"]), parameters_of(consensus))


@pytest.mark.parametrize("rule", [paceline.AsyncEasgd(every=2), paceline.AsyncDownpour(every=2)], ids=str)
@pytest.mark.parametrize("after", [2, 3])
def test_an_asynchronous_rule_resumes_from_its_centre(cpu, rule, after):
    launches = cpu(train, 2, stop_at=3, sync=rule), cpu(train, after, sync=rule)
    assert examples_of(0, *launches) == examples_of(1, *launches) == list(range(EXAMPLES))
    firsts = [rank["first"] for rank in launches[1] if rank["first"]]
    assert_same(*map(parameters_of, firsts))
    assert_near(firsts[0]["0.weight"], launches[0][0]["last"]["0.weight"], tolerance=0.1)
    assert not torch.equal(firsts[0]["0.weight"], launches[0][0]["first"]["0.weight"])


def die_after_a_checkpoint(rule):
    """The examples are attached, so each rank knows which of its own the checkpoint has."""
    data, seen = paceline.DataConfig(batch_size=2), []
    with new_run(sync=rule, data=data, checkpoint=every(3)) as run:
        model, optimizer, _ = make_parts(run)
        run.attach(model, optimizer, seen=seen)
        was_resumed = Path("killed").exists()
        for batch in run.batches(NUMBERED):
            if not was_resumed and list(run.dir.glob("checkpoints/step-*")):
                Path("killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            seen += batch[2].tolist()
            run.step(partial(loss_of, model), batch)
    return seen


def test_an_asynchronous_run_is_saved_while_it_trains(cpu):
    rule = paceline.AsyncEasgd(every=2)
    assert -signal.SIGKILL in [each.exit_code for each in cpu.outcomes(die_after_a_checkpoint, 2, rule)]
    assert sorted(chain(*cpu(die_after_a_checkpoint, 2, rule))) == list(range(EXAMPLES))


def on_a_schedule(kind, stop_at=None):
    stop, data = paceline.StopConfig(max_steps=stop_at), paceline.DataConfig(batch_size=4)
    with new_run(stop=stop, data=data, checkpoint=every(100)) as run:
        model, optimizer, _ = make_parts(run)
        steps, schedules = 2 * run.steps_per_epoch(NUMBERED), torch.optim.lr_scheduler
        if kind == "linear":
            scheduler = schedules.LambdaLR(optimizer, lambda step: 1 - step / steps)
        else:
            scheduler = schedules.OneCycleLR(optimizer, 0.02, total_steps=steps)
        run.attach(model, optimizer, scheduler=scheduler)
        for _ in run.epochs(2):
            for batch in run.batches(NUMBERED):
                run.step(partial(loss_of, model), batch)
        return steps, scheduler.last_epoch


@pytest.mark.parametrize(("kind", "ranks"), [("linear", (1, 2, 2)), ("one_cycle", (2, 1, 1))])
def test_a_schedule_ends_with_the_data_on_other_ranks(cpu, kind, ranks):
    (steps, _), *_ = cpu(on_a_schedule, ranks[0], kind, stop_at=2)
    cpu(on_a_schedule, ranks[1], kind, stop_at=5)
    assert cpu(on_a_schedule, ranks[2], kind) == [(steps, steps)] * ranks[2]
