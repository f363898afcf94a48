"""Runs a trial, such as the baseline's: the user's own command again, in a process that ends early.

The parent passes a `Trial` in an environment variable. The child answers with JSON files in a temporary
folder, whose modification time is its heartbeat.
"""

import json
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from paceline.autotune.calibration import Calibration
from paceline.distributed.group import Group
from paceline.distributed.launch import Launch
from paceline.processes import ChildProcess, end_with_parent, environment_for_one_process
from paceline.records.folder import BASELINE_LOG, write_json
from paceline.records.memory import Finding
from paceline.records.schema import read_record
from paceline.records.summary import Baseline

log = logging.getLogger(__name__)

T = TypeVar("T")

_VARIABLE = "PACELINE_TRIAL"
_RESULT_FILE, _FAILURE_FILE = "result.json", "failure.json"
# A short timeout_s is meant for syncs, and not for importing torch and loading data.
_LEAST_TIMEOUT_S = 30.0
_SHOWN_LINES = 25

NO_COMMAND = (
    "only the first run of a script under python or torchrun can be run again, and not a notebook, nor a "
    "script that starts its own ranks, as with mp.spawn"
)


@dataclass(frozen=True)
class Failure:
    """Why a trial failed. `ran_out` is true if it ran out of memory."""

    cause: str
    ran_out: bool = False


class TrialFailed(Exception):
    """A trial's `Failure`, as an exception."""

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
    # Under memory.shard or FSDP, it holds the largest shard that a rank would among this many.
    shards: int = 1
    # The ranks of an island, where the parent knows what `sync.island_size=node` comes to.
    island_size: int | None = None
    # Its batches are made this many times as large, as sync.balance may make a rank's.
    stretch: float = 1
    timed_sizes: list[int] | None = None
    # The parent ends a trial on CPU whose resident size passes this, before the machine has to.
    most_resident_bytes: int | None = None
    folder: str = ""
    parent_pid: int = field(default_factory=os.getpid)

    @classmethod
    def of_this_process(cls) -> "Trial | None":
        """Return the trial that this process was started for, or None in an ordinary run."""
        text = os.environ.get(_VARIABLE)
        return cls(**json.loads(text)) if text else None

    def end_with_parent(self) -> None:
        end_with_parent(self.parent_pid)

    def show_progress(self) -> None:
        """Send the parent a heartbeat, which restarts its timeout."""
        os.utime(self.folder)

    def report(self, result: Any) -> None:
        """Give the parent a result or a `Failure`. A later result replaces an earlier one."""
        write_json(
            Path(self.folder, _FAILURE_FILE if isinstance(result, Failure) else _RESULT_FILE), asdict(result)
        )


def own_command() -> list[str] | None:
    """Return the command that started this script, or None if it cannot start one rank again.

    That is so in a notebook or a shell, and where the script itself starts or connects its ranks.
    """
    arguments, launch = sys.orig_argv[1:], Launch.read()
    is_child = multiprocessing.parent_process() is not None
    # Unless it was forked, a child's command is multiprocessing's own.
    is_spawned = is_child and any(each.startswith("from multiprocessing") for each in arguments)
    if is_spawned or (launch.size > 1 and (is_child or launch.is_scripts)):
        return None
    interactive = hasattr(sys, "ps1") or sys.flags.interactive or "ipykernel" in sys.modules
    return None if interactive or sys.argv[0] in ("", "-") or not arguments else [sys.executable, *arguments]


def calibrate(
    command: Sequence[str],
    log_path: Path,
    timeout_s: float,
    timed_sizes: Sequence[int] = (),
    environment: Mapping[str, str] | None = None,
    shards: int = 1,
) -> Calibration:
    """Run a calibration trial that also times steps. Raises TrialFailed if none was timed."""
    trial = Trial("calibration", shards=shards, timed_sizes=list(timed_sizes))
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
    """Run `command` as a trial, and return its last result, read as `kind`, and its failure.

    At least one of the two is set. `timeout_s` limits the time between heartbeats.
    """
    with tempfile.TemporaryDirectory(prefix="paceline-trial-") as folder:
        request = json.dumps(vars(replace(trial, folder=folder)))
        env = environment_for_one_process() | dict(environment or {}) | {_VARIABLE: request}
        # Only a script that runs itself again can have left the folder that it was started in.
        cwd = None if trial.timed_sizes is not None else starting_folder()
        child = ChildProcess(command, env=env, cwd=cwd, log_path=log_path)
        failure = _supervise(child, trial, Path(folder), max(timeout_s, _LEAST_TIMEOUT_S), while_waiting)
        exit_code = child.wait()
        result_file, failure_file = Path(folder, _RESULT_FILE), Path(folder, _FAILURE_FILE)
        result = read_record(kind, result_file) if result_file.exists() else None
        if failure_file.exists():
            failure = read_record(Failure, failure_file)
        elif failure is None and (exit_code or result is None):
            lines = child.output().strip().splitlines()[-_SHOWN_LINES:]
            # The system kills a process that exhausts the machine's memory.
            was_killed = exit_code == -getattr(signal, "SIGKILL", 9)
            failure = Failure("\n".join([f"it ended with code {exit_code}", *lines]), was_killed)
        return result, TrialFailed(failure) if failure else None


def _supervise(
    child: ChildProcess, trial: Trial, folder: Path, timeout_s: float, while_waiting: Callable[[], None]
) -> Failure | None:
    """Wait for the trial to exit. If it stalls or outgrows its memory, kill it and return the reason."""
    last_change, deadline = None, 0.0

    def reason_to_stop() -> Failure | None:
        nonlocal last_change, deadline
        if (change := folder.stat().st_mtime_ns) != last_change:
            last_change, deadline = change, time.monotonic() + timeout_s
        if time.monotonic() > deadline:
            return Failure(
                f"it made no progress for {timeout_s:g} s, and was ended. Raise timeout_s if it is slow"
            )
        if trial.most_resident_bytes and child.resident_bytes() > trial.most_resident_bytes:
            return Failure("It went far above memory.limit, and was ended.", ran_out=True)
        while_waiting()
        return None

    return child.supervise(reason_to_stop)


def starting_folder() -> str | None:
    """Return the folder where a script with a relative path was started, which it may since have left."""
    script = getattr(sys.modules["__main__"], "__file__", None) or ""
    return script.removesuffix(sys.argv[0]) or None if script.endswith(os.sep + sys.argv[0]) else None


def measure_baseline(
    world: Group, command: Sequence[str] | None, trial: Trial, run_dir: Path
) -> tuple[Baseline | None, list[Finding]]:
    """Run the trial on rank 0. The others wait on the host, so that it has the device to itself.

    A baseline that fails costs a column of the report, and never the training.
    """
    baseline, findings = None, []
    if world.rank == 0:
        reason: object = NO_COMMAND
        try:
            if command is not None:
                log_path = run_dir / BASELINE_LOG
                baseline, reason = run_trial(
                    command, trial, Baseline, log_path, world.worker.timeout_s, world.worker.stay_alive
                )
        except OSError as error:
            reason = error
        if baseline is None:
            see = f" See {BASELINE_LOG} in the run's folder." if command else ""
            last_line = str(reason).strip().splitlines()[-1].rstrip(".")
            findings.append(Finding("baseline", None, f"There is no baseline: {last_line}.{see}"))
            log.warning("%s", findings[0].message)
    return world.broadcast(baseline), findings
