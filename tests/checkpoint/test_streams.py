"""Streams of `datasets` and loaders of torchdata lose no example in a resume."""

import functools
import itertools
import multiprocessing

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from resuming import assert_all_resume_exactly, every, from_each_checkpoint, outcome_of
from toy import weights_of

EXAMPLES, EPOCHS = 36, 3


@functools.cache
def table():
    import datasets

    return datasets.Dataset.from_dict({"number": range(EXAMPLES)})


def numbers(shuffles):
    stream = table().to_iterable_dataset(num_shards=6)
    return stream.shuffle(seed=1, buffer_size=8) if shuffles else stream


def stateful(data, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(data, 4, **options)


def rows():
    return [{"number": number} for number in range(EXAMPLES)]


SOURCES = {
    "stream": lambda: numbers(False).map(lambda batch: batch, batched=True, batch_size=5),
    "shuffled stream": lambda: numbers(True),
    "stateful loader of a stream": lambda: stateful(numbers(False)),
    "stateful loader of a shuffled stream": lambda: stateful(numbers(True)),
    "stateful loader of a data set": lambda: stateful(rows(), shuffle=True),
}
SOURCES_WITH_WORKERS = {
    "loader of a shuffled stream": lambda: DataLoader(numbers(True), 4, num_workers=2),
    "stateful loader of a stream": lambda: stateful(numbers(False), num_workers=2),
    "stateful loader of a shuffled stream": lambda: stateful(
        numbers(True), num_workers=2, persistent_workers=True
    ),
    "stateful loader of a data set": lambda: stateful(rows(), shuffle=True, num_workers=1),
}


def resume_each(has_workers, habit, period):
    # From Python 3.14 on, each of the many workers would import these itself.
    multiprocessing.set_forkserver_preload(["datasets", "torchdata.stateful_dataloader", "paceline"])
    outcomes = {}
    for name, make in (SOURCES_WITH_WORKERS if has_workers else SOURCES).items():

        def script(run, make=make):
            model, source, seen = nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.5)), make(), []
            attached = {"source": source} if habit == "attaches it" and hasattr(source, "state_dict") else {}
            run.attach(model, torch.optim.SGD(model.parameters(), lr=1e-4), seen=seen, **attached)
            stream = getattr(source, "dataset", source)
            for _ in run.epochs(EPOCHS):
                if habit == "pins the epoch" and hasattr(stream, "set_epoch"):
                    stream.set_epoch(0)
                for batch in run.batches(source):
                    seen += batch["number"].tolist()
                    run.step(lambda part: model(part["number"].float()[:, None]).square().mean(), batch)
            # Left to the garbage collector, a loader takes 5 s to end each worker.
            vars(source).update(_iterator=None)
            return {"weights": weights_of(model), "seen": seen}

        outcomes[name] = from_each_checkpoint(script, name, every(period))
    return outcomes


# Each period gives a checkpoint in mid-epoch, and one between two epochs. Loader workers take longer to
# fork from ranks that have all the libraries.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "has_workers", "habit", "period"),
    [
        pytest.param(1, False, "none", 6, marks=pytest.mark.libraries),
        pytest.param(1, False, "attaches it", 6, marks=pytest.mark.libraries),
        pytest.param(1, False, "pins the epoch", 6, marks=pytest.mark.libraries),
        (1, True, "attaches it", 6),
        pytest.param(2, False, "attaches it", 4, marks=pytest.mark.libraries),
        (2, True, "none", 5),
        pytest.param(3, False, "none", 2, marks=pytest.mark.libraries),
        (3, True, "none", 4),
    ],
)
def test_every_epoch_after_a_resume_has_every_example(cpu, tmp_path, world, has_workers, habit, period):
    by_rank = cpu(resume_each, world, has_workers, habit, period, timeout_s=300)
    for name in by_rank[0]:
        seen = itertools.chain.from_iterable(own[name][0]["seen"] for own in by_rank)
        assert sorted(seen) == sorted([*range(EXAMPLES)] * EPOCHS), name
        assert_all_resume_exactly([own[name] for own in by_rank], least=2)
    assert not [path for path in tmp_path.rglob("memory.json") if "inexact_resume" in path.read_text()]


def stopped_at_each(*stops):
    def script(run):
        run.attach(model := nn.Linear(1, 1), torch.optim.SGD(model.parameters(), lr=0.0), seen=(seen := []))
        for batch in run.batches(stateful(numbers(False), num_workers=2)):
            seen += batch["number"].tolist()
            run.step(lambda part: model(part["number"].float()[:, None]).mean(), batch)
        return {"seen": seen}

    return [outcome_of(script, checkpoint=every(100), stop={"max_steps": each}) for each in stops][-1]["seen"]


def test_a_loader_that_is_saved_again_before_each_worker_has_given_a_batch_repeats_nothing(cpu):
    (seen,) = cpu(stopped_at_each, 1, 2, 3, 4, 7, None)
    assert sorted(seen) == [*range(EXAMPLES)]
