"""Names the files in a run's folder, and finds runs and checkpoints on disk."""

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from paceline.errors import ConfigError
from paceline.settings import user_path

CONFIG_FILE, SUMMARY_FILE, METRICS_FILE = "config.yaml", "summary.json", "metrics.jsonl"
MODEL_FILE, BEST_FILE, BASELINE_LOG = "model.safetensors", "best.safetensors", "baseline.log"
MEMORY_FILE, HISTORY_FILE, REPORT_FILE = "memory.json", "history.json", "report.html"
SIZES_FILE, BUDGET_FILE, TRIALS_LOG = "sizes.json", "budget.json", "trials.log"
LIVE_FOLDER, TENSORBOARD_FOLDER, CHECKPOINTS_FOLDER = "live", "tensorboard", "checkpoints"


def checkpoints_in(run_dir: Path) -> list[Path]:
    """List a run's checkpoints, the newest first. A second checkpoint of one step ends in `-2`."""
    found = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for path in (run_dir / CHECKPOINTS_FOLDER).iterdir():
            if match := re.fullmatch(r"step-(\d+)(?:-(\d+))?", path.name):
                found.append((int(match[1]), int(match[2] or 1), path))
    return [path for *_, path in sorted(found, reverse=True)]


def metrics_bytes_in(run_dir: Path) -> dict[str, int]:
    """Return the length of each file of metrics. Each is opened, which makes NFS refresh its size."""
    lengths = {}
    for path in [run_dir / METRICS_FILE, *run_dir.glob(f"{TENSORBOARD_FOLDER}/rank*/events.*")]:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            lengths[path.relative_to(run_dir).as_posix()] = file.seek(0, os.SEEK_END)
    return lengths


def numbered_paths(parent: Path, stem: str) -> Iterator[Path]:
    """Yield `stem`, `stem_2`, `stem_3` and so on."""
    yield parent / stem
    yield from (parent / f"{stem}_{number}" for number in itertools.count(2))


def try_mkdir(folder: Path) -> bool:
    """Make the folder. False if it exists, so that of several jobs only one gets it."""
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-link a file, or else copy it. Only for files that are replaced, and never written in place."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def unwritable(run_dir: object, error: OSError) -> ConfigError:
    return ConfigError(
        f"run_dir={run_dir} cannot be written: {error.strerror or error}. Choose a writable folder."
    )


def is_run(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in (SUMMARY_FILE, MEMORY_FILE, "rank0.log"))


def runs_in(folder: Path) -> list[Path]:
    """List the runs directly inside a sweep's folder, ordered by the numbers in their names."""
    folder = user_path(folder)
    if not folder.is_dir() or is_run(folder):
        return []
    return sorted((path for path in folder.iterdir() if is_run(path)), key=_natural_order)


def _natural_order(path: Path) -> list[str | float]:
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", path.name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]
