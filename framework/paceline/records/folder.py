"""Claiming a run's folder, so that nothing already in it is lost."""

import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path

from paceline.errors import ConfigError
from paceline.records.files import read_json
from paceline.records.locks import try_lock

CONFIG_FILE, SUMMARY_FILE = "config.yaml", "summary.json"
MODEL_FILE, BEST_FILE, BASELINE_LOG = "model.safetensors", "best.safetensors", "baseline.log"
MEMORY_FILE, HISTORY_FILE, REPORT_FILE = "memory.json", "history.json", "report.html"
SIZES_FILE, BUDGET_FILE, TRIALS_LOG = "sizes.json", "budget.json", "trials.log"
LIVE_FOLDER, TENSORBOARD_FOLDER = "live", "tensorboard"
_LOCK_FILE = ".paceline"
_RUN_FILES = (
    CONFIG_FILE,
    SUMMARY_FILE,
    MODEL_FILE,
    BEST_FILE,
    BASELINE_LOG,
    TRIALS_LOG,
    MEMORY_FILE,
    HISTORY_FILE,
    "metrics.jsonl",
    REPORT_FILE,
    LIVE_FOLDER,
    TENSORBOARD_FOLDER,
)


class Claim:
    """Rank 0 holds it for as long as the run lasts."""

    def __init__(self, run_dir: str | os.PathLike[str] | None) -> None:
        try:
            self.path = Path(run_dir).expanduser().absolute() if run_dir else _new_folder()
            self.path.mkdir(parents=True, exist_ok=True)
            self._refuse_if_taken()
            self._lock = open(self.path / _LOCK_FILE, "a")  # noqa: SIM115
            # `paceline report` holds the lock for a moment, to see whether the run is alive.
            if not try_lock(self._lock, wait_s=0.1):
                self._lock.close()
                raise ConfigError(f"Another job is writing to run_dir={self.path}. Choose another run_dir.")
            self._set_aside_last_attempt()
        except OSError as error:
            raise unwritable(run_dir or "outputs", error) from None

    def release(self) -> None:
        self._lock.close()

    def _run_files(self) -> list[Path]:
        named = [self.path / name for name in _RUN_FILES]
        return [path for path in named if path.exists()] + sorted(self.path.glob("rank[0-9]*.log"))

    def _refuse_if_taken(self) -> None:
        files = self._run_files()
        if self.path / SUMMARY_FILE in files and _has_ended(self.path):
            raise ConfigError(
                f"run_dir={self.path} holds a finished run. Choose another run_dir, or delete that folder."
            )
        if files and not any((self.path / mark).exists() for mark in (_LOCK_FILE, "rank0.log")):
            raise ConfigError(
                f"run_dir={self.path} holds a {files[0].name} that is not from a Paceline run, "
                "and it would be overwritten. Choose a new or empty folder."
            )

    def _set_aside_last_attempt(self) -> None:
        if files := self._run_files():
            aside = _make_first_free(self.path, (f"attempt-{number}" for number in itertools.count(1)))
            for file in files:
                file.rename(aside / file.name)


def is_claimed(run_dir: Path) -> bool:
    """Whether a job is writing to the folder now."""
    try:
        with open(run_dir / _LOCK_FILE) as lock:
            return not try_lock(lock, shared=True)
    except OSError:
        return False


def unwritable(run_dir: object, error: OSError) -> ConfigError:
    return ConfigError(
        f"run_dir={run_dir} cannot be written: {error.strerror or error}. Choose a writable folder."
    )


def _has_ended(run_dir: Path) -> bool:
    return read_json(run_dir / SUMMARY_FILE).get("status") not in ("failed", "preempted")


def _new_folder() -> Path:
    parent = Path("outputs").absolute()
    job = os.environ.get("SLURM_JOB_ID")
    stem = f"slurm-{job}" if job else time.strftime("%Y-%m-%d_%H-%M-%S")
    parent.mkdir(exist_ok=True)
    return _make_first_free(parent, itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2))))


def _make_first_free(parent: Path, names: Iterator[str]) -> Path:
    while True:
        path = parent / next(names)
        try:
            path.mkdir()
        except FileExistsError:
            continue
        return path
