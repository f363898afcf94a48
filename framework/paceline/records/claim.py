"""Locks a run's folder, so that one job writes to it and nothing already in it is lost."""

import contextlib
import itertools
import os
import shutil
import time
from collections.abc import Iterable, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import IO
from weakref import WeakSet

from paceline.errors import ConfigError, NewerFormat, PacelineError
from paceline.records import folder
from paceline.records.folder import (
    BEST_FILE,
    METRICS_FILE,
    SUMMARY_FILE,
    checkpoints_in,
    link_or_copy,
    numbered_paths,
    read_json,
    try_lock,
    try_mkdir,
)

_LOCK_FILE = ".paceline"
_RESULTS = (
    folder.CONFIG_FILE,
    SUMMARY_FILE,
    folder.MODEL_FILE,
    BEST_FILE,
    folder.MEMORY_FILE,
    folder.HISTORY_FILE,
    folder.REPORT_FILE,
    folder.RESULT_FILE,
    folder.LIVE_FOLDER,
)
# A resumed run adds to these.
_LOGS = (METRICS_FILE, folder.BASELINE_LOG, folder.TRIALS_LOG, folder.TENSORBOARD_FOLDER)
# `paceline report` holds the lock for a moment, and the last attempt's rank 0 until torchrun has killed it.
_REPORT_WAIT_S, _RESTART_WAIT_S = 0.1, 35.0


class Claim:
    """The lock on a run's folder, which rank 0 holds for as long as the run lasts.

    Taking it changes none of the run's files. A folder with foreign files, another job or a finished run
    raises ConfigError.
    """

    def __init__(self, path: Path, is_restart: bool) -> None:
        """`is_restart` allows a finished run, since the last attempt may have been killed after its end."""
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        files = self._files(*_RESULTS, *_LOGS) + self._rank_logs()
        if files and not (self._files(_LOCK_FILE, "rank0.log") or checkpoints_in(path)):
            if not has_ended(path):
                raise ConfigError(
                    f"run_dir={path} holds a {files[0].name} that is not from a Paceline run, "
                    "and it would be overwritten. Choose a new or empty folder."
                )
            raise _finished(path)
        self._lock = open(path / _LOCK_FILE, "a")  # noqa: SIM115
        # The marks to put back if the run is refused.
        self._earlier_marks: list[str] = []
        try:
            if not try_lock(self._lock, wait_s=_RESTART_WAIT_S if is_restart else _REPORT_WAIT_S):
                raise ConfigError(f"Another job is writing to run_dir={path}. Choose another run_dir.")
            self.last_status = status_of(path)
            if has_ended(path) and not (is_restart or checkpoints_in(path)):
                raise _finished(path)
        except BaseException:
            self.release()
            raise
        _held_locks().add(self._lock)

    def mark(self, identity: str, token: str) -> None:
        """Write whose folder this is into the lock file, and a token that shows ranks that they share it."""
        self._earlier_marks = marks_of(self.path)
        self._write_marks([identity, token])

    def start_again(self) -> None:
        """Move the last attempt's files aside, for a run that starts from step 0."""
        self._earlier_marks = []
        self._set_aside(self._files(*_RESULTS, *_LOGS) + self._rank_logs())

    def go_back_to(self, checkpoint: Path, metrics_bytes: Mapping[str, int], damaged: Iterable[Path]) -> None:
        """Move aside whatever came after the checkpoint, since it will be done again."""
        self._earlier_marks = []
        best, saved_best = self.path / BEST_FILE, checkpoint / BEST_FILE
        keeps_best = best.exists() and saved_best.exists() and best.samefile(saved_best)
        self._set_aside(
            [*damaged, *(file for file in self._files(*_RESULTS) if not (keeps_best and file == best))]
        )
        if saved_best.exists() and not keeps_best:
            link_or_copy(saved_best, best)
        for name, length in folder.metrics_bytes_in(self.path).items():
            if length > (kept := metrics_bytes.get(name, 0)):
                (self.aside / name).parent.mkdir(parents=True, exist_ok=True)
                with open(self.path / name, "r+b") as file, open(self.aside / name, "wb") as later:
                    file.seek(kept)
                    shutil.copyfileobj(file, later)
                    file.truncate(kept)

    def release(self) -> None:
        with contextlib.suppress(OSError, ValueError), self._lock:
            if self._earlier_marks:
                self._write_marks(self._earlier_marks)

    @cached_property
    def aside(self) -> Path:
        """The folder for what the last attempt has left."""
        return next(
            path for path in (self.path / f"attempt-{n}" for n in itertools.count(1)) if try_mkdir(path)
        )

    def _write_marks(self, marks: list[str]) -> None:
        self._lock.truncate(0)
        self._lock.writelines(f"{mark}\n" for mark in marks)
        self._lock.flush()
        with contextlib.suppress(OSError):
            os.fsync(self._lock.fileno())

    def _files(self, *names: str) -> list[Path]:
        return [path for path in (self.path / name for name in names) if path.exists()]

    def _rank_logs(self) -> list[Path]:
        return sorted(self.path.glob("rank[0-9]*.log"))

    def _set_aside(self, files: Iterable[Path]) -> None:
        for file in files:
            file.rename(self.aside / file.name)


def default_folder(identity: str) -> Path:
    """Make a folder under outputs/, or reuse one that this SLURM job left unfinished with this config."""
    parent, job = Path("outputs").absolute(), os.environ.get("SLURM_JOB_ID")
    parent.mkdir(exist_ok=True)
    is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"

    def is_ours(path: Path) -> bool:
        if marks_of(path)[:1] != [identity] or is_locked(path):
            return False
        return not has_ended(path) or (is_requeued and bool(checkpoints_in(path)))

    paths = numbered_paths(parent, f"slurm-{job}" if job else time.strftime("%Y-%m-%d_%H-%M-%S"))
    return next(path for path in paths if try_mkdir(path) or (job and is_ours(path)))


def is_locked(run_dir: Path) -> bool:
    """Whether a job is writing to the folder now."""
    try:
        with open(run_dir / _LOCK_FILE) as lock:
            return not try_lock(lock, shared=True)
    except OSError:
        return False


def marks_of(run_dir: Path) -> list[str]:
    """Return the identity and token that `Claim.mark` wrote, or an empty list."""
    try:
        return (run_dir / _LOCK_FILE).read_text(errors="replace").split()
    except OSError:
        return []


def status_of(run_dir: Path) -> object:
    """Return the status in summary.json, or None if there is none.

    A summary that a crash has left unreadable must not keep a checkpoint from being used.
    """
    try:
        return read_json(run_dir / SUMMARY_FILE).get("status") if (run_dir / SUMMARY_FILE).exists() else None
    except PacelineError as error:
        if isinstance(error, NewerFormat) or not checkpoints_in(run_dir):
            raise
        return None


def has_ended(run_dir: Path) -> bool:
    return status_of(run_dir) not in (None, "failed", "preempted")


def _finished(run_dir: Path) -> ConfigError:
    return ConfigError(
        f"run_dir={run_dir} holds a finished run. Choose another run_dir, or delete that folder."
    )


@cache
def _held_locks() -> WeakSet[IO[str]]:
    """Return the set of held locks, which a forked child closes.

    A DataLoader worker would otherwise share a lock, and hold it for seconds after its rank was killed.
    """
    locks = WeakSet[IO[str]]()

    def close_in_child() -> None:
        for lock in list(locks):
            lock.close()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=close_in_child)
    return locks
