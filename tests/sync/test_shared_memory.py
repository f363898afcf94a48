"""Where shared memory is used, and where it gives way to gloo."""

import errno
import os
import stat
import sys
from pathlib import Path

import pytest

import paceline
import toy
from oracle import Oracle
from paceline.sync.transports import shared


def _no_space():
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    os.posix_fallocate = refuse


def _another_system():
    shared.sys = type(sys)("sys")
    shared.sys.platform = "darwin"


def _two_agents():
    os.environ.update(LOCAL_WORLD_SIZE="1", LOCAL_RANK="0", GROUP_RANK=os.environ["RANK"])


def _another_host():
    if os.environ["RANK"] == "1":
        original = shared._open
        shared._open = lambda path, inode, token, nbytes: original(path, inode, b"other", nbytes)


def _train_with(obstacle, transport):
    obstacle()
    return toy.train((4, 4), sync=paceline.Average(every=3, transport=transport))


@pytest.mark.parametrize(
    ("obstacle", "reason"),
    [
        (_no_space, "No space left"),
        (_another_system, "it needs Linux"),
        (_two_agents, "different torchrun agents"),
        (_another_host, "another host"),
    ],
)
def test_shared_memory_gives_way_to_gloo_and_says_why(cpu, tmp_path, obstacle, reason):
    toy.assert_near(cpu(_train_with, 2, obstacle, "auto"), Oracle(2, every=3).train((4, 4)))
    log = (tmp_path / "run/rank0.log").read_text()
    assert reason in log and "transport: gloo" in log


def test_asking_for_shared_memory_where_it_cannot_work_is_an_error(cpu):
    outcomes = cpu.outcomes(_train_with, 2, _no_space, "shared")
    toy.assert_all_fail(outcomes, "sync.transport=shared cannot work", "sync.transport=auto")


def _look_at_the_file():
    with toy.new_run():
        files = [fd for fd in Path("/proc/self/fd").iterdir() if str(fd.resolve()).startswith("/dev/shm/")]
        return {(stat.S_IMODE(file.stat().st_mode), file.stat().st_nlink) for file in files}


def test_the_shared_file_is_private_and_has_no_name(cpu):
    assert cpu(_look_at_the_file, 2) == [{(0o600, 0)}] * 2


def test_five_ranks_share_memory(cpu):
    counts = (3, 4, 5, 0, 6)
    weights = cpu(toy.train, 5, counts, sync=paceline.Average(every=2, transport="shared"))
    toy.assert_near(weights, Oracle(5, every=2).train(counts))
