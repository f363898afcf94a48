"""Reading and writing the JSON files of a run's folder."""

import contextlib
import json
import math
import os
from pathlib import Path
from typing import Any

from paceline.errors import NewerFormat, PacelineError
from paceline.settings import MiB, format_bytes

FORMAT = 1
MAX_FILE_BYTES = 64 * MiB


def write_json(path: Path, data: dict[str, Any], compact: bool = False) -> None:
    write_text(path, json_text(data, compact))


def json_text(data: dict[str, Any], compact: bool = False) -> str:
    """NaN and infinity become null."""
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
