"""A copy of a rank's numeric metrics as TensorBoard events, where that package is installed."""

import importlib.util
import io
import logging
import os
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from paceline.records.folder import TENSORBOARD_FOLDER

log = logging.getLogger(__name__)

# An event costs tens of microseconds, most of it a checksum in Python, so each name has an allowance.
BURST_POINTS, POINTS_PER_SECOND = 1000, 100

# A step, the seconds since the run's start, and the values.
_Row = tuple[int, float, Mapping[str, Any]]


class TensorBoardWriter:
    """Never raises. After a failure it warns once and stops, since half a record hides all later ones."""

    def __init__(self, run_dir: Path, rank: int) -> None:
        self._file: _EventFile | None = None
        self._allowances: dict[str, tuple[float, float]] = {}
        try:
            if _is_installed():
                self._file = _EventFile(run_dir / TENSORBOARD_FOLDER / f"rank{rank}")
        except Exception as error:
            _warn(error, "Reinstall it with `pip install --force-reinstall tensorboard`.")

    def write(self, rows: Sequence[_Row]) -> None:
        if self._file is None:
            return
        try:
            if kept := self._thinned(rows):
                self._file.append(kept)
        except Exception as error:
            self._file = None
            _warn(error, "Check that the run's folder is writable, and its disk not full.")

    def _thinned(self, rows: Sequence[_Row]) -> list[_Row]:
        # Any write may be the last, so each name's newest point is always kept.
        newest = {name: values for _, _, values in rows for name in values}
        kept: list[_Row] = []
        for step, time_s, values in rows:
            numbers = {
                name: value
                for name, value in values.items()
                if isinstance(value, int | float) and (self._spend(name, time_s) or newest[name] is values)
            }
            if numbers:
                kept.append((step, time_s, numbers))
        return kept

    def _spend(self, name: str, time_s: float) -> bool:
        points, since_s = self._allowances.get(name, (BURST_POINTS, time_s))
        points = min(BURST_POINTS, points + (time_s - since_s) * POINTS_PER_SECOND)
        if points >= 1:
            self._allowances[name] = (points - 1, time_s)
        return points >= 1


class _EventFile:
    """Opened for each append, so it needs no closing. TensorBoard's own file writer would start a thread."""

    def __init__(self, folder: Path) -> None:
        # Imported now, its memory counts as context, not as growth in the first step.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event_type, self._writer_type = Event, RecordWriter
        self._path = folder / f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
        self._origin_s: float | None = None

    def append(self, rows: Sequence[_Row]) -> None:
        buffer = io.BytesIO()
        records = self._writer_type(buffer)
        if self._origin_s is None:
            self._origin_s = time.time() - rows[-1][1]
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
