"""A resumed run is bit-identical to one never stopped, from each of its checkpoints."""

from collections import defaultdict
from functools import partial
from itertools import chain, repeat

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler

import paceline
from resuming import (
    DATA,
    HELD_OUT,
    assert_all_resume_exactly,
    differences,
    every,
    from_each_checkpoint,
    make_parts,
    names_in,
    outcome_of,
    training,
)
from toy import loss_of, stream, weights_of

RULES = {
    "average": paceline.Average(every=4),
    "average_with_warm_up": paceline.Average(every=3, warmup_steps=4, optimizer_state="average"),
    "none": paceline.NoSync(),
    "gradient": paceline.Gradient(every=3),
    "easgd": paceline.Easgd(every=3, transport="collective"),
    "downpour": paceline.Downpour(every=4, offload=True),
    "diloco": paceline.Diloco(every=3, warmup_steps=2),
}


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_resumes_exactly_from_every_step(cpu, rule):
    stop = paceline.StopConfig(metric="held_out")
    assert_all_resume_exactly(cpu(from_each_checkpoint, 2, training, sync=RULES[rule], stop=stop), least=10)


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.slow
def test_other_numbers_of_ranks_resume_exactly(cpu, world):
    assert_all_resume_exactly(cpu(from_each_checkpoint, world, training, sync=RULES["diloco"]))


def overflowing(run):
    """The scale starts so high that the first steps are skipped."""
    run.scaler.load_state_dict(run.scaler.state_dict() | {"scale": 2.0**22, "growth_interval": 2})
    return training(run)


def test_the_scaler_and_micro_batches_resume_exactly(cpu):
    data = paceline.DataConfig(batch_size=6, micro_batch_size=3, drop_last=True)
    by_rank = cpu(from_each_checkpoint, 2, overflowing, precision="fp16", data=data, clip_norm=1.0)
    assert by_rank[0][0]["scale"] < 2.0**22
    assert_all_resume_exactly(by_rank)


def test_a_run_on_gpus_resumes_exactly(cuda):
    script = partial(training, epochs=1)
    by_rank = cuda(from_each_checkpoint, 2, script, checkpoint=every(2), sync=RULES["diloco"], timeout_s=120)
    assert_all_resume_exactly(by_rank)


class Stream(IterableDataset):
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        for index in range(self.rank, len(DATA) - 2, 2):
            inputs, label = DATA[index]
            yield inputs + torch.rand(()), label


class Cursor:
    """Each pass goes on where the last one ended."""

    def __init__(self, rank):
        self.rank, self.at = rank, 0

    def __iter__(self):
        while True:
            self.at += 1
            if self.at % 5 == 0:
                return
            yield next(stream(self.rank, 1, self.at))

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return DATA[index][0] + torch.rand(()), DATA[index][1]


class Uneven:
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        return stream(self.rank, 5 - 3 * self.rank)


def per_rank(run, examples):
    """Return a rank's part of a step's examples, so that an epoch is as long on one rank as on two."""
    return examples // run.world_size


SOURCES = {
    "augmented": lambda run: Augmented(),
    "shuffling_loader": lambda run: DataLoader(Augmented(), per_rank(run, 8), shuffle=True),
    "own_generator": lambda run: DataLoader(
        DATA, per_rank(run, 10), True, generator=torch.Generator().manual_seed(3)
    ),
    "weighted_sampler": lambda run: DataLoader(
        DATA, per_rank(run, 8), sampler=WeightedRandomSampler(range(1, 39), 24)
    ),
    "distributed_sampler": lambda run: DataLoader(
        Augmented(), per_rank(run, 8), sampler=DistributedSampler(Augmented(), run.world_size, run.rank)
    ),
    "workers": lambda run: DataLoader(Augmented(), per_rank(run, 12), shuffle=True, num_workers=1),
    "persistent_workers": lambda run: DataLoader(
        DATA, per_rank(run, 16), True, num_workers=1, persistent_workers=True
    ),
    "iterable_dataset": lambda run: Stream(run.rank),
    "state_dict": lambda run: Cursor(run.rank),
    "uneven_streams": lambda run: Uneven(run.rank),
}


def resume_on(source, **settings):
    period = 100 if source == "uneven_streams" else 3
    return from_each_checkpoint(partial(training, source=SOURCES[source], period=period), **settings)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.slow
def test_every_kind_of_source_resumes_exactly(cpu, source, world):
    data = paceline.DataConfig(batch_size=8 // world)
    assert_all_resume_exactly(cpu(resume_on, world, source, sync=paceline.Average(every=2), data=data))


def test_a_rank_whose_stream_had_ended_catches_up_after_a_resume(cpu):
    assert_all_resume_exactly(cpu(resume_on, 2, "uneven_streams", sync=paceline.Gradient()))


def accumulating(run):
    """An own loop with no run.epochs, whose gradients add up over two iterations."""
    model, optimizer, _ = make_parts(run)
    run.attach(model, optimizer)
    for _ in range(2):
        for batch in run.batches(DATA):
            loss_of(model, batch).backward()
            if run.steps % 2:
                optimizer.step()
                optimizer.zero_grad()
    return {"weights": weights_of(model)}


def in_phases(run):
    """The first layer is frozen at first, and joins the optimizer in the second loop's first epoch."""
    model, _, _ = make_parts(run)
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model[1:].parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
    run.attach(model, optimizer, plateau=scheduler)
    for phase in range(2):
        for epoch in run.epochs(2):
            if (phase, epoch) == (1, 0):
                model[0].requires_grad_(True)
                if len(optimizer.param_groups) == 1:
                    optimizer.add_param_group({"params": model[0].parameters()})
            for source in (HELD_OUT, torch.utils.data.Subset(DATA, range(8))):
                for batch in run.batches(source):
                    run.step(lambda batch: loss_of(model, batch), batch)
            scheduler.step(run.evaluate(lambda batch: {"loss": loss_of(model, batch)}, HELD_OUT)["loss"])
    return {"weights": weights_of(model), "lr": [group["lr"] for group in optimizer.param_groups]}


def breaking(run):
    model, optimizer, _ = make_parts(run)
    run.attach(model, optimizer)
    for _ in run.epochs(3):
        for batch in run.batches(DATA):
            run.step(lambda batch: loss_of(model, batch), batch)
            if run.steps % 3 == 2:
                break
    return {"weights": weights_of(model)}


def drawing_each_epochs_data(run):
    model, optimizer, _ = make_parts(run)
    run.attach(model, optimizer)
    for _ in run.epochs(2):
        for _ in range(2):
            for batch in run.batches(DATA[rows] for rows in torch.randperm(36)[:8].split(4)):
                run.step(lambda batch: loss_of(model, batch), batch)
    return {"weights": weights_of(model)}


def endless(run):
    """It also keeps averages in nested containers, and holds on to what is inside them."""
    model, optimizer, _ = make_parts(run)
    kept = {"means": [torch.zeros_like(model[0].weight)], "counts": defaultdict(int)}
    run.attach(model, optimizer, kept=kept)
    (mean,), counts, loader = kept["means"], kept["counts"], DataLoader(HELD_OUT, 4, shuffle=True)
    for batch in run.batches(chain.from_iterable(repeat(loader, 3))):
        run.step(lambda batch: loss_of(model, batch), batch)
        mean.lerp_(model[0].weight.detach(), 0.1)
        counts[run.steps % 4] += 1
    return {"weights": weights_of(model), "mean": kept["means"][0], "counts": kept["counts"]}


@pytest.mark.parametrize("script", [accumulating, in_phases, breaking, drawing_each_epochs_data, endless])
@pytest.mark.slow
def test_loops_of_other_shapes_resume_exactly(cpu, script):
    assert_all_resume_exactly(cpu(from_each_checkpoint, 2, script, sync=paceline.Diloco(every=3)))


def saving_by_hand(run):
    model, optimizer, scheduler = make_parts(run)
    run.attach(model, optimizer, schedule=scheduler)
    for epoch in run.epochs(3):
        for batch in run.batches(DATA):
            run.step(lambda batch: loss_of(model, batch), batch)
            if run.steps == 1 and run.dir.name == "saved":
                run.save()
        scheduler.step()
        if epoch == 0 and "undisturbed" not in run.dir.name:
            run.save()
        run.log(draw=torch.rand(()))
        if "undisturbed" not in run.dir.name:
            run.save()
    return {"weights": weights_of(model), "schedule": scheduler.last_epoch}


def test_a_script_resumes_from_each_of_its_own_saves(cpu, tmp_path):
    by_rank = cpu(from_each_checkpoint, 2, saving_by_hand, checkpoint=paceline.CheckpointConfig(keep=9))
    steps = [name.removeprefix("step-").lstrip("0") for name in names_in(tmp_path / "case/saved")]
    assert steps == ["2", "5", "5-2", "10", "15"]
    assert_all_resume_exactly(by_rank)


def test_early_stopping_comes_at_the_same_step_after_a_resume(cpu):
    stop = paceline.StopConfig(metric="held_out", mode="max", patience=3)
    by_rank = cpu(from_each_checkpoint, 2, partial(training, epochs=5), stop=stop)
    assert by_rank[0][0]["summary"]["status"] == "stopped"
    assert_all_resume_exactly(by_rank)


def stop_then_go_on(max_steps):
    settings = {"sync": paceline.Diloco(every=3), "checkpoint": every(100)}
    whole = outcome_of(training, "whole", **settings)
    first = outcome_of(training, stop=paceline.StopConfig(max_steps=max_steps), **settings)
    return whole, first["steps"], outcome_of(training, **settings)


@pytest.mark.parametrize("max_steps", [4, 5, 7])
def test_a_run_that_max_steps_ended_goes_on_as_if_it_had_not(cpu, max_steps):
    for whole, first_steps, resumed in cpu(stop_then_go_on, 2, max_steps):
        assert first_steps == max_steps
        assert not differences(whole, resumed)


def add_an_epoch():
    outcome_of(partial(training, epochs=1), checkpoint=every(100))
    return outcome_of(training, "whole"), outcome_of(training, checkpoint=every(100))


def test_a_finished_run_goes_on_when_it_is_given_more_epochs(cpu):
    for whole, resumed in cpu(add_an_epoch, 2):
        assert not differences(whole, resumed)
