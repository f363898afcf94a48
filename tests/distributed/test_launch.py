"""The scripts in launch/, on one machine. SLURM's commands are stand-ins."""

import ipaddress
import os
import shutil
import signal

import psutil
import pytest

import jobs
import toy
from jobs import LAUNCH

# It notes its arguments, and ends when signalled or at once, with the status and exit code it is given.
SRUN = """#!/bin/bash
printf '%s\\n' "$@" > srun.arguments
end() { sleep 0.2; [ -z "$STATUS" ] || echo "$STATUS" > "$PACELINE_STATUS_FILE"; exit "$CODE"; }
trap end USR1 TERM
[ "$WAITS" != "warning in a restart" ] || echo failed > "$PACELINE_STATUS_FILE"
for event in ${EVENTS:-}; do touch "$PACELINE_STATUS_FILE.$event"; done
echo "$TORCH_ELASTIC_SHUTDOWN_TIMEOUT" > timeout
touch started
while [ -n "$WAITS" ]; do sleep 0.02; done
end
"""
SCONTROL = """#!/bin/sh
if [ "$1" = show ]; then printf 'gpu1\\ngpu2\\n'; else echo "$@" > scontrol.arguments; fi
"""


@pytest.fixture
def sbatch(start, tmp_path):
    def submit(*arguments, srun=SRUN, **env):
        (tmp_path / "bin").mkdir(exist_ok=True)
        for name, text in {"srun": srun, "scontrol": SCONTROL}.items():
            (tmp_path / "bin" / name).write_text(text)
            (tmp_path / "bin" / name).chmod(0o755)
        return start(LAUNCH / "slurm.sh", *arguments, **{"SLURM_JOB_ID": 42, "SLURM_JOB_NUM_NODES": 1} | env)

    return submit


def listening_addresses(job):
    sockets = [each for process in job.processes() for each in process.net_connections("inet")]
    return [ipaddress.ip_address(each.laddr.ip) for each in sockets if each.status == psutil.CONN_LISTEN]


@pytest.mark.slow
def test_one_node_stays_on_loopback_through_a_restart_and_resumes_after_sigusr1(start, cpu, tmp_path):
    (tmp_path / "hold").touch()
    overrides = [jobs.SMALL_BATCHES, "checkpoint.every=5"]
    unset = {"GLOO_SOCKET_IFNAME": None, "NCCL_SOCKET_IFNAME": None}
    job = start(LAUNCH / "one_node.sh", "train.py", *overrides, RESTARTS=1, **unset)
    first = job.held_ranks(2)
    assert {job.variables_of(first[0])[name] for name in unset} == {"lo"}
    first[0].kill()
    job.await_(lambda: not set(first) & set(job.processes()))
    job.held_ranks(2)
    addresses = listening_addresses(job)
    # torchrun's store, and gloo on each rank.
    assert len(addresses) >= 3 and all(address.is_loopback for address in addresses)

    job.process.send_signal(signal.SIGUSR1)
    assert job.wait() != 0 and not job.processes()
    (folder,) = (tmp_path / "outputs").iterdir()
    assert toy.read(folder, "summary.json", ".")["status"] == "preempted"

    (tmp_path / "hold").unlink()
    last_step = max(step for step, _ in jobs.steps_seen(tmp_path, folder.name, 2))
    shutil.rmtree(tmp_path / "seen")
    cpu(toy.run_as_main, 2, tmp_path / "train.py", *overrides, f"run_dir={folder}")
    steps = {step for step, _ in jobs.steps_seen(tmp_path, folder.name, 2)}
    assert steps == set(range(last_step + 1, 30))
    assert toy.read(folder, "summary.json", ".")["status"] == "finished"


def test_one_node_refuses_an_option_that_would_leave_loopback(start):
    job = start(LAUNCH / "one_node.sh", "--standalone", "train.py")
    assert job.wait() == 1 and "--standalone cannot be set for a job that stays on loopback" in job.output


@pytest.mark.parametrize(
    ("script", "env", "words"),
    [
        ("nodes.sh", {"HEAD": "localhost"}, "NNODES: set it"),
        ("nodes.sh", {"NNODES": 2}, "HEAD: set it"),
        ("slurm.sh", {}, "submit this script with sbatch"),
    ],
)
def test_a_script_names_what_it_lacks(start, script, env, words):
    job = start(LAUNCH / script, "train.py", **env)
    assert job.wait() != 0 and words in job.output


@pytest.mark.parametrize(
    ("event", "status", "code", "is_requeued"),
    [
        ("warning", "preempted", 1, True),
        ("warning", "", 138, True),
        ("warning in a restart", "", 138, True),
        (None, "preempted", 1, True),
        ("warning", "finished", 0, False),
        ("warning", "finished", 1, False),
        ("warning", "failed", 1, False),
        ("scancel", "preempted", 1, False),
        ("scancel", "", 143, False),
        (None, "finished", 0, False),
        (None, "stopped", 0, False),
        (None, "failed", 1, False),
        (None, "", 2, False),
    ],
)
def test_slurm_requeues_only_a_preempted_job(sbatch, tmp_path, event, status, code, is_requeued):
    job = sbatch("train.py", STATUS=status, CODE=code, WAITS=event or "")
    job.await_((tmp_path / "started").exists)
    if event in ("warning", "warning in a restart"):
        job.process.send_signal(signal.SIGUSR1)
    elif event == "scancel":
        os.killpg(job.process.pid, signal.SIGTERM)
    assert job.wait() == code
    asked = [path.read_text() for path in tmp_path.glob("scontrol.arguments")]
    assert asked == ["requeue 42\n"] * is_requeued
    assert not list(tmp_path.glob(".slurm*"))


@pytest.mark.parametrize(
    ("events", "status", "requeues", "is_requeued"),
    [
        ("started saved", "preempted", 5, True),
        ("started saved", "", 5, True),
        ("started", "", 0, False),
        ("started", "preempted", 0, True),
        ("started", "preempted", 1, False),
        ("", "", 1, False),
    ],
)
def test_slurm_does_not_requeue_for_ever_without_progress(
    sbatch, tmp_path, events, status, requeues, is_requeued
):
    job = sbatch(
        "train.py", STATUS=status, CODE=1, WAITS="warning", EVENTS=events, SLURM_RESTART_COUNT=requeues
    )
    job.await_((tmp_path / "started").exists)
    job.process.send_signal(signal.SIGUSR1)
    assert job.wait() == 1
    assert (tmp_path / "scontrol.arguments").exists() == is_requeued != ("no new checkpoint" in job.output)
    assert int((tmp_path / "timeout").read_text()) > 3600


def test_slurms_nodes_meet_on_the_first(sbatch, tmp_path):
    nodes = {"SLURM_JOB_NUM_NODES": 2, "SLURM_JOB_NODELIST": "gpu[1-2]", "SLURM_CPUS_PER_TASK": 8}
    sbatch("train.py", "+note=a b", STATUS="finished", CODE=0, RANKS=4, RESTARTS=2, **nodes).succeed()
    arguments = (tmp_path / "srun.arguments").read_text().splitlines()
    options = {"--nnodes=2", "--nproc-per-node=4", "--rdzv-endpoint=gpu1:20042", "--max-restarts=2"}
    assert options <= set(arguments) and any("SIGUSR1" in word for word in arguments)
    assert (arguments[0], arguments[-2:]) == ("--cpus-per-task=8", ["train.py", "+note=a b"])


@pytest.mark.slow
def test_a_requeued_job_goes_on_where_the_warning_stopped_it(sbatch, tmp_path):
    (tmp_path / "hold").touch()
    submission = {"srun": '#!/bin/sh\nexec "$@"', "RANKS": 1}
    job = sbatch("train.py", jobs.SMALL_BATCHES, **submission)
    job.held_ranks(1)
    job.process.send_signal(signal.SIGUSR1)
    assert job.wait() != 0 and (tmp_path / "scontrol.arguments").read_text() == "requeue 42\n"
    assert toy.read(tmp_path, "summary.json", "outputs/slurm-42")["status"] == "preempted"

    (tmp_path / "hold").unlink()
    sbatch("train.py", jobs.SMALL_BATCHES, SLURM_RESTART_COUNT=1, **submission).succeed()
    assert sorted(step for step, _ in jobs.steps_seen(tmp_path, "slurm-42", 1)) == list(range(60))
