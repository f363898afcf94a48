"""The runner of child processes. The tests of the doctor, trials and sweeps cover it in use."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from paceline.processes import ChildProcess, SignalForwarder

pytestmark = pytest.mark.process

SLEEP = "import time; time.sleep(60)"


def python(code):
    return [sys.executable, "-c", code]


def ends_within(seconds, process):
    deadline = time.monotonic() + seconds
    try:
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                process.kill()
                return False
            time.sleep(0.02)
    except psutil.NoSuchProcess:
        pass
    return True


def test_a_child_appends_to_its_log_and_reads_only_its_own_part(tmp_path):
    (log := tmp_path / "log").write_text("earlier\n")
    child = ChildProcess(python("raise SystemExit('mine')"), env=os.environ, log_path=log)
    assert child.supervise(lambda: None) is None
    assert (child.wait(), child.output(), log.read_text()) == (1, "mine\n", "earlier\nmine\n")


def test_an_error_while_waiting_kills_the_child():
    child = ChildProcess(python(SLEEP), env=os.environ)
    with pytest.raises(ZeroDivisionError):
        child.supervise(lambda: 1 / 0)
    assert child.wait() == -signal.SIGKILL


@pytest.mark.parametrize("kill_orphans", [False, True])
def test_orphans_are_killed_only_on_request(tmp_path, kill_orphans):
    code = f"import subprocess, time; print(subprocess.Popen({python(SLEEP)}).pid, flush=True); {SLEEP}"
    child = ChildProcess(python(code), env=os.environ, log_path=tmp_path / "log")
    while not child.output().endswith("\n"):
        time.sleep(0.02)
    orphan = psutil.Process(int(child.output()))
    child.supervise(lambda: child.send_signal(signal.SIGTERM), kill_orphans=kill_orphans)
    assert ends_within(0, orphan) == kill_orphans


def test_a_signal_between_two_commands_reaches_the_next():
    forwarder = SignalForwarder()
    with forwarder.listening():
        signal.raise_signal(signal.SIGUSR1)
        assert forwarder.run(python(SLEEP), env=os.environ, cwd=None) == -signal.SIGUSR1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux kills a process with its parent")
def test_a_rank_is_killed_with_its_parent():
    rank = f"import os, paceline.processes as p; p.end_with_parent(); print(os.getpid(), flush=True); {SLEEP}"
    code = f"import subprocess; subprocess.run({python(rank)})"
    with subprocess.Popen(python(code), stdout=subprocess.PIPE) as parent:
        process = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    assert ends_within(10, process)
