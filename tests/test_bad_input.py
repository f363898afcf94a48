"""Each mistake gets one message with its cause and its fix, on every rank."""

import os
import re

import pytest
import torch
from torch import nn

import paceline
import toy


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sync": {"every": 0}}, "sync.every=0 is not allowed. Give a whole number of at least 1, or auto."),
        ({"sync": {"every": 2.5}}, "sync.every=2.5 is not allowed"),
        ({"sync": {"evry": 2}}, "sync.evry is not a key of sync=average. Did you mean sync.every?"),
        ({"sync": {"transport": "pigeon"}}, "Choose one of: auto, shared, collective."),
        ({"sync": 10}, "In Python, give paceline.Average(every=10)."),
        ({"data": {"batch_size": True}}, "data.batch_size=True is not allowed"),
        ({"data": {"shuffle": "maybe"}}, "data.shuffle=maybe is not allowed. Give true or false."),
        ({"memory": {"preallocate": 1.5}}, "memory.preallocate=1.5 is more than the whole device"),
        ({"timeout_s": 0}, "timeout_s=0 is not allowed. Give a number above 0."),
        ({"seed": -1}, "seed=-1 is not allowed"),
        ({"seed": 2**64}, "Give a whole number from 0 to 18446744073709551615."),
        ({"precision": "int8"}, "precision=int8 is not allowed. Choose one of: fp32, bf16, fp16."),
        ({"clip_norm": 0}, "clip_norm=0 is not allowed"),
        ({"data": {"micro_batch_size": 0}}, "data.micro_batch_size=0 is not allowed"),
        ({"stop": {"patience": 2}}, "Set stop.metric"),
        ({"stop": {"mode": "best"}}, "stop.mode=best is not allowed"),
        ({"sync": {"name": "easgd", "alpha": 0}}, "sync.alpha=0 is not allowed"),
        ({"sync": {"name": "diloco", "outer_momentum": 1}}, "of at least 0 and below 1"),
        ({"sync": {"name": "downpour", "reduce": "max"}}, "sync.reduce=max is not allowed"),
        ({"sync": {"name": "async_easgd", "warmup_steps": 5}}, "cannot work with sync=async_easgd"),
        ({"device": "tpu"}, "device=tpu is not allowed"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(paceline.ConfigError, match=re.escape(message)):
        paceline.Config(**settings)


def _batches_of(run, source, **options):
    toy.attach(run)
    list(run.batches(source, **options))


def _nested_passes(run):
    toy.attach(run)
    for _ in run.batches(toy.make_data(200)):
        list(run.batches(toy.make_data(200)))


def _step_with(run, loss_fn):
    toy.attach(run)
    run.step(loss_fn, None)


def _evaluate_with(run, fn, count=4):
    toy.attach(run)
    run.evaluate(fn, toy.make_data(count))


MISTAKES = {
    "run.batches came before run.attach": lambda run: run.batches([1]),
    "The data set is empty": lambda run: _batches_of(run, []),
    "The source is empty": lambda run: _batches_of(run, iter([])),
    "drop_last drops them all": lambda run: _batches_of(
        run, torch.utils.data.DataLoader([1], 2, drop_last=True)
    ),
    "A str is not a source": lambda run: _batches_of(run, "train.txt"),
    "collate_fn has no effect": lambda run: _batches_of(run, iter([1]), collate_fn=list),
    "Only one runs at a time": _nested_passes,
    "has no length": lambda run: run.steps_per_epoch(iter([])),
    "weight is on meta, but this rank trains on cpu": lambda run: run.attach(nn.Linear(1, 1, device="meta")),
    "Run one batch through the model": lambda run: run.attach(nn.LazyLinear(1)),
    "would never be synced": lambda run: run.attach(toy.make_model(), toy.make_optimizer(toy.make_model())),
    "got a list where it needs a torch Module": lambda run: run.attach([toy.make_model()]),
    "run.attach was already called": lambda run: (toy.attach(run), toy.attach(run)),
    "scheduler does not schedule an attached optimizer": lambda run: toy.attach(run, scheduler=3),
    "loss_fn returned a tensor of shape (2,)": lambda run: _step_with(run, lambda batch: torch.ones(2)),
    "Return a dict": lambda run: _evaluate_with(run, lambda batch: 1.0),
    "The score x has shape (4, 6)": lambda run: _evaluate_with(run, lambda batch: {"x": batch[0]}),
    "The source given to run.evaluate is empty": lambda run: _evaluate_with(run, dict, count=0),
    "run.log(x=...) has shape (2,)": lambda run: run.log(x=torch.ones(2)),
}
DISAGREEMENTS = {
    "weight is float32 of shape (1, 2) on rank 0, but float32 of shape (2, 2) on rank 1": (
        lambda run: run.attach(nn.Linear(2, 1 + run.rank))
    ),
    "weight.requires_grad is False on rank 0, but True on rank 1": (
        lambda run: run.attach(nn.Linear(2, 1).requires_grad_(run.rank > 0))
    ),
    "the source is 5 examples on rank 0, but 6 examples on rank 1": (
        lambda run: _batches_of(run, range(5 + run.rank))
    ),
}


def _make_each(messages):
    errors = []
    for index, message in enumerate(messages):
        try:
            with toy.new_run(run_dir=f"run{index}") as run:
                (MISTAKES | DISAGREEMENTS)[message](run)
        except paceline.PacelineError as error:
            errors.append(str(error))
    return errors


@pytest.mark.parametrize("world", [1, 2, 3])
def test_a_mistake_in_the_script_is_explained_on_every_rank(cpu, world):
    messages = list(MISTAKES | DISAGREEMENTS if world > 1 else MISTAKES)
    for errors in cpu(_make_each, world, messages):
        for message, error in zip(messages, errors, strict=True):
            assert message in error


def _start(**settings):
    with toy.new_run(**settings) as run:
        run.attach(toy.make_model())


def _start_with_own_period():
    _start(sync=paceline.Average(every=5 + int(os.environ["RANK"]) // 2))


def test_different_configs_are_named(cpu):
    toy.assert_all_fail(cpu.outcomes(_start_with_own_period, 3), "sync.every is 5 on rank 0, but 6 on rank 2")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "cuda"}, "torch finds no GPU"),
        ({"backend": "nccl"}, "backend=nccl needs GPUs"),
        ({"run_dir": "/proc/paceline"}, "run_dir=/proc/paceline cannot be written"),
        ({"memory": {"limit": "50MiB"}}, "memory.limit=50MiB"),
    ],
)
def test_a_setting_that_this_machine_cannot_meet_ends_all_ranks(cpu, settings, message):
    toy.assert_all_fail(cpu.outcomes(_start, 2, **settings), message)


@pytest.mark.parametrize(
    ("world", "settings", "message"),
    [
        (3, {}, "more ranks (3) than GPUs for them (2)"),
        (2, {}, "0.weight is on cpu, but this rank trains on cuda:"),
        (2, {"memory": {"preallocate": 0.9, "limit": "1GiB"}}, "memory.preallocate=0.9"),
        (2, {"sync": {"transport": "shared"}}, "the ranks train on GPUs"),
    ],
)
def test_a_mistake_with_gpus_ends_all_ranks(sim, world, settings, message):
    toy.assert_all_fail(sim.outcomes(_start, world, env={"GPUSIM_DEVICES": 2}, **settings), message)


def _files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_finished_run_is_not_overwritten(cpu, tmp_path):
    cpu(_start, 2)
    before = _files(tmp_path / "run")
    toy.assert_all_fail(cpu.outcomes(_start, 2), "holds a finished run")
    assert _files(tmp_path / "run") == before


def test_someone_elses_files_are_not_overwritten(cpu, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/model.safetensors").write_text("precious")
    toy.assert_all_fail(cpu.outcomes(_start), "not from a Paceline run")
    assert _files(tmp_path / "run") == {"model.safetensors": b"precious"}


def _start_inside_another():
    with toy.new_run():
        _start()


def test_a_failed_run_starts_again_and_keeps_its_old_files(cpu, tmp_path):
    toy.assert_all_fail(cpu.outcomes(_start_inside_another), "Another job is writing to")
    cpu(_start)
    assert toy.read(tmp_path, "summary.json")["status"] == "finished"
    assert toy.read(tmp_path, "attempt-1/summary.json")["status"] == "failed"
