"""The folders of a sweep's jobs. `paceline compare` reads them too, so nothing here imports torch."""

import hashlib
import re
import time
from collections.abc import Sequence
from pathlib import Path

from paceline.records.folder import MEMORY_FILE, SUMMARY_FILE, makes, numbered, unwritable
from paceline.settings import user_path

_LONGEST_NAME = 100


def new_sweep_folder() -> Path:
    parent = Path("outputs").absolute()
    try:
        parent.mkdir(exist_ok=True)
        return next(filter(makes, numbered(parent, time.strftime("sweep-%Y-%m-%d_%H-%M-%S"))))
    except OSError as error:
        raise unwritable("outputs", error) from None


def job_name(swept: Sequence[str]) -> str:
    """`sync.every-10_lr-0.1`. It has no job number, so it lasts when the sweep gains or loses values."""
    exact = "_".join(override.lstrip("+").replace("=", "-", 1) for override in swept) or "job"
    # These characters need no quotes, in a shell or in an override.
    name = re.sub(r"[^\w.+-]+", "-", exact, flags=re.ASCII)[:_LONGEST_NAME]
    if name == exact:
        return name
    return f"{name.strip('-')}-{hashlib.sha256(exact.encode(errors='replace')).hexdigest()[:8]}"


def is_run(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in (SUMMARY_FILE, MEMORY_FILE, "rank0.log"))


def runs_in(folder: Path) -> list[Path]:
    """The runs directly inside a folder that is no run itself, with the numbers in their names in order."""
    folder = user_path(folder)
    if not folder.is_dir() or is_run(folder):
        return []
    return sorted((path for path in folder.iterdir() if is_run(path)), key=_by_numbers)


def _by_numbers(path: Path) -> list[str | float]:
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", path.name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]
