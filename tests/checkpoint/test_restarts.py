"""Real torchruns that are killed, or whose ranks are."""

import sys

import pytest

import forked_python
import toy
from jobs import LAUNCH, SMALL_BATCHES
from suites.reliability import campaign

pytestmark = pytest.mark.slow


def forked_campaign(**options):
    forked_python.enable()
    campaign(**options)


def test_a_short_fault_campaign_ends_bit_identical(cpu):
    """Each restart also meets the last attempt's keys in torchrun's store."""
    (ended,) = cpu.outcomes(forked_campaign, kills=3, seed=1, timeout_s=600)
    assert ended.exit_code == 0 and "3 SIGKILLs" in ended.output, ended.traceback


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process of its parent's death")
def test_ranks_do_not_outlive_a_killed_torchrun(start, tmp_path):
    (tmp_path / "hold").touch()
    job = start(LAUNCH / "one_node.sh", "train.py", SMALL_BATCHES, "data.num_workers=1", "timeout_s=600")
    job.held_ranks(2)
    job.process.kill()
    job.await_(lambda: not job.processes(), timeout_s=20)


def test_two_commands_under_one_torchrun_keep_their_own_folders(start, tmp_path):
    both = "python train.py run_dir=first && python train.py run_dir=second"
    start(LAUNCH / "one_node.sh", "--no-python", "sh", "-c", both, RANKS=1).succeed()
    assert [toy.read(tmp_path, "summary.json", name)["steps"] for name in ("first", "second")] == [8, 8]
