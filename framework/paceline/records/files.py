"""Reads, writes and locks the files of a run's folder."""

import contextlib
import json
import math
import os
import sys
import time
from pathlib import Path
from typing import IO, Any

from paceline.errors import NewerFormat, PacelineError
from paceline.settings import MiB, format_bytes

FORMAT = 1
MAX_FILE_BYTES = 64 * MiB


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


def read_json(path: Path) -> dict[str, Any]:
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
    if version > FORMAT:
        raise NewerFormat(f"{path} has format {version}, but this version reads {FORMAT}. Upgrade Paceline.")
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
