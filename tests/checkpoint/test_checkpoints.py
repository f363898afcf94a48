"""When checkpoints are taken and what they cost, and folders that are damaged, full or in conflict."""

import itertools
import json
import os
import resource
import shutil
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from torch import nn

import budgeted
import paceline
from economy import count_every_run
from paceline.settings import MiB
from resuming import (
    DATA,
    assert_all_resume_exactly,
    differences,
    every,
    from_each_checkpoint,
    make_parts,
    names_in,
    outcome_of,
    training,
)
from toy import assert_all_fail, attach, make_data, new_run, read, weights_of


def crash_at_step_9(run):
    assert run.steps < 9 or Path("mended").exists()


CRASHING = partial(training, in_step=crash_at_step_9)


@pytest.fixture
def crashed(cpu, tmp_path):
    """The newest of the checkpoints of steps 4 and 8."""
    cpu.outcomes(outcome_of, 2, CRASHING, checkpoint=every(4, keep=2))
    (tmp_path / "mended").touch()
    assert names_in(tmp_path / "run") == ["step-00000004", "step-00000008"]
    return tmp_path / "run/checkpoints/step-00000008"


def resumed_and_whole(**settings):
    return outcome_of(CRASHING, **settings), outcome_of(training, "whole")


def truncate(path):
    os.truncate(path, path.stat().st_size - 1)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-40] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["rank1.safetensors", "checkpoint.json"])
@pytest.mark.parametrize("harm", [lambda path: os.truncate(path, 99), flip_a_bit, Path.unlink])
def test_a_damaged_checkpoint_gives_way_to_the_last_good_one(cpu, tmp_path, crashed, name, harm):
    harm(crashed / name)
    outcomes = cpu.outcomes(resumed_and_whole, 2)
    assert f"step-00000008 is damaged: {name}" in outcomes[0].output
    assert "the last good one, step-00000004" in outcomes[0].output
    assert not any(differences(*each.value) for each in outcomes)
    assert (tmp_path / "run/attempt-1/step-00000008/rank0.safetensors").exists()


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name[0] != "."}


def assert_refused(cpu, folder, *phrases, script=training, **settings):
    before = files_in(folder / "run/checkpoints")
    assert_all_fail(cpu.outcomes(outcome_of, 2, script, **settings), *phrases)
    assert files_in(folder / "run/checkpoints") == before


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_over(cpu, tmp_path, crashed):
    for path in crashed.parent.glob("*/rank0.safetensors"):
        truncate(path)
    assert_refused(cpu, tmp_path, "Every checkpoint", "in step-00000004, rank0.safetensors fails")


def test_a_newer_format_is_refused(cpu, tmp_path, crashed):
    manifest = json.loads((crashed / "checkpoint.json").read_text())
    assert manifest["format"] == 2
    (crashed / "checkpoint.json").write_text(json.dumps(manifest | {"format": 3}))
    assert_refused(cpu, tmp_path, "format 3", "Upgrade")


def another_model(run):
    model = nn.Sequential(nn.Linear(6, 17))
    run.attach(model, torch.optim.AdamW(model.parameters()))


def another_optimizer(run):
    run.attach(*make_parts(run, torch.optim.SGD)[:2])


def less_data(run):
    return make_data(30)


def test_what_conflicts_with_the_checkpoint_is_named_and_changes_nothing(cpu, tmp_path, crashed):
    refused = partial(assert_refused, cpu, tmp_path)
    refused("sync is average there, but diloco here", sync=paceline.Diloco())
    refused("sync.every is 10 there, but 5 here", "seed is 0 there", seed=1, sync=paceline.Average(every=5))
    refused("data.batch_size is 4 there, but 8 here", data=paceline.DataConfig(batch_size=8))
    refused("0.weight is float32 of shape (16, 6) there", script=another_model)
    refused("optimizer 0 is AdamW there, but SGD here", script=another_optimizer)
    refused("length is 38 there, but 30 here", script=partial(training, source=less_data))
    free = {"checkpoint": every(3), "timeout_s": 30, "sync": paceline.Average(transport="collective")}
    for resumed, whole in cpu(resumed_and_whole, 2, **free):
        assert not differences(whole["weights"], resumed["weights"])


def test_a_checkpoint_is_made_of_plain_safetensors_files(crashed):
    with safe_open(crashed / "rank1.safetensors", "pt") as file:
        assert file.get_tensor("model/weights/0.weight").shape == (16, 6)
        assert json.loads(file.metadata()["state"])


def limit_files_from_step_5(run):
    if (run.rank, run.steps) == (1, 5) and not Path("mended").exists():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
    crash_at_step_9(run)


def test_a_save_that_one_rank_cannot_write_leaves_the_last_good_one(cpu, tmp_path):
    script = partial(training, in_step=limit_files_from_step_5)
    output = cpu.outcomes(outcome_of, 2, script, checkpoint=every(4, keep=1))[0].output
    assert "File too large on rank 1. The last good one, step-00000004, is kept." in output
    assert names_in(tmp_path / "run") == ["step-00000004"]
    (tmp_path / "mended").touch()
    assert not any(differences(*pair) for pair in cpu(resumed_and_whole, 2))


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "run").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill_the_disk_at_step_5(run):
    if (run.rank, run.steps) == (0, 5):
        with pytest.raises(OSError, match="No space"):
            (run.dir / "filler").write_bytes(bytes(2 * MiB))


def test_a_full_disk_leaves_the_last_good_checkpoint(cpu, tmp_path, small_disk):
    script = partial(training, in_step=fill_the_disk_at_step_5)
    outcomes = cpu.outcomes(outcome_of, 2, script, checkpoint=every(4, keep=1))
    assert "The last good one, step-00000004, is kept." in outcomes[0].output
    assert "Traceback" not in outcomes[0].output
    assert_all_fail(outcomes, "model.safetensors", "Free some space")
    (small_disk / "filler").unlink()
    (tmp_path / "mended").touch()
    assert not any(differences(*pair) for pair in cpu(resumed_and_whole, 2))


def test_checkpoints_are_taken_by_time(cpu, tmp_path):
    checkpoint = paceline.CheckpointConfig(every_s=0.2, keep=100)
    script = partial(training, in_step=dawdle, period=100)
    assert_all_resume_exactly(cpu(from_each_checkpoint, 2, script, checkpoint=checkpoint), least=2)


def dawdle(run):
    time.sleep(0.1 * (run.dir.name == "saved" and run.rank == 1))


def second_job():
    with new_run(checkpoint=every(1)) as run:
        _, loss_fn = attach(run)
        for batch in run.batches(DATA):
            run.step(loss_fn, batch)
        before = files_in(run.dir / "checkpoints")
        with pytest.raises(paceline.ConfigError) as refusal, new_run():
            pass
        return str(refusal.value), before == files_in(run.dir / "checkpoints")


def test_two_jobs_cannot_write_one_folder(cpu, tmp_path):
    [(message, is_untouched)] = cpu(second_job)
    assert "Another job is writing" in message and is_untouched
    assert read(tmp_path, "summary.json")["status"] == "finished"


def attach_a_number():
    with new_run(checkpoint=every(1)) as run:
        attach(run, epoch=3)


def test_what_cannot_be_restored_is_refused_at_attach(cpu):
    assert_all_fail(cpu.outcomes(attach_a_number), "epoch, a int, cannot be restored", "attach that")


def diverge(run):
    model, loss_fn = attach(run)
    for batch in run.batches(DATA):
        run.step(loss_fn, batch)
        if (run.rank, run.steps) == (1, 2):
            model[0].weight.data.fill_(torch.nan)


def test_nan_never_displaces_a_good_checkpoint(cpu, tmp_path):
    outcomes = cpu.outcomes(outcome_of, 2, diverge, checkpoint=every(1, keep=1))
    assert_all_fail(outcomes, "0.weight")
    assert names_in(tmp_path / "run") == ["step-00000002"]


def under_a_budget(run):
    model = budgeted.make_model()
    run.attach(model, torch.optim.Adam(model.parameters()))
    for batch in run.batches(budgeted.batches([budgeted.EXAMPLES] * 4, run.rank)):
        run.step(lambda inputs: model(inputs).square().mean(), batch)
    plans = json.loads((run.dir / "budget.json").read_text()) if run.rank == 0 else None
    return {"weights": weights_of(model), "plans": len(plans["plans"]) if plans else None}


def _resume_under_a_budget():
    count_every_run()
    return from_each_checkpoint(under_a_budget, memory=paceline.MemoryConfig(budget="17MiB"))


@pytest.mark.slow
def test_a_run_under_a_budget_resumes_exactly(cpu):
    assert_all_resume_exactly(cpu(_resume_under_a_budget, 2))


def peak_of_a_large_model(run_dir, stop_at, checkpoint):
    """Above the state that training holds between steps."""
    stop, rule = paceline.StopConfig(max_steps=stop_at), paceline.Diloco(every=2, check_finite=False)
    with new_run(run_dir=run_dir, stop=stop, sync=rule, checkpoint=checkpoint) as run:
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8))).to(run.device)
        run.attach(model, torch.optim.Adam(model.parameters(), foreach=False))
        for batch in run.batches(itertools.repeat(torch.ones(2, 1024))):
            run.step(lambda inputs: model(inputs).mean(), batch)
    return torch.cuda.max_memory_allocated()


def test_saving_and_loading_cost_no_device_memory_and_no_stray_context(cuda, tmp_path):
    launch = partial(cuda, peak_of_a_large_model, values=False)
    plain = launch(2, "plain", 4, paceline.CheckpointConfig())
    for peaks in (launch(2, "run", 3, every(1)), launch(2, "run", 6, every(1))):
        assert max(peaks) <= max(plain) + MiB
        kinds = {warning["kind"] for warning in read(tmp_path, "memory.json")["warnings"]}
        assert kinds <= (set() if cuda.simulated else {"nvml", "other_process"})


def counting_its_own_epochs(run):
    _, loss_fn = attach(run)
    for _ in range(2):
        losses = [run.step(loss_fn, batch) for batch in run.batches(DATA)]
        run.log(mean=sum(losses) / len(losses))
    return {}


def test_an_error_after_a_pass_that_a_resume_skipped_says_so(cpu):
    cpu(outcome_of, 1, counting_its_own_epochs, checkpoint=every(15))
    (outcome,) = cpu.outcomes(outcome_of, 1, counting_its_own_epochs)
    assert "ZeroDivisionError" in outcome.error and "Loop with run.epochs" in outcome.traceback


def saving_on_rank_0(run):
    attach(run)
    for _ in run.batches(DATA):
        pass
    if run.rank == 0:
        run.save()


def test_a_save_on_one_rank_alone_is_named(cpu):
    assert_all_fail(cpu.outcomes(outcome_of, 2, saving_on_rank_0), "Call run.save() on every rank")
