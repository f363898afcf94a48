"""Appends each call of `run.log` to metrics.jsonl, and its numbers to TensorBoard where it is installed."""

import importlib.util
import io
import json
import logging
import math
import os
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from paceline.records.folder import FORMAT, METRICS_FILE, TENSORBOARD_FOLDER, try_lock

log = logging.getLogger(__name__)

_OWN_KEYS = ("format", "rank", "step", "time_s")
# An event costs tens of microseconds, most of it a checksum in Python, so each name is rate-limited.
BURST_POINTS, POINTS_PER_SECOND = 1000, 100


class Row(NamedTuple):
    """The values of one call of `run.log`, with the step and the seconds since the run's start."""

    step: int
    time_s: float
    values: dict[str, Any]


class MetricsWriter:
    """Writes one rank's rows. A failure to write warns once, and training goes on."""

    def __init__(self, run_dir: Path, rank: int) -> None:
        self._path, self._rank = run_dir / METRICS_FILE, rank
        self._warned = False
        self._tensorboard = TensorBoardWriter(run_dir, rank)

    def write(self, rows: list[Row]) -> None:
        text = "".join(json.dumps(self._fields(row)) + "\n" for row in rows)
        try:
            with open(self._path, "a", encoding="utf-8") as file:
                # Appends from several hosts can overwrite each other on NFS, unless they lock.
                try_lock(file, wait_s=0.05)
                file.write(text)
        except OSError as error:
            if not self._warned:
                log.warning("Training goes on, but metrics are being lost: %s", error)
                self._warned = True
        self._tensorboard.write(rows)

    def _fields(self, row: Row) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "format": FORMAT,
            "rank": self._rank,
            "step": row.step,
            "time_s": round(row.time_s, 4),
        }
        for name, value in row.values.items():
            # JSON has no NaN.
            known = not isinstance(value, float) or math.isfinite(value)
            fields[f"logged_{name}" if name in _OWN_KEYS else name] = value if known else None
        return fields


class TensorBoardWriter:
    """Copies a rank's numeric metrics to TensorBoard events, and never raises.

    After a failure it warns once and stops, since half a record hides all later ones.
    """

    def __init__(self, run_dir: Path, rank: int) -> None:
        self._file: _EventFile | None = None
        self._tokens: dict[str, tuple[float, float]] = {}
        try:
            if _is_installed():
                self._file = _EventFile(run_dir / TENSORBOARD_FOLDER / f"rank{rank}")
        except Exception as error:
            _warn(error, "Reinstall it with `pip install --force-reinstall tensorboard`.")

    def write(self, rows: Sequence[Row]) -> None:
        if self._file is None:
            return
        try:
            if kept := self._thinned(rows):
                self._file.append(kept)
        except Exception as error:
            self._file = None
            _warn(error, "Check that the run's folder is writable, and its disk not full.")

    def _thinned(self, rows: Sequence[Row]) -> list[Row]:
        # Any write may be the last, so each name's newest point is always kept.
        newest = {name: values for _, _, values in rows for name in values}
        kept: list[Row] = []
        for step, time_s, values in rows:
            numbers = {
                name: value
                for name, value in values.items()
                if isinstance(value, int | float)
                and (self._take_token(name, time_s) or newest[name] is values)
            }
            if numbers:
                kept.append(Row(step, time_s, numbers))
        return kept

    def _take_token(self, name: str, time_s: float) -> bool:
        """Whether the rate limit, a token bucket for each name, allows another point."""
        points, since_s = self._tokens.get(name, (BURST_POINTS, time_s))
        points = min(BURST_POINTS, points + (time_s - since_s) * POINTS_PER_SECOND)
        if points >= 1:
            self._tokens[name] = (points - 1, time_s)
        return points >= 1


class _EventFile:
    """An event file that is opened for each append, and so needs no closing.

    TensorBoard's own file writer would start a thread.
    """

    def __init__(self, folder: Path) -> None:
        # Imported now, its memory counts as context, not as growth in the first step.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event_type, self._writer_type = Event, RecordWriter
        self._path = folder / f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
        self._origin_s: float | None = None

    def append(self, rows: Sequence[Row]) -> None:
        buffer = io.BytesIO()
        records = self._writer_type(buffer)
        if self._origin_s is None:
            self._origin_s = time.time() - rows[-1].time_s
            self._path.parent.mkdir(parents=True, exist_ok=True)
            header = self._event_type(wall_time=self._origin_s, file_version="brain.Event:2")
            records.write(header.SerializeToString())
        for step, time_s, numbers in rows:
            event = self._event_type(wall_time=self._origin_s + time_s, step=step)
            for name, number in numbers.items():
                event.summary.value.add(tag=name.encode(errors="replace"), simple_value=_as_float(number))
            records.write(event.SerializeToString())
        with open(self._path, "ab") as file:
            file.write(buffer.getvalue())


def _is_installed() -> bool:
    spec = importlib.util.find_spec("tensorboard")
    # A bare folder of that name, such as a run's own, is found too, and has no origin.
    return spec is not None and spec.origin is not None


def _as_float(number: float) -> float:
    try:
        return float(number)
    except OverflowError:
        return float("inf" if number > 0 else "-inf")


def _warn(error: Exception, advice: str) -> None:
    log.warning("Training goes on without TensorBoard: %s: %s. %s", type(error).__name__, error, advice)
