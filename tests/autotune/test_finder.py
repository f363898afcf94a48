"""The search on made-up devices, and the life of a trial."""

import os
import random
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from paceline.autotune.calibration import LARGEST_BATCH, MemoryCurve
from paceline.autotune.finder import BatchSearch
from paceline.autotune.in_trial import failure_of
from paceline.autotune.trial import Failure, Trial, TrialFailed, run_trial
from paceline.data.inspection import count_source
from paceline.data.micro_batches import split
from paceline.errors import ConfigError, PacelineError
from paceline.records.summary import Baseline
from paceline.settings import GiB, MiB
from sample_calibration import CALIBRATION

ON_GPU = replace(CALIBRATION, device="cuda")


def search(calibration, need, capacity=8 * GiB, added=0, batch_size=None, most=LARGEST_BATCH):
    """`need(size)` is the tensors' true peak. The answer, and the sizes that were tried."""
    tried = []

    def confirm(size, limit_bytes):
        tried.append(size)
        held = need(size) + calibration.outside_bytes
        if held > limit_bytes and calibration.device == "cuda":
            return None, TrialFailed(Failure("out of memory", ran_out=True))
        record = SimpleNamespace(peak_allocated_bytes=need(size), process_bytes=held)
        return Baseline(record, None), None

    return BatchSearch(calibration, capacity, added, batch_size, confirm).run(batch_size or most, 32), tried


@pytest.mark.parametrize(("device", "worst"), [("cuda", 1.07), ("cpu", 1.4)])
def test_a_prediction_that_is_off_is_corrected_by_the_second_confirmation(device, worst):
    chance = random.Random(0)
    for _ in range(200):
        slope, error = 2 ** chance.uniform(15, 27), chance.uniform(0.7, worst)
        calibration = replace(CALIBRATION, device=device, curves=[MemoryCurve(400 * MiB, slope, 0)])

        def need(size, slope=slope, error=error):
            return int(error * (400 * MiB + slope * size))

        size, tried = search(calibration, need)
        assert len(tried) <= 2 and size in tried
        room = 8 * GiB * (0.99 if device == "cuda" else 1) - 300 * MiB
        assert need(size) <= room < need(int(1.1 * size) + 1)


@pytest.mark.parametrize("curves", [[], [MemoryCurve(0, MiB, 0)]], ids=["no prediction", "a wrong one"])
@pytest.mark.parametrize("largest", [1, 2, 7, 33, 500, 70_000])
def test_bisection_takes_over_where_prediction_fails(curves, largest):
    size, tried = search(replace(ON_GPU, curves=curves), lambda size: GiB + size + (size > largest) * 8 * GiB)
    assert largest / 1.1 < size <= largest and len(tried) == len(set(tried)) <= 16


def test_room_is_left_for_syncing_and_a_batch_is_no_larger_than_the_data():
    size, _ = search(ON_GPU, ON_GPU.peak_bytes, added=2 * GiB)
    assert 5.5 * GiB < ON_GPU.peak_bytes(size) + ON_GPU.outside_bytes < 6 * GiB
    assert search(ON_GPU, ON_GPU.peak_bytes, most=101) == (101, [101])


@pytest.mark.parametrize(("batch_size", "expected"), [(100, 100), (1000, 500), (1501, 501)])
def test_micro_batches_are_as_few_and_as_even_as_they_can_be(batch_size, expected):
    found = search(ON_GPU, lambda size: ON_GPU.peak_bytes(batch_size, size), batch_size=batch_size)
    assert found == (expected, [expected])


@pytest.mark.parametrize(
    ("capacity", "advice"), [(600 * MiB, "memory.shard=gradients"), (5 * GiB, "precision=bf16")]
)
def test_if_nothing_fits_the_smallest_case_and_the_remedies_are_named(capacity, advice):
    calibration = replace(ON_GPU, curves=[MemoryCurve(GiB, 5 * GiB, 0)])
    with pytest.raises(ConfigError, match=rf"Nothing fits: one example at a time needs 6.0 GiB.*{advice}"):
        search(calibration, calibration.peak_bytes, capacity)


def test_batches_that_ignore_the_size_are_refused():
    with pytest.raises(ConfigError, match=r"do not grow with it.*run\.batch_size"):
        search(ON_GPU, lambda size: 500 * MiB)


@pytest.mark.parametrize(
    ("words", "ran_out"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("CUDA error: out of memory", True),
        ("CUDA error: device-side assert triggered", False),
    ],
)
def test_only_exhaustion_is_searched_past(words, ran_out):
    failure = TrialFailed(failure_of(RuntimeError(words), None))
    with pytest.raises(
        PacelineError, match="Nothing fits" if ran_out else f"not for lack of memory.*{words}"
    ):
        BatchSearch(ON_GPU, 8 * GiB, 0, None, lambda *_: (None, failure)).run(64, 32)


LINGERING = """
import os, pathlib, subprocess, sys, time
worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(90)"])
pathlib.Path(sys.argv[1] + ".part").write_text(f"{os.getpid()} {worker.pid}")
os.rename(sys.argv[1] + ".part", sys.argv[1])
time.sleep(90)
"""


def _survivors(pids_file):
    def lives(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while (
        alive := list(filter(lives, map(int, pids_file.read_text().split())))
    ) and time.monotonic() < deadline:
        time.sleep(0.05)
    return alive


@pytest.mark.process
def test_a_trial_that_hangs_is_ended_with_its_workers(tmp_path, monkeypatch):
    def skip_a_minute_once_it_hangs():
        if (tmp_path / "pids").exists():
            monkeypatch.setattr(time, "monotonic", lambda clock=time.monotonic: clock() + 60)

    command, log = [sys.executable, "-c", LINGERING, str(tmp_path / "pids")], tmp_path / "log"
    result, failure = run_trial(
        command, Trial("confirmation"), Baseline, log, 50, skip_a_minute_once_it_hangs
    )
    assert result is None and not failure.ran_out and "no progress for 50 s" in str(failure)
    assert not _survivors(tmp_path / "pids")


def _be_killed_during_a_trial():
    def die_once_it_runs():
        if Path("pids").exists():
            os.kill(os.getpid(), signal.SIGKILL)

    child = "from paceline.autotune.trial import Trial\nTrial.of_this_process().end_with_parent()" + LINGERING
    run_trial([sys.executable, "-c", child, "pids"], Trial("x"), dict, Path("log"), 90, die_once_it_runs)


def test_no_trial_outlives_a_parent_that_is_killed(cpu, tmp_path):
    assert cpu.outcomes(_be_killed_during_a_trial)[0].exit_code == -signal.SIGKILL
    assert not _survivors(tmp_path / "pids")


def test_a_batch_is_no_larger_than_every_rank_can_fill():
    loader = DataLoader(range(300), 4, sampler=range(201), drop_last=True)
    assert replace(ON_GPU, examples=count_source(loader)).most_batch(ranks=2) == 100


def test_found_micro_batches_leave_no_lone_example_in_a_short_batch():
    assert [size for _, size in split(torch.ones(129), 129, 128, None, evenly=True)] == [65, 64]
    assert [size for _, size in split(torch.ones(13), 13, 4, None, evenly=True)] == [4, 3, 3, 3]
