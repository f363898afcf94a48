"""Each byte of a checkpoint is written once: across ranks, across checkpoints, and for a loader's order."""

import os
import random
import shutil
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

import paceline
from paceline.data.sampler import DistributedBatchSampler, Finished, draw_order
from resuming import assert_all_resume_exactly, differences, every, from_each_checkpoint, names_in, outcome_of
from toy import new_run, weights_of

MiB = 2**20
INPUTS = torch.arange(48.0 * 256).view(48, 256).sin()


def sizes_in(folder):
    return {path.name: path.stat().st_size for path in folder.iterdir()}


def whole_model(run, own_loop):
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(12)), nn.BatchNorm1d(256))
    optimizer = torch.optim.AdamW(model.parameters())
    run.attach(model, optimizer)
    for batch in run.batches(INPUTS):
        if own_loop:
            optimizer.zero_grad()
            run.backward(model(batch).sin().mean())
            optimizer.step()
        else:
            run.step(lambda inputs: model(inputs).sin().mean(), batch)
    return {"weights": weights_of(model), "bytes": 3 * sum(each.nbytes for each in model.parameters())}


@pytest.mark.parametrize(("world", "own_loop"), [(2, False), (2, True), (4, False)])
def test_ranks_with_equal_state_each_write_a_share_of_one_copy(cpu, tmp_path, world, own_loop):
    script = partial(whole_model, own_loop=own_loop)
    by_rank = cpu(from_each_checkpoint, world, script, checkpoint=every(8 // world), sync="gradient")
    assert_all_resume_exactly(by_rank, least=1)
    one_copy, first = by_rank[0][0]["bytes"], names_in(tmp_path / "case/saved")[0]
    sizes = sizes_in(tmp_path / "case/saved/checkpoints" / first)
    assert one_copy < sum(sizes.values()) < 1.05 * one_copy
    assert max(sizes.values()) < 1.1 * one_copy / world


def adapter(run, unfreezes=False, harm=lambda run: None):
    base, teacher = (nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))) for _ in range(2))
    model = nn.Sequential(base, nn.Linear(256, 2))
    # Half is frozen, and the other half is only left out of the optimizer.
    base[:4].requires_grad_(False)
    optimizer = torch.optim.AdamW(model[1].parameters())
    run.attach(model, optimizer, teacher=teacher)
    for epoch in run.epochs(2):
        if unfreezes and epoch:
            optimizer.add_param_group({"params": base[0].requires_grad_().parameters()})
        for batch in run.batches(INPUTS[:24]):
            harm(run)
            model.zero_grad()
            run.step(lambda inputs: (model(inputs) - teacher(inputs)[:, :2]).square().mean(), batch)
            base.zero_grad()
    return {"weights": weights_of(model)}


def new_bytes_by_checkpoint(run_dir):
    seen, added = set(), []
    for name in names_in(run_dir):
        files = {
            each.st_ino: each.st_size for each in map(os.stat, (run_dir / "checkpoints" / name).iterdir())
        }
        added.append(sum(size for inode, size in files.items() if inode not in seen))
        seen |= files.keys()
    return added


@pytest.mark.parametrize("world", [1, 2])
def test_frozen_weights_are_written_once_for_a_run_and_a_copied_checkpoint_opens(cpu, tmp_path, world):
    settings = {"checkpoint": every(1), "sync": "gradient"}
    cpu(outcome_of, world, adapter, stop={"max_steps": 2}, **settings)
    whole = cpu(outcome_of, world, adapter, **settings)
    first, *later = new_bytes_by_checkpoint(tmp_path / "run")
    assert 4 * MiB < first < 4.4 * MiB and len(later) > 4 and max(later) < 0.25 * MiB
    name = names_in(tmp_path / "run")[3]
    shutil.copytree(tmp_path / "run/checkpoints" / name, tmp_path / "elsewhere/checkpoints" / name)
    shutil.rmtree(tmp_path / "run")
    resumed = cpu(outcome_of, world, adapter, "elsewhere", **settings)
    assert not differences(whole[0]["weights"], resumed[0]["weights"])


def test_weights_that_thaw_are_saved_again_and_the_others_are_not(cpu, tmp_path):
    script = partial(adapter, unfreezes=True)
    assert_all_resume_exactly(cpu(from_each_checkpoint, 2, script, sync=paceline.Average(every=2)))
    assert max(new_bytes_by_checkpoint(tmp_path / "case/saved")[1:]) < 2 * MiB


def cut_the_frozen_files(run):
    for path in Path("run/checkpoints").glob("*1/frozen_*") if run.steps == 1 else ():
        os.truncate(path, 99)


def test_a_frozen_file_that_was_damaged_is_not_linked_again(cpu, tmp_path):
    script = partial(adapter, harm=cut_the_frozen_files)
    cpu(outcome_of, 1, script, checkpoint=every(1), stop={"max_steps": 2})
    (resumed,), (whole,) = cpu(outcome_of, 1, adapter), cpu(outcome_of, 1, adapter, "whole")
    assert not differences(whole["weights"], resumed["weights"])
    assert not list(tmp_path.glob("run/attempt-*/step-*"))


def with_a_dtensor(fill):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    with new_run(checkpoint=every(1)) as run:
        mesh, values = init_device_mesh("cpu", (run.world_size,)), torch.arange(35.0).view(7, 5) * fill
        placements = {"rows": Shard(0), "columns": Shard(1), "whole": Replicate()}
        state = {name: distribute_tensor(values.clone(), mesh, [each]) for name, each in placements.items()}
        run.attach(model := nn.Linear(2, 2), torch.optim.SGD(model.parameters()), state=state)
        restored = [each.full_tensor() for each in state.values()]
        for _ in run.epochs(1):
            pass
        return restored


@pytest.mark.slow
def test_the_shards_of_a_distributed_tensor_are_restored_on_any_number_of_ranks(cpu):
    cpu(with_a_dtensor, 2, fill=1)
    for world in (2, 3):
        for restored in cpu(with_a_dtensor, world, fill=0):
            assert all(torch.equal(each, torch.arange(35.0).view(7, 5)) for each in restored)


def own(seed):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize(
    "make",
    [
        lambda: SequentialSampler(range(70)),
        lambda: RandomSampler(range(70)),
        lambda: RandomSampler(range(70), generator=own(1)),
        lambda: RandomSampler(range(70), num_samples=150, generator=own(2)),
        lambda: RandomSampler(range(70), replacement=True, num_samples=45),
        lambda: SubsetRandomSampler([5, 2**40, 7, 11]),
        lambda: SubsetRandomSampler(np.arange(9, 30), generator=own(3)),
        lambda: WeightedRandomSampler(range(1, 30), 50),
    ],
)
def test_a_derived_order_is_the_samplers_own_and_leaves_the_generators_as_it_does(make):
    def three_epochs(draw):
        torch.manual_seed(0)
        sampler = make()
        return [[int(index) for index in draw(sampler)] for _ in range(3)], torch.rand(()).item()

    def derived(sampler):
        order, recipe = draw_order(sampler, True, lambda value: [value])
        is_derived = isinstance(sampler, RandomSampler | SequentialSampler)
        assert list(recipe.draw()[0]) == list(order) if is_derived else recipe is None
        return order

    assert three_epochs(derived) == three_epochs(list)


def test_a_sampler_that_was_resharded_at_random_comes_back_from_its_state():
    for seed in range(200):
        dice = random.Random(seed)
        order = np.random.default_rng(seed).permutation(dice.randrange(20, 90)) if seed % 2 else range(77)
        sampler = DistributedBatchSampler(order, dice.randrange(1, 6), dice.randrange(1, 4), is_seeded=True)
        left = set(order)
        for _ in range(dice.randrange(3)):
            ranks = sampler.shards
            taken = [range(rank, len(sampler.batches), ranks)[: dice.randrange(3)] for rank in range(ranks)]
            left -= {index for own in taken for number in own for index in sampler.batches[number]}
            sampler = sampler.without(Finished.of(taken), dice.randrange(1, 4))
        again = DistributedBatchSampler.from_state_dict(state := sampler.state_dict(True), order, None)
        assert state["order"] is None and set(sampler.order) == left
        assert list(again.batches) == list(sampler.batches), seed


def a_few_steps_of_millions(kind, steps):
    data, seen = torch.arange(2_000_000.0), []
    samplers = {"in order": None, "shuffled": RandomSampler(data)}
    loader = DataLoader(data, 32, sampler=samplers[kind])
    with new_run(run_dir=kind, checkpoint=every(100), stop={"max_steps": steps}) as run:
        run.attach(model := nn.Linear(1, 1), torch.optim.SGD(model.parameters(), lr=0.0))
        tracemalloc.start()
        for batch in run.batches(loader):
            seen += batch.tolist()
            run.step(lambda x: model(x[:, None]).mean(), batch)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return seen, peak


@pytest.mark.parametrize("kind", ["in order", "shuffled"])
def test_a_long_loader_has_no_list_of_indices_in_memory_or_on_disk(cpu, tmp_path, kind):
    seen = []
    for world, steps in ((2, 2), (1, 4), (2, 6)):
        for own_seen, peak in cpu(a_few_steps_of_millions, world, kind, steps):
            seen += own_seen
            assert peak < 6 * MiB, "A list of the indices takes 72 MiB."
        newest = tmp_path / kind / "checkpoints" / names_in(tmp_path / kind)[-1]
        assert sum(sizes_in(newest).values()) < MiB / 4
    assert len(set(seen)) == len(seen) == 320 and (max(seen) == 319) == (kind == "in order")


def with_changing_weights(run):
    """The sampler's weights are lost with the script's variables, so the epoch's order is stored."""
    model = nn.Linear(256, 1)
    run.attach(model, torch.optim.SGD(model.parameters(), lr=0.1))
    sampler = WeightedRandomSampler(model(INPUTS).detach().abs().flatten(), 24)
    for batch in run.batches(DataLoader(INPUTS, 4, sampler=sampler)):
        run.step(lambda inputs: model(inputs).square().mean(), batch)
        sampler.weights[:40] *= 0.1
    for batch in run.batches(
        DataLoader(INPUTS, None, sampler=BatchSampler(RandomSampler(INPUTS), 12, False))
    ):
        run.step(lambda inputs: model(inputs).square().mean(), batch)
    return {"weights": weights_of(model)}


def test_an_order_that_cannot_be_derived_is_stored(cpu):
    assert_all_resume_exactly(cpu(from_each_checkpoint, 2, with_changing_weights))
