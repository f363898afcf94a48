"""A full disk, a preemption that cannot save, a refused restart, and signals that reach a rank's children."""

import contextlib
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import paceline
from resuming import every, make_parts, names_in, outcome_of, training
from toy import assert_all_fail, attach, make_data, new_run, read

EX_TEMPFAIL = 75


@pytest.fixture
def disk(tmp_path):
    """Gives a function that mounts a file system of so many MiB as the run's folder."""

    def mount(mib):
        (tmp_path / "run").mkdir()
        command = ["mount", "-t", "tmpfs", "-o", f"size={mib}m", "tmpfs", tmp_path / "run"]
        if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
            pytest.skip("mounting a small file system needs root")
        undo.callback(subprocess.run, ["umount", "--lazy", tmp_path / "run"], check=True)

    with contextlib.ExitStack() as undo:
        yield mount


def four_mib(signal_at=None, in_step=lambda run: None, **settings):
    with new_run(sync="gradient", data={"batch_size": 1}, **settings) as run:
        model = nn.Sequential(nn.Linear(1024, 512), nn.Linear(512, 1024))
        run.attach(model, torch.optim.SGD(model.parameters(), lr=0.01))
        for batch in run.batches(torch.ones(9 * run.world_size, 1024)):
            run.step(lambda inputs: model(inputs).mean(), batch)
            in_step(run)
            if run.steps == signal_at:
                os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("world", [1, 2])
def test_older_checkpoints_make_way_on_a_disk_with_room_for_just_those_kept(cpu, tmp_path, disk, world):
    disk(10)
    outcomes = cpu.outcomes(four_mib, world, signal_at=6, checkpoint=every(2, keep=2))
    assert [each.exit_code for each in outcomes] == [EX_TEMPFAIL] * world
    assert [name[-1] for name in names_in(tmp_path / "run")] in (["6", "7"], ["6", "8"])
    assert "Warning" not in outcomes[0].output
    cpu(four_mib, world, checkpoint=every(2, keep=2))
    assert read(tmp_path, "summary.json")["status"] == "finished"
    assert names_in(tmp_path / "run") == ["step-00000008"]


def damage_the_newest(run):
    if run.steps == 4:
        with open(run.dir / "checkpoints/step-00000004/rank0.safetensors", "r+b") as file:
            file.write(b"\0" * 9)


@pytest.mark.parametrize(
    ("mib", "in_step", "kept"), [(6, lambda run: None, "2"), (10, damage_the_newest, "24")]
)
def test_the_last_sound_checkpoint_never_makes_way(cpu, tmp_path, disk, mib, in_step, kept):
    disk(mib)
    options = {"in_step": in_step} if in_step is damage_the_newest else {}
    outcomes = cpu.outcomes(four_mib, signal_at=6, checkpoint=every(2, keep=2), **options)
    assert "".join(name[-1] for name in names_in(tmp_path / "run")) == kept
    assert_all_fail(outcomes, "SIGTERM has preempted the run, and its latest steps are lost", "No space left")
    assert read(tmp_path, "summary.json")["status"] == "failed"


def limit_files_on_rank_1(run):
    if run.rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, resource.RLIM_INFINITY))


def test_a_preemption_that_one_rank_cannot_save_fails_on_all(cpu, tmp_path):
    status = tmp_path / "status"
    outcomes = cpu.outcomes(four_mib, 2, 3, limit_files_on_rank_1, env={"PACELINE_STATUS_FILE": status})
    assert_all_fail(outcomes, "latest steps are lost", "File too large on rank 1", "no checkpoint yet")
    assert read(tmp_path, "summary.json")["status"] == status.read_text().strip() == "failed"
    assert [path.name for path in sorted(tmp_path.glob("status.*"))] == ["status.started"]


def test_the_job_script_is_told_only_of_a_checkpoint_with_new_steps(cpu, tmp_path):
    for name, steps in (("first", 3), ("again", 3), ("further", 5)):
        env = {"PACELINE_STATUS_FILE": tmp_path / name}
        cpu(four_mib, checkpoint=every(100), stop={"max_steps": steps}, env=env)
    assert sorted(path.stem for path in tmp_path.glob("*.saved")) == ["first", "further"]


def another_model(run):
    run.attach(model := nn.Linear(6, 17), torch.optim.AdamW(model.parameters()))


def another_optimizer(run):
    run.attach(*make_parts(run, torch.optim.SGD)[:2])


def refuse_each():
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path("run").rglob("*")}

    outcome_of(training, checkpoint=every(4), stop={"max_steps": 7, "metric": "held_out"})
    before, changes = None, []
    less_data = partial(training, source=lambda run: make_data(30))
    for script, settings in [
        (another_model, {}),
        (another_optimizer, {}),
        (less_data, {}),
        (training, {"seed": 3}),
    ]:
        with new_run(run_dir=f"meeting{len(changes)}") as run:
            before = before or contents()
            run.gather(None)
        with pytest.raises(paceline.PacelineError, match="conflicts with"):
            outcome_of(script, **settings)
        with new_run(run_dir=f"parting{len(changes)}"):
            after = contents()
        changes.append([path for path in {*before, *after} if before.get(path) != after.get(path)])
    return changes


@pytest.mark.parametrize("world", [1, 2])
def test_a_restart_that_is_refused_leaves_every_file_as_it_was(cpu, world):
    assert cpu(refuse_each, world) == [[[]] * 4] * world


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return make_data(1, index)[0]


def signalled_with_its_children(method, number, step):
    with new_run() as run:
        _, loss_fn = attach(run)
        loader = DataLoader(Slow(), 4, num_workers=1, multiprocessing_context=method)
        for batch in run.batches(loader):
            run.step(loss_fn, batch)
            if run.steps == step:
                for child in psutil.Process().children(recursive=True):
                    child.send_signal(number)
                time.sleep(0.5)
            # More steps than a worker has loaded ahead.
            if run.steps == step + 5:
                os.kill(os.getpid(), number)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "number"),
    [("fork", signal.SIGUSR1), ("spawn", signal.SIGUSR1), ("forkserver", signal.SIGTERM)],
)
def test_workers_of_any_start_method_outlive_a_signal(cpu, tmp_path, method, number):
    (outcome,) = cpu.outcomes(signalled_with_its_children, 1, method, number, step=2, timeout_s=120)
    assert outcome.exit_code == EX_TEMPFAIL, outcome.traceback
    assert names_in(tmp_path / "run") == ["step-00000008"]


def terminated_sleep(_=None):
    child = subprocess.Popen(["sleep", "30"])
    child.terminate()
    return child.wait(10)


def terminate_and_report(queue):
    queue.put(terminated_sleep())
    time.sleep(30)


def children_obey_terminate():
    forks = multiprocessing.get_context("fork")
    with new_run():
        (in_worker,) = DataLoader([0], num_workers=1, collate_fn=terminated_sleep)
        (child := forks.Process(target=terminate_and_report, args=[queue := forks.Queue()])).start()
        in_child = queue.get()
        subprocess.run(["kill", str(child.pid)], check=True)
        child.join(10)
        stuck = iter(
            DataLoader([30], None, num_workers=1, collate_fn=time.sleep, multiprocessing_context=forks)
        )
        (worker,) = stuck._workers
        worker.terminate()
        worker.join(10)
        return in_worker, in_child, child.exitcode, worker.exitcode


def test_the_scripts_other_children_and_a_rank_itself_can_still_terminate(cpu):
    assert cpu(children_obey_terminate) == [(-signal.SIGTERM, -signal.SIGTERM, -signal.SIGTERM, 0)]
