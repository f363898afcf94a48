"""`paceline doctor` names each planted fault, with advice, and leaves nothing behind."""

import contextlib
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist

import forked_python
from harness.platforms import inherited_environment
from paceline import processes
from paceline.cli.doctor import checks, probes, selftest_worker
from paceline.cli.doctor.checks import SelfTestResult, run_doctor

MiB, GiB = 2**20, 2**30
DOCTOR = [sys.executable, "-m", "paceline", "doctor"]
GPU = {"name": "Card", "uuid": "0", "total_bytes": 8 * GiB}
CARD = {"name": "Card", "total_bytes": 8 * GiB, "used_bytes": 0, "holders": []}


def parse(output):
    """Each check's status and text, by title."""
    blocks = re.findall(r"^(ok|note|FAIL) +(.{15}) (.*(?:\n .*)*)", output, re.MULTILINE)
    found = {title.strip(): (status, text) for status, title, text in blocks}
    assert list(found) == list(checks.CHECKS), output
    return found


def failures(found):
    assert all("Advice: " in text for status, text in found.values() if status == "FAIL")
    return [title for title, (status, _) in found.items() if status == "FAIL"]


def examine():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exit_code = run_doctor()
    return exit_code, output.getvalue()


def diagnose():
    exit_code, output = examine()
    found = parse(output)
    assert exit_code == bool(failures(found))
    return found


def passed(backend, size):
    return SelfTestResult(backend, [{"stage": "done", "listing": "own_id"}] * size, None, [])


def roomy(path):
    return SimpleNamespace(total=8 * GiB, free=8 * GiB)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


@pytest.fixture
def facts(monkeypatch):
    """A healthy machine with two GPUs, to plant faults in."""
    facts = {
        "torch": {
            "version": "2.11.0",
            "cuda": "13.0",
            "distributed": True,
            "nccl": "2.28.9",
            "gpus": [GPU] * 2,
        },
        "nvml": {"driver": "580.1", "cuda": "13.0", "gpus": [CARD] * 2},
    }
    monkeypatch.setattr(checks, "run_probe", lambda name, *uuids: facts[name])
    monkeypatch.setattr(checks, "run_self_test", passed)
    monkeypatch.setattr(shutil, "disk_usage", roomy)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return facts


@pytest.mark.slow
@pytest.mark.process
def test_a_cpu_machine_passes_on_loopback_and_nothing_is_left(tmp_path, temporary):
    env = inherited_environment() | {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "none",
        "PET_NNODES": "2",
    }
    doctor = psutil.Popen(DOCTOR, env=env, cwd=tmp_path, stdout=subprocess.PIPE)
    pids, addresses = set(), set()
    while doctor.poll() is None:
        with contextlib.suppress(psutil.Error):
            for child in doctor.children(recursive=True):
                pids.add(child.pid)
                addresses |= {connection.laddr.ip for connection in child.net_connections()}
        time.sleep(0.05)
    found = parse(doctor.communicate()[0].decode())
    assert (doctor.returncode, found["GPUs"][0], found["Collectives"][0]) == (0, "note", "ok")
    assert "2 ranks over gloo" in found["Collectives"][1]
    assert addresses <= {"127.0.0.1"}
    assert len(pids) >= 3 and not any(map(is_alive, pids))
    assert list(tmp_path.rglob("*")) == [temporary]


def examine_quickly(self_test=None):
    """Asks the libraries in this process, which saves importing torch again."""
    checks.run_probe, shutil.disk_usage = probes.probe, roomy
    checks.run_self_test = self_test or checks.run_self_test
    return examine()


@pytest.mark.slow
def test_healthy_gpus_pass_over_nccl(sim):
    [(exit_code, output)] = sim(examine_quickly)
    found = parse(output)
    assert (exit_code, {status for status, _ in found.values()}) == (0, {"ok"})
    assert "2 ranks over nccl" in found["Collectives"][1]
    assert "cuda:1: Simulated GPU, 0 B used of 8.0 GiB" in found["GPUs"][1]


@pytest.mark.parametrize(("state", "cause"), [("absent", "LibraryNotFound"), ("failing", "DriverNotLoaded")])
def test_gpus_without_nvml_fail_that_check_alone(sim, state, cause):
    [(exit_code, output)] = sim(examine_quickly, self_test=passed, env={"GPUSIM_NVML": state})
    found = parse(output)
    assert (exit_code, failures(found)) == (1, ["NVML"])
    assert cause in found["NVML"][1] and "holders unknown" in found["GPUs"][1]


def beside_a_neighbour():
    dist.init_process_group("gloo")
    held = torch.empty(700 * MiB, dtype=torch.uint8, device="cuda:1") if dist.get_rank() else None
    dist.barrier()
    result = examine_quickly(passed) if held is None else os.getpid()
    dist.barrier()
    return result


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, r"process {pid} \(.*, user .*\) holds 1000.0 MiB"),
        ({"GPUSIM_MIG": 1}, r"process {pid} \(.*\) holds 1000.0 MiB"),
        ({"GPUSIM_NO_PROC_MEM": 1}, r"process {pid} \(.*\) holds an unknown amount"),
        ({"GPUSIM_PID_OFFSET": 10**7}, r"\(not visible from here\) holds 1000.0 MiB"),
    ],
)
def test_a_neighbour_is_named(sim, env, expected):
    (exit_code, output), pid = sim(beside_a_neighbour, 2, env=env)
    status, text = parse(output)["GPUs"]
    assert (exit_code, status) == (0, "note")
    assert "other processes hold cuda:1\n" in text and re.search(expected.format(pid=pid), text)


def one_rank(backend, corrupt=False):
    if corrupt:
        dist.all_reduce = lambda values: None
    with contextlib.suppress(RuntimeError):
        selftest_worker.run_rank(backend, Path.cwd())
    return json.loads(Path(f"rank{os.environ['RANK']}.json").read_text())


@pytest.mark.parametrize(
    ("env", "expected"),
    [({"GPUSIM_NO_PROC_MEM": 1}, "no figure for a process"), ({"GPUSIM_PID_OFFSET": 10**7}, "--pid=host")],
)
def test_figures_that_nvml_cannot_give_are_noted(sim, facts, monkeypatch, env, expected):
    ranks = sim(one_rank, 2, "nccl", env=env)
    monkeypatch.setattr(
        checks, "run_self_test", lambda backend, size: SelfTestResult(backend, ranks, None, [])
    )
    status, text = diagnose()["Process memory"]
    assert status == "note" and expected in text


def test_a_collective_that_gives_wrong_values_is_caught(cpu):
    assert cpu(one_rank, 2, "gloo", corrupt=True)[1] == {
        "stage": "all_reduce",
        "error": "PacelineError: all_reduce gave 2 in place of 3",
    }


FAILING_WORKER = """
import json, os, pathlib, sys, time
if os.environ["RANK"] == "0":
    time.sleep(600)
pathlib.Path(sys.argv[2], "rank1.json").write_text(json.dumps({"error": "CUDA error: out of memory"}))
sys.exit(1)
"""

# Like torchrun's, this worker has a session of its own.
RUN_SELF_TEST = checks.run_self_test
HANGING_TORCHRUN = """
import os, pathlib, time
if os.fork() == 0:
    os.setsid()
    pathlib.Path("rank0.json").write_text('{"stage": "broadcast"}')
    pathlib.Path(os.environ["PIDS"]).write_text(f"{os.getpid()} {os.getppid()}")
time.sleep(600)
"""


def self_test_with(worker, backend, size):
    forked_python.enable()
    checks.WORKER = [str(worker)]
    return RUN_SELF_TEST(backend, size)


def test_a_failing_rank_is_named_with_its_error(cpu, facts, monkeypatch, tmp_path):
    (script := tmp_path / "failing.py").write_text(FAILING_WORKER)
    (temporary := tmp_path / "temporary").mkdir()

    def run_self_test(backend, size):
        return cpu(self_test_with, 1, script, backend, size, env={"TMPDIR": temporary})[0]

    monkeypatch.setattr(checks, "run_self_test", run_self_test)
    found = diagnose()
    assert failures(found) == ["Collectives"]
    assert re.search(
        r"code 1\s+rank 1: CUDA error: out of memory\s+Advice: A GPU is full", found["Collectives"][1]
    )
    assert list(temporary.iterdir()) == []


@pytest.mark.process
def test_a_hang_is_ended_and_located(facts, monkeypatch, tmp_path, temporary):
    monkeypatch.setenv("PIDS", str(pids := tmp_path / "pids"))
    monkeypatch.setattr(checks, "run_self_test", RUN_SELF_TEST)
    monkeypatch.setattr(
        checks, "run_torchrun", lambda *given: processes.run_python(["-c", HANGING_TORCHRUN], *given[2:])
    )
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)

    def sleep(seconds):
        """Time passes only once the worker is stuck, however slow this machine is."""
        time.sleep(seconds)
        if pids.exists() and pids.read_text():
            clock.now = seconds + max(clock.now, checks.TIMEOUT_S)

    clock.sleep = sleep
    monkeypatch.setattr(processes, "time", clock)
    found = diagnose()
    assert failures(found) == ["Collectives"]
    for part in ("did not finish in 120 s", "rank 0 stopped in broadcast", "NCCL_P2P_DISABLE"):
        assert part in found["Collectives"][1]
    assert [is_alive(int(pid)) for pid in pids.read_text().split()] == [False, False]
    assert list(temporary.iterdir()) == []


@pytest.mark.process
def test_sigterm_leaves_nothing_behind(monkeypatch, tmp_path, temporary):
    monkeypatch.setenv("PIDS", str(pids := tmp_path / "pids"))
    program = (
        "from paceline.cli.doctor import checks\n"
        "from paceline.processes import run_python\n"
        f"checks.run_torchrun = lambda *given: run_python(['-c', {HANGING_TORCHRUN!r}], *given[2:])\n"
        "checks.run_self_test('gloo', 2)"
    )
    doctor = subprocess.Popen([sys.executable, "-c", program])
    while doctor.poll() is None and not (pids.exists() and pids.read_text()):
        time.sleep(0.05)
    doctor.terminate()
    assert doctor.wait() == 128 + signal.SIGTERM
    assert [is_alive(int(pid)) for pid in pids.read_text().split()] == [False, False]
    assert list(temporary.iterdir()) == []


@pytest.mark.process
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise OSError('libcudart.so.13')", "libcudart.so.13"),
        ("import os; os.kill(os.getpid(), 9)", "signal 9"),
    ],
)
def test_it_works_when_torch_and_pynvml_do_not_load(tmp_path, source, cause):
    (tmp_path / "torch.py").write_text(source)
    (tmp_path / "pynvml.py").write_text("raise ImportError('no pynvml')")
    env = inherited_environment() | {"PYTHONPATH": os.pathsep.join([".", os.environ.get("PYTHONPATH", "")])}
    ended = subprocess.run(DOCTOR, cwd=tmp_path, env=env, capture_output=True, text=True)
    found = parse(ended.stdout)
    assert (ended.returncode, failures(found)) == (1, ["torch", "NVML"])
    assert cause in found["torch"][1] and "nvidia-ml-py" in found["NVML"][1]


@pytest.mark.parametrize(
    ("fault", "failed", "advice"),
    [
        ({"version": "2.9.1"}, "torch", "2.11 or later"),
        ({"distributed": False}, "torch", "pytorch.org"),
        ({"nccl": None}, "NCCL", "backend=gloo"),
        ({"gpus": [], "cuda": None}, "GPUs", "This torch has no CUDA"),
        ({"gpus": [], "cuda": "14.0"}, "GPUs", "for CUDA 14.0, and the driver runs up to CUDA 13.0"),
    ],
)
def test_an_unsuitable_torch_fails(facts, fault, failed, advice):
    assert failures(diagnose()) == []
    facts["torch"] |= fault
    found = diagnose()
    assert failures(found) == [failed] and advice in found[failed][1]


def test_gpus_hidden_on_purpose_are_a_note(facts, monkeypatch):
    facts["torch"]["gpus"] = []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, text = diagnose()["GPUs"]
    assert status == "note" and "CUDA_VISIBLE_DEVICES=''" in text


@pytest.mark.parametrize(
    ("gpus", "total", "status", "advice"),
    [
        (2, 64 * MiB, "FAIL", "--shm-size"),
        (1, 64 * MiB, "note", "--shm-size"),
        (2, 8 * GiB, "FAIL", "Delete"),
    ],
)
def test_small_or_full_shared_memory(facts, monkeypatch, gpus, total, status, advice):
    facts["torch"]["gpus"], facts["nvml"]["gpus"] = [GPU] * gpus, [CARD] * gpus
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=total, free=64 * MiB))
    found = diagnose()["Shared memory"]
    assert found[0] == status and "64.0 MiB free" in found[1] and advice in found[1]


def test_a_check_that_crashes_hides_no_other_and_cannot_steer_the_terminal(facts, monkeypatch):
    def crash(machine):
        raise ValueError("\x1b[2J\nplanted")

    monkeypatch.setitem(checks.CHECKS, "Versions", crash)
    found = diagnose()
    assert failures(found) == ["Versions"] and "ValueError:  [2J planted" in found["Versions"][1]
