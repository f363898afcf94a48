"""Each kind of source, seeds, and batches of any shape."""

import collections
import dataclasses
import functools
import gc
import multiprocessing
import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    WeightedRandomSampler,
    random_split,
)

import paceline
import toy
from paceline.data.batch import count_examples, to_device
from paceline.data.inspection import check_source
from paceline.data.sharding import Sharder
from paceline.distributed.topology import DataShard
from paceline.records.findings import Findings


class Counting(IterableDataset):
    def __init__(self, start, count):
        self.numbers = range(start, start + count)

    def __iter__(self):
        return iter(self.numbers)


def _own_generator(run):
    return torch.Generator().manual_seed(run.rank)


NUMBERS = list(range(101))
SHARDED = {
    "list": lambda run: NUMBERS,
    "tensor": lambda run: torch.arange(101),
    "shuffled loader": lambda run: DataLoader(NUMBERS, batch_size=7, shuffle=True),
    "loader with a generator": lambda run: DataLoader(
        NUMBERS, 7, shuffle=True, generator=_own_generator(run)
    ),
    "weighted sampler": lambda run: DataLoader(
        NUMBERS, 7, sampler=WeightedRandomSampler([1] * 101, 101, False)
    ),
    "persistent workers": lambda run: DataLoader(
        NUMBERS, 7, shuffle=True, num_workers=1, persistent_workers=True
    ),
    "batch sampler": lambda run: DataLoader(NUMBERS, batch_sampler=[NUMBERS[:50], NUMBERS[50:]]),
}


def _two_passes(makers, **data):
    with toy.new_run(data=paceline.DataConfig(batch_size=8, **data)) as run:
        sources = {name: SHARDED[name](run) for name in makers}
        steps = {name: run.steps_per_epoch(source) for name, source in sources.items()}
        toy.attach(run)
        return {
            name: (steps[name], [[batch.tolist() for batch in run.batches(source)] for _ in run.epochs(2)])
            for name, source in sources.items()
        }


@pytest.mark.parametrize("world", [1, 2, 3])
def test_sharded_sources_give_each_example_once_and_every_rank_equal_steps(cpu, world):
    ranks = cpu(_two_passes, world, list(SHARDED))
    for name in SHARDED:
        steps = ranks[0][name][0]
        for epoch in range(2):
            assert [len(rank[name][1][epoch]) for rank in ranks] == [steps] * world, name
            assert sorted(x for rank in ranks for batch in rank[name][1][epoch] for x in batch) == NUMBERS, (
                name
            )
        first, second = ranks[0][name][1]
        if name != "batch sampler":
            assert first != second, name
            assert len(first[0]) == (8 if name in ("list", "tensor") else 7), name


def test_data_keys_apply_to_a_data_set(cpu):
    ranks = cpu(_two_passes, 2, ["list"], shuffle=False, drop_last=True, num_workers=1)
    for rank, seen in enumerate(ranks):
        batches = [NUMBERS[start : start + 8] for start in range(8 * rank, 96, 16)]
        assert seen["list"] == (6, [batches, batches])


def _streams():
    with toy.new_run(data=paceline.DataConfig(batch_size=2)) as run:
        toy.attach(run)
        own = Counting(10 * run.rank, 3 + 2 * run.rank)
        sharded = DataLoader(NUMBERS[:8], batch_size=4, sampler=DistributedSampler(NUMBERS[:8]))
        return {
            "bare": [batch.tolist() for batch in run.batches(own)],
            "collated": list(run.batches(own, collate_fn=sum)),
            "loader": [batch.tolist() for batch in run.batches(DataLoader(own, batch_size=4))],
            "iterable": list(run.batches(iter("ab"[: run.rank + 1]))),
            "sharded": [batch.tolist() for _ in run.epochs(2) for batch in run.batches(sharded)],
        }


def test_streams_are_each_ranks_own(cpu):
    first, second = cpu(_streams, 2)
    assert (first["bare"], second["bare"]) == ([[0, 1], [2]], [[10, 11], [12, 13], [14]])
    assert (first["collated"], second["collated"]) == ([1, 2], [21, 25, 14])
    assert (first["loader"], second["loader"]) == ([[0, 1, 2]], [[10, 11, 12, 13], [14]])
    assert (first["iterable"], second["iterable"]) == (["a"], ["a", "b"])
    for ours, theirs in zip(first["sharded"], second["sharded"], strict=True):
        assert sorted(ours + theirs) == NUMBERS[:8]
    assert first["sharded"][0] != first["sharded"][1]


class WorkerIds(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return os.getpid()


def _loader_settings():
    with toy.new_run() as run:
        toy.attach(run)
        loader = DataLoader(WorkerIds(), 2, num_workers=1, persistent_workers=True, collate_fn=set)
        pids = [pid for _ in run.epochs(2) for batch in run.batches(loader) for pid in batch]
        return len(pids), len(set(pids)), os.getpid() in pids, len(list(loader))


def test_a_resharded_loader_keeps_its_workers_and_collator_and_is_not_changed(cpu, tmp_path):
    assert cpu(_loader_settings, 2) == [(4, 1, False, 4)] * 2
    assert toy.read(tmp_path, "summary.json")["batch_size"] == 2


def _draws():
    def draw():
        return (
            random.random(),
            np.random.rand(),
            torch.rand(1).item(),
            torch.rand(1, device=run.device).item(),
        )

    with toy.new_run(seed=3) as run:
        before = (*draw(), random_split(NUMBERS, [90, 11])[1].indices)
        run.attach(torch.nn.Linear(1, 1).to(run.device))
        return before, draw()


def _check_draws(ranks):
    before, after = zip(*ranks, strict=True)
    assert all(draws == before[0] for draws in before)
    assert all(len(set(generator)) == len(ranks) for generator in zip(*after, strict=True))


def test_generators_agree_until_attach_and_differ_after(cpu):
    _check_draws(cpu(_draws, 3))


def test_gpu_generators_agree_until_attach_and_differ_after(cuda):
    _check_draws(cuda(_draws, 2))


Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    name: str


def _move_nested():
    one = torch.ones(3)
    packed = torch.nn.utils.rnn.pack_sequence([one, one[:2]])
    batch = [
        Pair(one, None),
        {"a": (one.expand(2, 3), "text")},
        collections.UserDict(b=one),
        Record(one, "n"),
        packed,
    ]
    pair, mapping, encoding, record, packed = to_device(batch, torch.device("cuda", 0))
    moved = [pair.x, mapping["a"][0], encoding["b"], record.x, packed.data]
    return (
        [(tensor.device.type, tensor.sum().item()) for tensor in moved],
        (type(encoding).__name__, mapping["a"][1], record.name),
        (batch[2]["b"].device.type, packed.batch_sizes.device.type),
    )


def test_nested_batches_reach_the_gpu_with_their_types(cuda):
    ((tensors, kept, on_host),) = cuda(_move_nested)
    assert tensors == [("cuda", total) for total in (3, 6, 3, 3, 5)]
    assert (kept, on_host) == (("UserDict", "text", "n"), ("cpu", "cpu"))


@pytest.mark.parametrize(
    ("batch", "count"),
    [
        ((torch.tensor(1), torch.ones(5, 2)), 5),
        ([torch.ones(4), torch.ones(4)], 4),
        ({"text": ["a", "b", "c"]}, 3),
        (Record(np.ones((7, 2)), "n"), 7),
        ("text", None),
    ],
)
def test_examples_are_counted_in_any_batch(batch, count):
    assert count_examples(batch) == count


def _load_own_indices():
    with toy.new_run() as run:
        toy.attach(run)
        own = torch.utils.data.SubsetRandomSampler(range(run.rank, 40, 2))
        loader = DataLoader(range(40), batch_size=4, sampler=own)
        seen = sorted(number for batch in run.batches(loader) for number in batch.tolist())
        return seen, run.steps_per_epoch(loader), run.evaluate(lambda b: {"mean": b.double().mean()}, loader)


def test_samplers_that_list_each_ranks_examples_are_not_sharded_again(cpu):
    assert cpu(_load_own_indices, 2) == [(list(range(rank, 40, 2)), 5, {"mean": 19.5}) for rank in (0, 1)]


@pytest.mark.parametrize(
    "source", [{"x": torch.ones(9), "y": torch.ones(9)}, (torch.ones(9, 2), torch.ones(9))]
)
def test_columns_are_not_taken_for_examples(source):
    with pytest.raises(paceline.PacelineError, match="TensorDataset"):
        check_source(source, None)


def _sizes_that_the_model_sees(cases):
    sizes = {}
    for name, (has_norm, make_source, settings) in cases.items():
        with toy.new_run(run_dir=name, **settings) as run:
            model = toy.make_model() if has_norm else torch.nn.Linear(6, 3)
            run.attach(model, toy.make_optimizer(model))
            seen = sizes[name] = []
            model.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.append(len(inputs[0])))
            for batch in run.batches(make_source(toy.make_data(17))):
                run.step(functools.partial(toy.loss_of, model), batch)
    return sizes


def _as_it_is(examples):
    return examples


def test_batch_norm_is_spared_a_batch_of_one_and_other_models_keep_plain_batches(cpu):
    eights, parts = {"data": {"batch_size": 8}}, {"data": {"batch_size": 17, "micro_batch_size": 4}}
    cases = {
        "norm": (True, _as_it_is, eights),
        "plain": (False, _as_it_is, eights),
        "norm in parts": (True, _as_it_is, parts),
        "plain in parts": (False, _as_it_is, parts),
    }
    assert cpu(_sizes_that_the_model_sees, 1, cases) == [
        {
            "norm": [8, 5, 4],
            "plain": [8, 8, 1],
            "norm in parts": [4, 3, 4, 3, 3],
            "plain in parts": [4, 4, 4, 4, 1],
        }
    ]


def test_batch_norm_is_spared_a_batch_of_one_from_an_asynchronous_rules_queue(cpu):
    loader = functools.partial(DataLoader, batch_size=8)
    ranks = cpu(_sizes_that_the_model_sees, 2, {"queue": (True, loader, {"sync": paceline.AsyncEasgd()})})
    assert sorted(size for rank in ranks for size in rank["queue"]) == [4, 5, 8]


@pytest.mark.parametrize(
    ("batch_size", "is_trial", "sizes"), [("auto", False, [8, 5, 4]), (8, True, [8, 5, 4]), (8, False, None)]
)
def test_one_device_evens_out_a_loader_only_where_the_user_did_not_choose_its_last_batch(
    batch_size, is_trial, sizes
):
    sharder = Sharder(paceline.DataConfig(batch_size=batch_size), 0, DataShard(0, 1), False, Findings(0))
    sharder.attach(toy.make_model(), is_trial)
    sampler = sharder.sampler_for(
        DataLoader(range(17), 8, shuffle=True), 8, 0, all_gather=lambda value: [value]
    )
    assert (sampler and [len(batch) for batch in sampler.batches]) == sizes


def _workers_left_after_a_stop():
    def train(run):
        toy.attach(run)
        loader = DataLoader(range(40), 4, num_workers=1, persistent_workers=True)
        for _ in run.epochs(2):
            list(run.batches(loader))

    gc.disable()
    with toy.new_run(stop={"max_steps": 2}) as run:
        train(run)
    return len(multiprocessing.active_children())


def test_a_stopped_run_lets_go_of_persistent_workers(cpu):
    assert cpu(_workers_left_after_a_stop) == [0]


class OpenedInWorker:
    offset = None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index + self.offset


def _open_in_worker(_):
    dataset = torch.utils.data.get_worker_info().dataset
    dataset.offset = 10 if type(dataset) is OpenedInWorker else 0


def _load_after_worker_init():
    with toy.new_run() as run:
        toy.attach(run)
        loader = DataLoader(OpenedInWorker(), 2, num_workers=1, worker_init_fn=_open_in_worker)
        return [batch.tolist() for batch in run.batches(loader)]


def test_a_worker_init_fn_gets_the_scripts_own_data_set(cpu):
    assert cpu(_load_after_worker_init) == [[[10, 11], [12, 13]]]


class Advancing(DataLoader):
    def __iter__(self):
        if isinstance(self.dataset, OpenedInWorker):
            self.dataset.offset = (self.dataset.offset or 0) + 10
        return super().__iter__()


def _load_through_a_subclass(context):
    with toy.new_run() as run:
        toy.attach(run)
        loader = Advancing(OpenedInWorker(), 2, num_workers=1, multiprocessing_context=context)
        return [batch.tolist() for _ in run.epochs(2) for batch in run.batches(loader)]


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_see_what_a_loaders_subclass_sets_in_its_data_set(cpu, context):
    assert cpu(_load_through_a_subclass, 2, context) == [[[10, 11], [20, 21]], [[12, 13], [22, 23]]]
