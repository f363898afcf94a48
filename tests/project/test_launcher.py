"""The launcher itself: a fault in it could make other tests pass for the wrong reason."""

import atexit
import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist


def sum_ranks(scale, *, offset):
    dist.init_process_group("gloo")
    total = torch.tensor([dist.get_rank() * scale + offset])
    dist.all_reduce(total)
    dist.destroy_process_group()
    return total


def test_ranks_form_a_group_and_return_tensors(cpu):
    assert [total.item() for total in cpu(sum_ranks, 3, 10, offset=1)] == [33, 33, 33]


def surroundings():
    return {
        "env": dict(os.environ),
        "cwd": Path.cwd(),
        "threads": psutil.Process().num_threads(),
        "cuda": torch.cuda.is_available(),
        "random": torch.rand(4).tolist(),
    }


def test_a_lone_rank_is_a_plain_process(cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "5")
    [seen] = cpu(surroundings)
    assert not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} & seen["env"].keys()
    assert (seen["cwd"], seen["threads"], seen["cuda"]) == (tmp_path, 1, False)
    assert list(tmp_path.iterdir()) == []


def test_each_rank_has_its_own_variables_and_seed(cpu):
    first, second = cpu(surroundings, 2, env=[{"COLOUR": "red"}, {"COLOUR": 2, "GROUP_RANK": None}])
    assert (first["env"]["COLOUR"], second["env"]["COLOUR"]) == ("red", "2")
    assert "GROUP_RANK" not in second["env"]
    assert first["random"] != second["random"]


def end_by_rank():
    rank = int(os.environ["RANK"])
    atexit.register(print, "goodbye")
    if rank == 0:
        raise ValueError("bad value")
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 2:
        sys.exit(7)
    time.sleep(0.2)
    return "survived"


def test_outcomes_tell_endings_apart(cpu):
    raised, killed, exited, survivor = cpu.outcomes(end_by_rank, 4)
    assert (raised.exit_code, raised.error) == (1, "ValueError: bad value")
    assert (killed.exit_code, killed.error) == (-signal.SIGKILL, None)
    assert (exited.exit_code, exited.error) == (7, "SystemExit: 7")
    assert (survivor.exit_code, survivor.value, survivor.output) == (0, "survived", "goodbye\n")


def test_a_failed_rank_fails_the_test(cpu):
    with pytest.raises(pytest.fail.Exception, match=r"(?s)in end_by_rank.*bad value"):
        cpu(end_by_rank, 2)


def hang_on_rank_one():
    if os.environ["RANK"] == "1":
        time.sleep(600)
    return "done"


def test_a_hung_rank_shows_its_stack(cpu):
    with pytest.raises(pytest.fail.Exception, match=r"(?s)still ran.*in hang_on_rank_one"):
        cpu.outcomes(hang_on_rank_one, 2, timeout_s=1.5)


def test_until_kills_the_other_ranks(cpu):
    assert cpu(hang_on_rank_one, 2, until=[0]) == ["done", None]


def test_a_script_runs_under_torchrun(cpu, tmp_path):
    (tmp_path / "greet.py").write_text(
        "import os, sys; os.write(2, (sys.argv[1] + os.getenv('RANK')).encode())"
    )
    result = cpu.script("greet.py", "rank-", ranks=2)
    assert result.returncode == 0
    assert "rank-0" in result.stdout
    assert "rank-1" in result.stdout


def test_a_hung_script_fails_the_test(cpu):
    with pytest.raises(pytest.fail.Exception, match="still ran"):
        cpu.script("-c", "import time; time.sleep(600)", timeout_s=0.2)


def test_a_hung_torchrun_fails_the_test_and_leaves_no_worker(cpu, tmp_path):
    (tmp_path / "hang.py").write_text("import os, time; open(f'{os.getpid()}.pid', 'w'); time.sleep(600)")
    with pytest.raises(pytest.fail.Exception, match="still ran"):
        cpu.script("hang.py", ranks=2, timeout_s=2)
    for pid in filter(psutil.pid_exists, (int(path.stem) for path in tmp_path.glob("*.pid"))):
        with contextlib.suppress(psutil.NoSuchProcess):
            _, alive = psutil.wait_procs([psutil.Process(pid)], timeout=0.5)
            assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


@pytest.mark.parametrize(
    "start_one",
    [
        lambda: subprocess.run(["true"]),
        lambda: os.system("true"),
        multiprocessing.get_context("fork").Process().start,
        multiprocessing.get_context("spawn").Process().start,
    ],
    ids=["subprocess", "system", "fork", "spawn"],
)
def test_a_quick_test_cannot_start_a_process(start_one):
    with pytest.raises(pytest.fail.Exception, match=r"pytest\.mark\.process"):
        start_one()
