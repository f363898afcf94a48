"""Names, reads, writes and locks the files in a run's folder, and finds runs and checkpoints on disk."""

import contextlib
import itertools
import json
import math
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from paceline.errors import ConfigError, NewerFormat, PacelineError
from paceline.settings import MiB, format_bytes, user_path

CONFIG_FILE, SUMMARY_FILE, METRICS_FILE = "config.yaml", "summary.json", "metrics.jsonl"
MODEL_FILE, BEST_FILE, BASELINE_LOG = "model.safetensors", "best.safetensors", "baseline.log"
MEMORY_FILE, HISTORY_FILE, REPORT_FILE = "memory.json", "history.json", "report.html"
SIZES_FILE, BUDGET_FILE, TRIALS_LOG = "sizes.json", "budget.json", "trials.log"
LIVE_FOLDER, TENSORBOARD_FOLDER, CHECKPOINTS_FOLDER = "live", "tensorboard", "checkpoints"
RESULT_FILE = "result.json"
FORMAT = 1
MAX_FILE_BYTES = 64 * MiB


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


def write_json(path: Path, data: dict[str, Any], compact: bool = False) -> None:
    write_text(path, json_text(data, compact))


def json_text(data: dict[str, Any], compact: bool = False) -> str:
    """Encode `data` with the format's number. NaN and infinity become null."""
    layout: dict[str, Any] = {"separators": (",", ":")} if compact else {"indent": 2}
    try:
        return json.dumps({"format": FORMAT, **data}, allow_nan=False, **layout) + "\n"
    except ValueError:
        return json.dumps(_finite({"format": FORMAT, **data}), **layout) + "\n"


def write_text(path: Path, text: str) -> None:
    """Replace `path` in one step, so that a reader never sees half a file."""
    # Not the process id, which ranks on different hosts can share.
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}.tmp")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise PacelineError(
            f"Cannot write {path}: {error.strerror}. Check the folder's permissions and the free space."
        ) from error


def read_json(path: Path, newest: int = FORMAT) -> dict[str, Any]:
    """Read a file that `write_json` wrote. Anything else raises a PacelineError that names it."""
    try:
        if not path.is_file():
            raise PacelineError(f"{path} does not exist. Give a run's folder, such as outputs/NAME.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise PacelineError(f"{path} is above {format_bytes(MAX_FILE_BYTES)}: Paceline did not write it.")
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise PacelineError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from error
    version = data.get("format") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise PacelineError(
            f'{path} has no "format" number: Paceline did not write it. Give a run\'s folder.'
        )
    if version > newest:
        raise NewerFormat(f"{path} has format {version}, but this version reads {newest}. Upgrade Paceline.")
    return dict(data)


def damaged(path: Path, cause: object) -> PacelineError:
    return PacelineError(f"{path} is damaged: {cause}. Restore it from a copy, or run again.")


def _finite(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value


def try_lock(file: IO[Any], wait_s: float = 0.0, shared: bool = False) -> bool:
    """Take an advisory lock until the file is closed. False only if another is known to hold it."""
    if sys.platform == "win32":
        return True
    import fcntl

    deadline = time.monotonic() + wait_s
    while True:
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.001)
            continue
        except OSError:
            pass  # Some cluster file systems have no locks.
        return True
