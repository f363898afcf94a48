"""Each example is used once in an epoch, or the run says why not."""

import itertools
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    random_split,
)
from tqdm import tqdm

import paceline
import toy

COUNT = 48
ALL = list(range(COUNT))


class Files(Dataset):
    """Augments from a generator of its own, which loading on trial must leave alone."""

    def __init__(self, numbers, seed):
        self.names, self.rng = [f"{number}.png" for number in numbers], np.random.default_rng(seed)

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return int(self.names[index][:-4]), self.rng.random() + random.random()


class Computed(Dataset):
    def __init__(self, first, step, seed):
        self.first, self.step, self.seed, self.rng = first, step, seed, random.Random(seed)

    def __len__(self):
        return COUNT // self.step

    def __getitem__(self, index):
        return self.first + index * self.step, self.rng.random()


class Listing:
    def __init__(self, order, **attributes):
        self.order = order
        vars(self).update(attributes)

    def __len__(self):
        return len(self.order())

    def __iter__(self):
        return iter(self.order())


class Stream(IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples())


def shuffled(items):
    return random.sample(list(items), len(items))


def loader(data=ALL, **settings):
    return DataLoader(data, 4, **settings)


def files_of(rank, count, size):
    for file in shuffled(range(count))[rank::2]:
        yield from range(file * size, (file + 1) * size)


ONCE = {
    "bar": lambda rank: tqdm(loader(shuffle=True), disable=True),
    "bar over uneven parts": lambda rank: tqdm(loader(ALL[:20] if rank else ALL[20:]), disable=True),
    "own subset": lambda rank: loader(Subset(ALL, range(rank, COUNT, 2)), shuffle=True),
    "own list": lambda rank: ALL[:17] if rank else ALL[17:],
    "own tensors": lambda rank: TensorDataset(torch.arange(COUNT)[rank::2], torch.ones(COUNT // 2)),
    "own parts joined": lambda rank: ConcatDataset([ALL[rank:24:2], ALL[24 + rank :: 2]]),
    "own files": lambda rank: loader(Files(ALL[rank::2], seed=0)),
    "own by arithmetic": lambda rank: Computed(rank, 2, seed=rank),
    "augmented files": lambda rank: loader(Files(ALL, seed=rank)),
    "augmented by rank": lambda rank: Computed(0, 1, seed=rank),
    "sampler that only knows the ranks": lambda rank: loader(
        sampler=Listing(lambda: shuffled(ALL), rank=rank, world_size=2)
    ),
    "sampler that shards in silence": lambda rank: loader(sampler=Listing(lambda: shuffled(ALL[rank::2]))),
    "sampler for one replica": lambda rank: loader(sampler=DistributedSampler(ALL, 1, 0)),
    "own stream, shuffled": lambda rank: Stream(lambda: shuffled(ALL[rank::2])),
    "own loader, enumerated": lambda rank: (batch for _, batch in enumerate(loader(ALL[rank::2]))),
}
SILENT = {
    "constant batches": lambda rank: itertools.repeat(torch.arange(8.0), 20),
    "constant examples": lambda rank: torch.zeros(COUNT),
    "step numbers": lambda rank: iter(range(20)),
    "with replacement": lambda rank: (torch.randint(200, (8,)) for _ in range(40)),
    "equal positions": lambda rank: ((torch.randn(8), torch.arange(8)) for _ in range(20)),
    "padded shards": lambda rank: loader(ALL[:5], sampler=DistributedSampler(ALL[:5])),
}
REPEATED = {
    "enumerate": lambda rank: enumerate(loader()),
    "zip, shuffled": lambda rank: zip(loader(shuffle=True), loader(), strict=True),
    "generator, shuffled": lambda rank: (batch for batch in loader(shuffle=True)),
    "whole stream": lambda rank: Stream(lambda: ALL),
    "augmented stream": lambda rank: Stream(lambda: ((n, random.random()) for n in ALL)),
    "cut after a shuffle": lambda rank: Stream(lambda: files_of(rank, 12, 4)),
    "copied by workers": lambda rank: loader(
        Stream(lambda: ALL[rank::2]), num_workers=2, multiprocessing_context="fork"
    ),
    "samplers' seeds": lambda rank: loader(sampler=DistributedSampler(ALL, seed=rank)),
    "indices": lambda rank: loader(sampler=SubsetRandomSampler(shuffled(ALL)[:36])),
}
DIFFERING = {
    "shuffled list": lambda rank: shuffled(ALL),
    "cut twice": lambda rank: loader(ALL[rank::2], sampler=DistributedSampler(ALL[rank::2])),
}


def new_run(name, **settings):
    return toy.new_run(run_dir=f"run-{name}", data={"batch_size": 4}, **settings)


def kinds(run):
    return [finding.kind for finding in run._runtime.worker.findings.all()]


def numbers(batch):
    return torch.as_tensor(batch[0] if isinstance(batch, list | tuple) else batch).reshape(-1).tolist()


def _train_and_score():
    results = {}
    for number, (name, make) in enumerate((ONCE | SILENT | REPEATED | DIFFERING).items()):
        with new_run(number) as run:
            run.attach(torch.nn.Linear(1, 1))
            trained = [n for batch in run.batches(make(run.rank)) for n in numbers(batch)]
            scored = []
            if name in ONCE:
                run.evaluate(lambda batch, seen=scored: seen.extend(numbers(batch)) or {}, make(run.rank))
            results[name] = trained, scored, kinds(run)
    return results


def test_each_example_is_used_once_or_the_run_warns(cpu):
    first, second = cpu(_train_and_score, 2)
    for name in ONCE:
        assert [sorted(first[name][use] + second[name][use]) for use in (0, 1)] == [ALL, ALL], name
    expected = {name: [] for name in ONCE | SILENT}
    expected |= {name: ["duplicate_examples"] for name in REPEATED}
    expected |= {name: ["data_differs"] for name in DIFFERING}
    assert {name: found for name, (_, _, found) in first.items()} == expected


def _warnings_in_endless_streams():
    streams = [lambda rank: itertools.count(), lambda rank: files_of(rank, 20, 10**6)]
    found = []
    for number, examples in enumerate(streams):
        with new_run(number) as run:
            run.attach(torch.nn.Linear(1, 1))
            for _ in run.batches(Stream(lambda examples=examples: examples(run.rank))):
                time.sleep(0.02)
                if any(run.gather(bool(kinds(run)))) or run.steps > 500:
                    found.append(kinds(run))
                    break
    return found


def test_a_long_stream_is_warned_of_while_it_runs(cpu):
    assert cpu(_warnings_in_endless_streams, 2)[0] == [["duplicate_examples"]] * 2


class Reshuffling:
    def __init__(self, rank):
        self.indices, self.rng = ALL[rank::2], random.Random(rank)

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        self.rng.shuffle(self.indices)
        return iter(self.indices)


def _draws_with_and_without_a_run():
    with new_run(0) as run:
        run.attach(torch.nn.Linear(1, 1))
        results = []
        for batches in (run.batches, iter):
            random.seed(run.rank)
            data = loader(Computed(0, 1, seed=run.rank), sampler=Reshuffling(run.rank))
            results.append([[part.tolist() for part in batch] for batch in batches(data)] + [random.random()])
        return results


def test_comparing_changes_no_generator_and_no_sampler(cpu):
    for ours, plain in cpu(_draws_with_and_without_a_run, 2):
        assert ours == plain


def _split_late_and_miscount():
    with new_run(0) as run:
        run.attach(torch.nn.Linear(1, 1))
        train, valid = random_split(ALL, [44, 4])
        seen = [n for batch in run.batches(loader(train, shuffle=True)) for n in numbers(batch)]
        run.evaluate(lambda batch: seen.extend(numbers(batch)) or {}, valid)
        steps = run.steps_per_epoch(own := loader(ALL[run.rank :: 2]))
        counts = steps, len(list(run.batches(own))), run.steps_per_epoch(own)
        list(run.batches(range(9)))
        return seen, counts, kinds(run)


def test_a_late_split_follows_rank_0_and_surprising_step_counts_are_named(cpu):
    (first, counts, found), (second, _, _) = cpu(_split_late_and_miscount, 2)
    assert sorted(first + second) == ALL
    assert (counts, found) == ((3, 6, 6), ["data_differs", "steps_per_epoch", "range_source"])


class Layer:
    def __init__(self, inner):
        self.inner, self.epoch = inner, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.inner)

    def __iter__(self):
        return iter(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


@pytest.mark.parametrize(
    ("own", "epochs"),
    [
        ([None] * 3, [0, 1, 2]),
        ([7, 8, 9], [7, 8, 9]),
        ([1, 2, 3], [1, 2, 3]),
        ([0, 0, 0], [0, 0, 0]),
        ([5, None, None], [5, 5, 5]),
    ],
)
def test_every_layer_gets_the_epoch_unless_the_script_sets_it(tmp_path, own, epochs):
    data, sampler = Layer(ALL), Layer(range(8))
    batches = Layer(BatchSampler(sampler, 4, False))
    source, seen = DataLoader(Subset(data, range(8)), batch_sampler=batches), []
    with toy.new_run(run_dir=tmp_path / "run", device="cpu") as run:
        run.attach(torch.nn.Linear(1, 1))
        for epoch in run.epochs(3):
            if own[epoch] is not None:
                data.set_epoch(own[epoch])
            seen.append({(data.epoch, sampler.epoch, batches.epoch) for _ in run.batches(source)})
    assert seen == [{(epochs[epoch], epoch, epoch)} for epoch in range(3)]


class Remembering(IterableDataset):
    def __init__(self, rank):
        self.rank, self.epoch, self.place = rank, 0, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        while self.place < 8:
            self.place += 1
            yield 100 * self.epoch + 2 * self.place + self.rank
        self.place = 0

    def state_dict(self):
        return {"epoch": self.epoch, "place": self.place}

    def load_state_dict(self, state):
        vars(self).update(state)


def _hugging_face(rank, kind):
    import datasets
    from datasets.distributed import split_dataset_by_node

    table = datasets.Dataset.from_dict({"n": ALL[:16]})
    stream = table.to_iterable_dataset(num_shards=4)
    return {
        "whole": stream,
        "in a loader": loader(stream),
        "split": split_dataset_by_node(stream, rank, 2),
        "filtered": stream.filter(lambda example: example["n"] % 2 == rank),
        "own table": table.shard(2, rank),
    }[kind]


def _epochs_of(name, make, stops):
    seen = [[], [], []]
    for stop in stops:
        with new_run(name, stop={"max_steps": stop}, checkpoint={"every": 1}) as run:
            run.attach(torch.nn.Linear(1, 1))
            source = make(run.rank)
            for epoch in run.epochs(3):
                for batch in run.batches(source):
                    seen[epoch] += numbers(batch["n"] if isinstance(batch, dict) else batch)
            assert not kinds(run), (name, kinds(run))
    return seen


def _whole_and_resumed(names):
    makers = {
        "own list": lambda rank: ALL[:7] if rank else ALL[7:16],
        "bar": lambda rank: tqdm(loader(ALL[:16], shuffle=True), disable=True),
        "state": Remembering,
    }
    results = {}
    for name in names:
        make = makers.get(name, lambda rank, kind=name: _hugging_face(rank, kind))
        results[name] = _epochs_of(name, make, [None]), _epochs_of(f"{name}-cut", make, [1, 2, 3, None])
    return results


@pytest.mark.parametrize(
    "names",
    [
        ["own list", "bar", "state"],
        pytest.param(["whole", "in a loader", "split", "filtered", "own table"], marks=pytest.mark.slow),
    ],
    ids=["torch", "hugging face"],
)
def test_sources_are_cut_once_and_resume_exactly(cpu, names):
    first, second = cpu(_whole_and_resumed, 2, names, env={"HF_HOME": "hub"})
    for name in names:
        assert first[name][0] == first[name][1] and second[name][0] == second[name][1], name
        for epoch, (ours, theirs) in enumerate(zip(first[name][0], second[name][0], strict=True)):
            start = 100 * epoch + 2 if name == "state" else 0
            assert sorted(ours + theirs) == list(range(start, start + 16)), name


def _train_on_graphs():
    found = []
    for number, count in enumerate((None, lambda batch: len(batch[1]))):
        with new_run(number, sync=paceline.Gradient()) as run:
            model = torch.nn.Linear(3, 1)
            run.attach(model, torch.optim.SGD(model.parameters(), lr=0.1))
            graphs = ((torch.randn(nodes, 3), torch.randn(2)) for nodes in (9, 30, 14, 21))
            for batch in run.batches(graphs, count=count):
                run.step(lambda batch, model=model: model(batch[0]).mean(), batch)
            found.append(kinds(run))
    return found


def test_a_doubtful_count_that_weights_gradients_is_warned_of(cpu):
    assert cpu(_train_on_graphs, 2) == [[["guessed_count"], []]] * 2
