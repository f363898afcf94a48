"""A trial: the user's own command, run again in a fresh process and ended after a few batches."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import psutil

from paceline.autotune.calibration import Calibration
from paceline.distributed.launch import environment_for_one_process
from paceline.records.files import write_json
from paceline.records.schema import read_record

T = TypeVar("T")

_VARIABLE = "PACELINE_TRIAL"
_RESULT_FILE, _FAILURE_FILE = "result.json", "failure.json"
# A short timeout_s is meant for syncs, and not for importing torch and loading data.
_LEAST_TIMEOUT_S = 30.0
_SHOWN_LINES = 25


@dataclass(frozen=True)
class Failure:
    """What a trial says of its own end."""

    cause: str
    ran_out: bool = False


class TrialFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.cause)
        self.ran_out = failure.ran_out


@dataclass(frozen=True)
class Trial:
    """What the child process is asked to do. Its run writes into a folder that is thrown away."""

    purpose: str  # baseline, calibration or confirmation
    # These replace the script's own settings, where they are given.
    batch_size: int | None = None
    micro_batch_size: int | None = None
    device: str | None = None
    limit_bytes: int | None = None
    preallocate_bytes: int | None = None
    # A budget leaves room for what syncing would hold on this many ranks.
    ranks: int | None = None
    timed_sizes: list[int] | None = None
    # The parent ends a trial on CPU whose resident size passes this, before the machine has to.
    most_resident_bytes: int | None = None
    folder: str = ""
    parent_pid: int = field(default_factory=os.getpid)

    @classmethod
    def of_this_process(cls) -> "Trial | None":
        text = os.environ.get(_VARIABLE)
        return cls(**json.loads(text)) if text else None

    def end_with_parent(self) -> None:
        def watch() -> None:
            while os.getppid() == self.parent_pid:
                time.sleep(0.2)
            _end_children(os.getpid())
            os._exit(1)

        threading.Thread(target=watch, name="paceline-trial", daemon=True).start()

    def show_progress(self) -> None:
        os.utime(self.folder)

    def report(self, result: Any) -> None:
        """A later result replaces an earlier one."""
        write_json(
            Path(self.folder, _FAILURE_FILE if isinstance(result, Failure) else _RESULT_FILE), asdict(result)
        )


def own_command() -> list[str] | None:
    """None in a notebook or a shell, where no script would run again."""
    arguments = sys.orig_argv[1:]
    interactive = hasattr(sys, "ps1") or sys.flags.interactive or "ipykernel" in sys.modules
    return None if interactive or sys.argv[0] in ("", "-") or not arguments else [sys.executable, *arguments]


def calibrate(
    command: Sequence[str],
    log_path: Path,
    timeout_s: float,
    timed_sizes: Sequence[int] = (),
    environment: Mapping[str, str] | None = None,
) -> Calibration:
    """A calibration with timings, or TrialFailed."""
    trial = Trial("calibration", timed_sizes=list(timed_sizes))
    calibration, failure = run_trial(
        command, trial, Calibration, log_path, timeout_s, environment=environment
    )
    if calibration is None or not calibration.step_seconds:
        raise failure or TrialFailed(Failure("its loop ended before its steps had been measured"))
    return calibration


def run_trial(
    command: Sequence[str],
    trial: Trial,
    kind: type[T],
    log_path: Path,
    timeout_s: float,
    while_waiting: Callable[[], None] = lambda: None,
    environment: Mapping[str, str] | None = None,
) -> tuple[T | None, TrialFailed | None]:
    """Its last result and its failure, of which there is at least one."""
    with tempfile.TemporaryDirectory(prefix="paceline-trial-") as folder, open(log_path, "ab") as output:
        request = json.dumps(vars(replace(trial, folder=folder)))
        variables = environment_for_one_process() | dict(environment or {}) | {_VARIABLE: request}
        # Only a script that runs itself again can have left the folder that it was started in.
        cwd = None if trial.timed_sizes is not None else starting_folder()
        start = output.tell()
        child = subprocess.Popen(
            command, cwd=cwd, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        try:
            failure = _wait(child, trial, Path(folder), max(timeout_s, _LEAST_TIMEOUT_S), while_waiting)
        finally:
            if child.poll() is None:
                _end_children(child.pid)
                child.kill()
                child.wait()
        result_file, failure_file = Path(folder, _RESULT_FILE), Path(folder, _FAILURE_FILE)
        result = read_record(kind, result_file) if result_file.exists() else None
        if failure_file.exists():
            failure = read_record(Failure, failure_file)
        elif failure is None and (child.returncode or result is None):
            lines = (
                log_path.read_bytes()[start:].decode(errors="replace").strip().splitlines()[-_SHOWN_LINES:]
            )
            # The system kills a process that exhausts the machine's memory.
            was_killed = child.returncode == -getattr(signal, "SIGKILL", 9)
            failure = Failure("\n".join([f"it ended with code {child.returncode}", *lines]), was_killed)
        return result, TrialFailed(failure) if failure else None


def _wait(
    child: subprocess.Popen[bytes],
    trial: Trial,
    folder: Path,
    timeout_s: float,
    meanwhile: Callable[[], None],
) -> Failure | None:
    last_change, deadline = None, 0.0
    while child.poll() is None:
        if (change := folder.stat().st_mtime_ns) != last_change:
            last_change, deadline = change, time.monotonic() + timeout_s
        if time.monotonic() > deadline:
            return Failure(
                f"it made no progress for {timeout_s:g} s, and was ended. Raise timeout_s if it is slow"
            )
        with contextlib.suppress(psutil.Error):
            if (
                trial.most_resident_bytes
                and psutil.Process(child.pid).memory_info().rss > trial.most_resident_bytes
            ):
                return Failure("It went far above memory.limit, and was ended.", ran_out=True)
        meanwhile()
        time.sleep(0.02)
    return None


def starting_folder() -> str | None:
    """Where a script with a relative path was started, which it may since have left."""
    script = getattr(sys.modules["__main__"], "__file__", None) or ""
    return script.removesuffix(sys.argv[0]) or None if script.endswith(os.sep + sys.argv[0]) else None


def _end_children(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
