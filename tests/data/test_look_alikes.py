"""Sources and losses that look like a mistake, or like each rank's own, and are not."""

from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import toy
from resuming import assert_all_resume_exactly, from_each_checkpoint

ROWS = torch.arange(16.0)[:, None] + 0.5


class InOwnFolder:
    def __init__(self, rank):
        (folder := Path(f"scratch{rank}")).mkdir()
        self.paths = [folder / f"{number}.txt" for number in range(16)]
        for number, path in enumerate(self.paths):
            path.write_text(str(number))

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return ROWS[int(self.paths[index].read_text())] + torch.rand(()) / 10


class WithNotes:
    def __init__(self, _):
        self.rows, self.notes = ROWS, torch.zeros(16)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        self.notes += torch.rand(16)
        return self.rows[index]


def _read_two_epochs():
    seen = []
    for kind in (InOwnFolder, WithNotes):
        with toy.new_run(run_dir=kind.__name__, data={"batch_size": 4}) as run:
            run.attach(torch.nn.Linear(1, 1))
            data = kind(run.rank)
            seen.append([int(row) for _ in run.epochs(2) for batch in run.batches(data) for row in batch])
    return seen


def test_one_data_set_is_sharded_though_the_ranks_store_other_paths_or_notes(cpu, tmp_path):
    for name, first, second in zip(("InOwnFolder", "WithNotes"), *cpu(_read_two_epochs, 2), strict=True):
        assert sorted(first + second) == sorted([*range(16)] * 2)
        assert toy.read(tmp_path, "memory.json", name)["warnings"] == []


def setting_the_epoch_after_an_earlier_loop(run):
    epochs = []
    _, loss_fn = toy.attach(run, epochs=epochs)
    sampler = DistributedSampler(data := toy.make_data(16), 2, run.rank)
    for _ in run.batches(data):
        pass
    for epoch in run.epochs(2):
        sampler.set_epoch(epoch)
        for batch in run.batches(DataLoader(data, 4, sampler=sampler)):
            epochs.append(sampler.epoch)
            run.step(loss_fn, batch)
    return {"epochs": epochs}


def test_the_scripts_first_set_epoch_is_kept_after_an_earlier_loop(cpu):
    by_rank = cpu(from_each_checkpoint, 2, setting_the_epoch_after_an_earlier_loop)
    assert by_rank[0][0]["epochs"] == [0, 0, 1, 1]
    assert_all_resume_exactly(by_rank)


class Items(torch.utils.data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def test_a_loader_of_whole_batches_or_of_missing_examples_is_counted_by_what_it_gives(tmp_path):
    def keep(examples):
        return torch.tensor([each for each in examples if each is not None])

    whole = DataLoader(Items([torch.zeros(3), torch.ones(1)]), 1, collate_fn=lambda one: one[0])
    missing = DataLoader(Items([0.0, 0.0, 0.0, 1.0, None, None]), 3, collate_fn=keep)
    with toy.new_run(run_dir=tmp_path / "run", device="cpu") as run:
        toy.attach(run)
        scores = [run.evaluate(lambda batch: {"mean": batch.mean()}, each) for each in (whole, missing)]
    assert scores == [{"mean": 0.25}] * 2


def _cut_with_a_collective_in_the_loss():
    steps = []
    for name in ("run", "torch"):
        with toy.new_run(run_dir=name, sync="gradient", data={"micro_batch_size": 2}) as run:
            run.attach(model := torch.nn.Linear(3, 1), torch.optim.SGD(model.parameters(), lr=0.1))

            def loss_fn(batch, model=model, reduce=run.all_reduce if name == "run" else dist.all_reduce):
                reduce(torch.ones(1))
                return model(batch).square().mean()

            # Only rank 0's length equals the batch size, so only it checks the cut.
            for batch in run.batches(DataLoader(Items(torch.randn(8, 4 + run.rank, 3)), 4)):
                run.step(loss_fn, batch)
            steps.append(run.steps)
    return steps


def test_a_rank_that_checks_its_cut_alone_makes_no_collective(cpu):
    assert cpu(_cut_with_a_collective_in_the_loss, 2) == [[2, 2]] * 2
