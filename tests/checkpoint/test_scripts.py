"""Ordinary scripts resume exactly, or are told why not."""

import copy
import itertools
import json
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler
from tqdm import tqdm

import paceline
from paceline.heap import live_objects, live_types
from resuming import assert_all_resume_exactly, differences, every, from_each_checkpoint, outcome_of
from toy import loss_of, make_data, stream, weights_of

DATA = make_data(24)
EXACT, WARNED = {}, {}


def exact(script):
    return EXACT.setdefault(script.__name__, script)


def warned(phrase, when):
    """`when` is the attempt that has to warn: the first, while the user can still act, or the resumed."""
    return lambda script: WARNED.setdefault(script.__name__, (script, phrase, when))[0]


class Parts:
    def __init__(self, run, trained=slice(None)):
        self.run = run
        self.model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.1), nn.Linear(8, 8), nn.Linear(8, 3))
        self.model.requires_grad_(False)[trained].requires_grad_(True)
        self.optimizer = torch.optim.Adam(self.model[trained].parameters(), lr=0.02)

    def attach(self, **objects):
        self.run.attach(self.model, self.optimizer, **objects)
        return self

    def step(self, batch, factor=1.0):
        return self.run.step(lambda part: factor * loss_of(self.model, part), batch)

    def train(self, source=DATA, factor=1.0):
        for batch in self.run.batches(source):
            self.step(batch, factor)

    def result(self):
        return {"weights": weights_of(self.model), "groups": len(self.optimizer.param_groups)}


def thawing(run, epochs):
    parts = Parts(run, trained=slice(3, None)).attach()
    for epoch in epochs:
        if epoch == 1:
            parts.optimizer.add_param_group(
                {"params": parts.model[0].requires_grad_().parameters(), "lr": 0.01}
            )
        parts.train()
    return parts.result()


@exact
def adds_a_group(run):
    return thawing(run, (epoch for _ in [0] for epoch in run.epochs(3)))


@exact
def adds_a_group_in_its_own_epoch_loop(run):
    return thawing(run, range(3))


@exact
def thaws_the_next_frozen_layer_and_pops_a_stage(run):
    stages, dice = [0.5, 1.0, 2.0], random.Random(1)
    parts = Parts(run, trained=slice(3, None)).attach(stages=stages, dice=dice)
    for epoch in run.epochs(3):
        if epoch:
            layer = next(each for each in parts.model[2::-2] if not each.weight.requires_grad)
            parts.optimizer.add_param_group({"params": layer.requires_grad_().parameters()})
        parts.train(factor=stages.pop() * dice.random())
    return parts.result()


@exact
def steps_a_finite_schedule_as_each_epoch_opens(run):
    parts = Parts(run)
    parts.attach(schedule=(schedule := lr_scheduler.OneCycleLR(parts.optimizer, 0.1, total_steps=2)))
    for epoch in run.epochs(3):
        if epoch:
            schedule.step()
        parts.train()
    return parts.result()


@exact
def changes_settings_of_modules(run):
    parts = Parts(run).attach()
    for epoch in run.epochs(3):
        if epoch == 1:
            parts.model[1].p = 0.5
        parts.model[1].p *= 0.9
        parts.train()
    return parts.result()


@exact
def grows_prunes_and_swaps_modules(run):
    parts = Parts(run).attach()
    for epoch in run.epochs(4):
        if epoch == 1:
            parts.model.append(nn.Linear(3, 3))
            parts.optimizer.add_param_group({"params": parts.model[-1].parameters()})
        if epoch == 2:
            prune.custom_from_mask(parts.model[0], "weight", torch.eye(8, 6) == 0)
            parts.model[1] = nn.Tanh()
        parts.train(make_data(16))
    return parts.result()


class WithCache(nn.Module):
    length, table = 0, None

    def forward(self, inputs):
        if self.length < inputs.size(1):
            self.length, self.table = inputs.size(1), torch.arange(inputs.size(1)).cos()
        return inputs * self.table


@exact
def has_a_module_whose_number_describes_a_cache(run):
    parts = Parts(run)
    parts.model.append(WithCache())
    parts.attach().train(make_data(40))
    return parts.result()


class Tempered(nn.Module):
    """It keeps its last output, and fills a table in place when a flag tells it to."""

    def __init__(self):
        super().__init__()
        self.temperature, self.mode, self.is_ready, self.table = 1.0, "plain", False, torch.zeros(3)

    def forward(self, inputs):
        if not self.is_ready:
            self.table.data.fill_(2)
            self.is_ready = True
        self.last = inputs.detach()
        return inputs * self.table / self.temperature * len(self.mode)


@exact
def has_a_module_with_settings_beside_its_caches(run):
    parts = Parts(run)
    parts.model.append(tempered := Tempered())
    parts.attach()
    for epoch in run.epochs(3):
        tempered.mode = "sharper" if epoch == 1 else tempered.mode
        for batch in run.batches(DATA):
            parts.step(batch)
            tempered.temperature *= 0.9
    return parts.result()


@exact
def changes_attached_state_between_two_loops_and_writes_a_count_back(run):
    state = {"factor": 1.0, "step": 0}
    parts = Parts(run).attach(state=state)
    for _ in run.epochs(2):
        parts.train(make_data(16))
        state["factor"] *= 0.5
        factor, step = state["factor"], state["step"]
        for batch in run.batches(DATA):
            state["step"] = step = step + 1
            parts.step(batch, factor * step)
    return parts.result()


@exact
def counts_into_a_large_tensor_first(run):
    parts = Parts(run).attach(counts=(counts := torch.zeros(50_000)))
    for _, labels in run.batches(DATA):
        counts[: len(labels)] += 1
    factor = 1 / counts.max()
    for _ in run.epochs(2):
        parts.train(factor=factor)
    return parts.result()


@exact
def has_a_rank_with_no_batch_in_its_first_loop(run):
    parts = Parts(run).attach()
    for epoch in range(3):
        parts.train(stream(run.rank, 0 if (epoch, run.rank) == (0, 1) else 2, epoch))
    return parts.result()


class CloningMean:
    def __init__(self, model):
        self.values = weights_of(model)

    def state_dict(self):
        return {name: each.clone() for name, each in self.values.items()}

    def load_state_dict(self, state):
        self.values = state


@exact
def attaches_a_mean_whose_state_is_a_clone(run):
    parts = Parts(run)
    parts.attach(mean=(mean := CloningMean(parts.model)))
    return plain(parts, lambda: mean.values["2.weight"].lerp_(parts.model[2].weight.data, 0.1))


def restarting(run, start):
    parts, loader = Parts(run).attach(), DataLoader(DATA, 4, shuffle=True)
    batches = start(run.batches(loader))
    while run.steps < 10:
        try:
            batch = next(batches)
        except StopIteration:
            batches = start(run.batches(loader))
            batch = next(batches)
        parts.step(batch)
        if run.steps == 9:
            break
    batches.close()
    return parts.result()


@exact
def restarts_at_stop_iteration(run):
    return restarting(run, lambda batches: batches)


@exact
def restarts_an_iter_at_stop_iteration(run):
    return restarting(run, iter)


@exact
def peeks_and_gathers_statistics_first(run):
    totals = {"examples": 0, "sum": 0.0}
    parts = Parts(run).attach(totals=totals)
    sample = next(iter(run.batches(DATA)))[0]
    for inputs, _ in run.batches(DATA):
        totals["examples"] += len(inputs)
        totals["sum"] += inputs.sum().item()
    factor = (totals["sum"] / totals["examples"] + sample.mean()).abs()
    for _ in run.epochs(2):
        parts.train(factor=factor)
    return parts.result() | totals


@exact
def takes_the_first_batch_of_each_epoch_apart(run):
    parts = Parts(run).attach()
    for _ in range(3):
        batches = run.batches(DATA)
        if (first := next(batches, None)) is not None:
            parts.step(first)
        for batch in batches:
            parts.step(batch)
    return parts.result()


def by_index(run, wrap):
    parts = Parts(run).attach()
    for _ in run.epochs(2):
        for index, batch in wrap(run.batches(DATA)):
            parts.step(batch, factor=1 + index)
    return parts.result()


@exact
def enumerates(run):
    return by_index(run, lambda batches: tqdm(enumerate(batches, 3), disable=True))


@exact
def enumerates_from_its_step(run):
    return by_index(run, lambda batches: enumerate(batches, run.steps))


class WarmThen(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, later):
        self.later = later
        super().__init__(optimizer)

    def get_lr(self):
        return self.base_lrs

    def step(self):
        self.later.step() if self.last_epoch > 0 else super().step()


@exact
def nests_schedulers_and_attaches_its_copies(run):
    parts = Parts(run)
    teacher, kept = copy.deepcopy(parts.model).eval(), {"mean": copy.deepcopy(parts.model)}
    scheduler = WarmThen(parts.optimizer, lr_scheduler.MultiStepLR(parts.optimizer, [2, 4]))
    parts.attach(scheduler=scheduler, kept=kept)
    for _ in run.epochs(2):
        for batch in run.batches(DATA):
            parts.step(batch, factor=teacher(batch[0]).abs().mean().item())
            kept["mean"][0].weight.data.lerp_(parts.model[0].weight.data, 0.1)
    return parts.result() | {"mean": weights_of(kept["mean"])}


@exact
def pins_the_epoch(run):
    parts, sampler = Parts(run).attach(), DistributedSampler(DATA, run.world_size, run.rank)
    for _ in run.epochs(3):
        sampler.set_epoch(0)
        parts.train(DataLoader(DATA, 4, sampler=sampler))
    return parts.result()


class Rewinding(IterableDataset):
    """A loaded place serves once, and each epoch starts from the beginning."""

    def __init__(self, run):
        self.rows, self.start, self.place = range(run.rank, 24, run.world_size), 0, 0

    def __iter__(self):
        self.place, self.start = self.start, 0
        for row in self.rows[self.place :]:
            self.place += 1
            yield DATA[row]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


@exact
def has_a_stream_whose_state_ends_with_the_epoch(run):
    parts, stream = Parts(run).attach(), Rewinding(run)
    for _ in run.epochs(2):
        parts.train(stream)
    return parts.result()


@exact
def draws_from_one_endless_generator_or_a_new_iterator(run):
    def draws():
        while True:
            yield DATA[torch.randint(24, (4,))]

    parts, endless = Parts(run).attach(), draws()
    for _ in run.epochs(2):
        parts.train(itertools.islice(endless, 2))
    for _ in run.epochs(2):
        batches = iter(make_data(16, run.rank).tensors[0].split(4))
        parts.train((inputs, inputs[:, :3].argmax(1)) for inputs in itertools.islice(batches, 2))
    return parts.result()


class OwnOrder:
    """It shuffles its buckets in place with its own generator, and counts its epochs."""

    def __init__(self):
        self.buckets, self.dice, self.count = (
            np.arange(24).reshape(6, 4).tolist(),
            np.random.default_rng(0),
            0,
        )

    def __len__(self):
        return 6

    def __iter__(self):
        self.count += 1
        self.dice.shuffle(self.buckets)
        return iter([[(row + self.count) % 24 for row in bucket] for bucket in self.buckets])


class OwnNoise(torch.utils.data.Dataset):
    def __init__(self):
        self.dice = random.Random(0)

    def __len__(self):
        return 24

    def __getitem__(self, row):
        return DATA[row][0] + self.dice.random(), DATA[row][1]


@exact
def has_a_sampler_and_a_data_set_with_state_of_their_own(run, epochs=3, is_kept=True):
    parts, loader = Parts(run).attach(), DataLoader(OwnNoise(), batch_sampler=OwnOrder())
    for _ in run.epochs(epochs):
        loader = loader if is_kept else DataLoader(OwnNoise(), batch_sampler=OwnOrder())
        parts.train(loader)
    return parts.result()


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_lone_rank_goes_on_with_its_samplers_state_only_if_the_script_keeps_the_sampler(cpu, is_kept):
    script = partial(has_a_sampler_and_a_data_set_with_state_of_their_own, epochs=2, is_kept=is_kept)
    assert_all_resume_exactly(cpu(from_each_checkpoint, 1, script, checkpoint=every(2)))


def findings_in(run_dir):
    found = json.loads(Path(run_dir, "memory.json").read_text())["warnings"]
    return [each["message"] for each in found if each["kind"] == "inexact_resume"]


@pytest.mark.parametrize("name", EXACT)
def test_a_script_resumes_exactly_from_every_step_with_no_warning(cpu, tmp_path, name):
    rule = paceline.Diloco(every=2) if len(name) % 2 else paceline.Gradient()
    assert_all_resume_exactly(cpu(from_each_checkpoint, 2, EXACT[name], sync=rule))
    assert [each for run_dir in (tmp_path / "case").iterdir() for each in findings_in(run_dir)] == []


def plain(parts, in_step=lambda: None, source=lambda: DATA, wrap=lambda batches: batches):
    for _ in parts.run.epochs(3):
        for batch in wrap(parts.run.batches(source())):
            parts.step(batch)
            in_step()
    return parts.result()


@warned("script's LambdaLR is not attached", "first")
def leaves_a_scheduler_out(run):
    parts = Parts(run).attach()
    return plain(parts, lr_scheduler.LambdaLR(parts.optimizer, lambda step: 1 / (1 + step)).step)


@warned("script's RMSprop is not attached", "first")
def leaves_an_optimizer_out(run):
    parts = Parts(run, trained=slice(2, None)).attach()
    return plain(parts, torch.optim.RMSprop(parts.model[0].requires_grad_().parameters()).step)


def pulled_towards(parts, weight):
    return plain(parts, lambda: parts.model[2].weight.data.lerp_(weight(), 0.1))


@warned("copy the restored weights", "first")
def copies_the_model_after_attach(run):
    teacher = copy.deepcopy((parts := Parts(run).attach()).model)
    return pulled_towards(parts, lambda: teacher[2].weight.data)


@warned("copy the restored weights", "first")
def clones_the_weights_after_attach(run):
    start = weights_of((parts := Parts(run).attach()).model)
    return pulled_towards(parts, lambda: start["2.weight"])


@warned("lose what it has learnt", "first")
def leaves_a_running_mean_out(run):
    mean = copy.deepcopy((parts := Parts(run)).model)
    return pulled_towards(parts.attach(), lambda: mean[2].weight.data.lerp_(parts.model[2].weight.data, 0.5))


@warned("Several epochs read from one", "first")
def shares_a_loaders_iterator(run):
    batches = iter(DataLoader(make_data(99), 4))
    return plain(Parts(run).attach(), source=lambda: itertools.islice(batches, 6))


@warned("Several epochs read from one", "first")
def shares_a_cycle_through_a_generator(run):
    batches = itertools.cycle(DataLoader(make_data(99), 4))
    return plain(Parts(run).attach(), source=lambda: (next(batches) for _ in range(6)))


@warned("inside zip", "first")
def zips_outside(run):
    def wrap(batches):
        return ((x + other, y) for (x, y), other in zip(batches, range(9), strict=False))

    return plain(Parts(run).attach(), wrap=wrap)


@warned("inside islice", "first")
def slices_outside(run):
    return plain(Parts(run).attach(), wrap=lambda batches: itertools.islice(batches, 5))


@warned("index of enumerate was 2", "resumed")
def enumerates_a_bar(run):
    return by_index(run, lambda batches: enumerate(tqdm(batches, disable=True)))


@warned("has not made that object", "resumed")
def makes_an_attached_scheduler_late(run):
    parts = Parts(run).attach(late=(late := {"scheduler": None}))
    for epoch in run.epochs(3):
        if epoch == 0:
            late["scheduler"] = lr_scheduler.ExponentialLR(parts.optimizer, 0.5)
        parts.train()
        if late["scheduler"]:
            late["scheduler"].step()
    return parts.result()


@warned("batch 0 of its epoch is not what it was", "resumed")
def samples_by_the_models_losses(run):
    parts = Parts(run).attach()
    weights = parts.model.eval()(DATA.tensors[0]).detach().mul(9).exp().sum(1)
    parts.model.train()
    return plain(parts, source=lambda: DataLoader(DATA, 4, sampler=WeightedRandomSampler(weights, 24)))


@warned("first step again", "resumed")
def warms_up_by_its_own_counter(run):
    parts, counter = Parts(run).attach(), itertools.count(1)
    for batch in run.batches(make_data(60)):
        parts.optimizer.param_groups[0]["lr"] = next(counter) / 1000
        parts.step(batch)
    return parts.result()


class Jittered(OwnNoise):
    def __getitem__(self, row):
        return DATA[row][0] + torch.rand(()), DATA[row][1]


@warned("workers draw random numbers", "first")
def augments_in_persistent_workers(run):
    loader = DataLoader(Jittered(), 4, num_workers=1, persistent_workers=True)
    return plain(Parts(run).attach(), source=lambda: loader)


@warned("ahead of its batches", "first")
def maps_a_stream_at_random(run):
    import datasets

    def jitter(rows):
        return {"x": rows["x"] + torch.rand(rows["x"].shape)}

    rows = datasets.Dataset.from_dict(dict(zip("xy", DATA.tensors, strict=True))).to_iterable_dataset()
    parts, stream = Parts(run).attach(), rows.with_format("torch").map(jitter, batched=True, batch_size=12)
    for _ in run.epochs(3):
        for batch in run.batches(stream):
            parts.step((batch["x"], batch["y"]))
    return parts.result()


@warned("counter has started again", "resumed")
def accumulates_by_its_own_counter(run):
    parts, count = Parts(run).attach(), 0
    for batch in run.batches(make_data(60)):
        loss_of(parts.model, batch).backward()
        if (count := count + 1) % 3 == 0:
            parts.optimizer.step()
            parts.optimizer.zero_grad()
    return parts.result()


@warned("holds other examples", "resumed")
def orders_its_data_anew_in_each_attempt(run):
    rows = np.random.default_rng().permutation(24)
    return plain(Parts(run).attach(), source=lambda: torch.utils.data.TensorDataset(*DATA[rows]))


@warned("batch 0 of its epoch is not what it was", "resumed")
def shuffles_a_stream_with_no_seed(run):
    dice = np.random.default_rng()
    return plain(
        Parts(run).attach(), source=lambda: (DATA[rows] for rows in dice.permutation(24).reshape(6, 4))
    )


class Forgetful(Rewinding):
    def load_state_dict(self, state):
        pass


@warned("its stream starts again", "resumed")
def has_a_stream_that_ignores_its_state(run):
    stream = Forgetful(run)
    return plain(Parts(run).attach(), source=lambda: stream)


@warned("set_epoch(7)", "resumed")
def counts_its_samplers_epochs_in_a_variable(run):
    sampler, numbers = DistributedSampler(DATA, 1, 0), itertools.count(6)
    loader = DataLoader(DATA, 4, sampler=sampler)
    return plain(Parts(run).attach(), source=lambda: sampler.set_epoch(next(numbers)) or loader)


@pytest.mark.process
@pytest.mark.parametrize("name", WARNED)
def test_a_script_that_cannot_resume_exactly_is_told_why(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    script, phrase, when = WARNED[name]
    settings = {"device": "cpu", "seed": 5, "checkpoint": every(100), "sync": "none"}
    whole = outcome_of(script, "whole", **settings)
    outcome_of(script, stop={"max_steps": 8}, **settings)
    assert [phrase in each for each in findings_in("run")] == [True] * (when == "first")
    assert differences(whole["weights"], outcome_of(script, **settings)["weights"])
    assert any(phrase in each for each in findings_in("run"))


def adds_its_steps_to_the_index(run):
    parts = Parts(run).attach()
    for _ in run.epochs(2):
        base = run.steps
        for index, batch in enumerate(run.batches(DATA)):
            parts.step(batch, factor=base + index)
    return parts.result()


def test_an_index_that_the_script_may_have_allowed_for_is_left_alone(cpu):
    assert_all_resume_exactly(cpu(from_each_checkpoint, 1, adds_its_steps_to_the_index))


def search_beside_a_thread():
    def build_tuples():
        while not done.is_set():
            tuple(time.sleep(0) for _ in range(30))

    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(build_tuples)
        sys.setswitchinterval(1e-5)
        found = [len(live_objects(threading.Event)) * len(live_types()) for _ in range(200)]
        done.set()
        return building.exception(), min(found) > 0


def test_a_search_of_the_heap_leaves_other_threads_alone(cpu):
    assert cpu(search_beside_a_thread) == [(None, True)]


def keeps_statistics_in_a_variable(run):
    parts = Parts(run).attach()
    mean = torch.cat([inputs for inputs, _ in run.batches(DATA)]).abs().mean()
    for _ in run.epochs(2):
        parts.train(factor=mean)
    return parts.result()


@pytest.mark.parametrize("rule", ["average", "async_easgd"])
def test_a_loop_before_training_gives_its_batches_again(cpu, rule):
    world, settings = 2 if rule == "async_easgd" else 1, {"sync": rule, "checkpoint": every(100)}
    whole, *_ = cpu(outcome_of, world, keeps_statistics_in_a_variable, "whole", **settings)
    # Even a rank that draws most of the first loop's 6 batches stops only in training.
    cpu(outcome_of, world, keeps_statistics_in_a_variable, stop={"max_steps": 8}, **settings)
    resumed, *_ = cpu(outcome_of, world, keeps_statistics_in_a_variable, **settings)
    assert resumed["summary"]["samples"] == 72 and (world > 1 or not differences(whole, resumed))


def averaging_in_its_own_epoch_loop(run):
    parts = Parts(run).attach()
    for _ in range(3):
        losses = [parts.step(batch) for batch in run.batches(DataLoader(DATA, 4, shuffle=True))]
        print(sum(losses) / len(losses))
        if run.stopped:
            break
    return parts.result()


def averaging_until_it_is_stopped(run):
    parts = Parts(run).attach()
    for _ in run.epochs(3):
        print(torch.stack([parts.step(batch) for batch in run.batches(DATA)]).mean())
    return parts.result()


def printing_its_last_loss(run):
    parts = Parts(run).attach()
    for _ in run.epochs(2):
        for batch in run.batches(DATA):
            loss = parts.step(batch)
    print(loss)
    return parts.result()


def three_attempts(script, first_steps, steps):
    settings = {"sync": paceline.Diloco(every=2), "checkpoint": every(100)}
    whole = outcome_of(script, "whole", stop={"max_steps": steps}, **settings)
    outcome_of(script, stop={"max_steps": first_steps}, **settings)
    with pytest.raises((ZeroDivisionError, NameError, RuntimeError)) as failure:
        outcome_of(script, stop={"max_steps": steps}, **settings)
    return (
        whole,
        getattr(failure.value, "__notes__", []),
        outcome_of(script, stop={"max_steps": steps}, **settings),
    )


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize(
    ("script", "steps"),
    [
        (averaging_in_its_own_epoch_loop, None),
        (averaging_until_it_is_stopped, 8),
        (printing_its_last_loss, None),
    ],
)
def test_a_script_that_fails_for_lack_of_a_batch_goes_on_at_the_next_restart(cpu, script, steps, world):
    by_rank = cpu(three_attempts, world, script, None if script is printing_its_last_loss else 8, steps)
    assert any("same command again" in note for _, notes, _ in by_rank for note in notes)
    for whole, _, resumed in by_rank:
        assert not differences(whole, resumed)
