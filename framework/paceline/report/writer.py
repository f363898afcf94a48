"""Writes a run's folder from start to end: its config, logs, live snapshots, summary and report."""

import contextlib
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from paceline.errors import PacelineError, Preempted
from paceline.records.folder import (
    CONFIG_FILE,
    LIVE_FOLDER,
    METRICS_FILE,
    SUMMARY_FILE,
    unwritable,
    write_json,
)
from paceline.records.metrics import MetricsWriter
from paceline.records.summary import Snapshot, Summary
from paceline.report.assembly import RunRecord, assemble, read_snapshots
from paceline.report.html import is_notebook, show_inline, write_html
from paceline.report.text import print_report

log = logging.getLogger(__name__)

# A rank's live snapshot is renewed this often, or less where that would take more than this share of time.
_LIVE_PERIOD_S, _LIVE_SHARE = 2.0, 0.001


class _Dumper(yaml.SafeDumper):
    """Quotes text such as `1e-3` or `0,1`, so that the file can be given as a config again."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        is_like_a_number = tag.endswith(":str") and re.fullmatch(r"[-+.]?\d[\d.,_eE+-]*", value)
        return super().represent_scalar(tag, value, "'" if is_like_a_number else style)


class RunWriter:
    """Writes this rank's files in the run's folder. Rank 0 also writes those of the whole run.

    Until `open`, it writes nothing, and holds the log's lines back.
    """

    def __init__(
        self, rank: int, world_size: int, run_dir: Path, cleanup: contextlib.ExitStack, logs_all: bool = True
    ) -> None:
        self.dir = run_dir
        self._next_live_s = 0.0
        self.is_open = self._has_warned = False
        self._rank, self._world_size = rank, world_size
        try:
            self.dir.mkdir(parents=True, exist_ok=True)
            self._log = cleanup.enter_context(logging_to(self.dir, rank, logs_all))
            self.metrics = MetricsWriter(self.dir, rank)
        except OSError as error:
            raise unwritable(self.dir, error) from None

    def open(self, config: Mapping[str, Any]) -> None:
        try:
            self._log.release_lines()
            (self.dir / METRICS_FILE).touch()
            if self._rank == 0:
                text = yaml.dump(_plain(config), Dumper=_Dumper, allow_unicode=True, sort_keys=False)
                (self.dir / CONFIG_FILE).write_text(text, encoding="utf-8")
        except OSError as error:
            raise unwritable(self.dir, error) from None
        self.is_open = True

    def write_log(self) -> None:
        """Write the lines that were held back, for a run that has failed before `open`."""
        with contextlib.suppress(OSError):
            self._log.release_lines()

    def publish(self, snapshot: Callable[[], Snapshot], now: bool = True) -> None:
        """Let `paceline report` see this rank as it is. Unless `now`, only when due. It never raises."""
        if self.is_open and (now or time.monotonic() >= self._next_live_s):
            started_s = time.monotonic()
            try:
                self._live_file.parent.mkdir(exist_ok=True)
                write_json(self._live_file, asdict(snapshot()), compact=True)
            except Exception as error:
                self._warn("Training goes on, but its report will not be current", error)
            ended_s = time.monotonic()
            self._next_live_s = ended_s + max(_LIVE_PERIOD_S, (ended_s - started_s) / _LIVE_SHARE)

    def write(self, status: str, snapshots: list[Snapshot]) -> None:
        record = assemble(self.dir, snapshots, status)
        record.write()
        log.info("The run has ended after %d steps: %s.", record.summary.steps, status)
        self._present(record, aloud=True)

    def write_failure(self, error: BaseException, aloud: bool) -> None:
        """Write the report of a failed run, and never raise. Any rank may, since torchrun may end rank 0."""
        status = status_after(error)
        cause = f"Rank {self._rank}: {type(error).__name__}: {error}" if status == "failed" else None
        try:
            record = assemble(self.dir, read_snapshots(self.dir), status, cause)
            record.write()
        except Exception:
            with contextlib.suppress(PacelineError):
                write_json(self.dir / SUMMARY_FILE, asdict(Summary(status, self._world_size, error=cause)))
        else:
            self._present(record, aloud)

    def withdraw(self) -> None:
        """Delete this rank's live snapshot, which the final files have replaced."""
        with contextlib.suppress(OSError):
            self._live_file.unlink(missing_ok=True)
            self._live_file.parent.rmdir()

    @property
    def _live_file(self) -> Path:
        return self.dir / LIVE_FOLDER / f"rank{self._rank}.json"

    def _present(self, record: RunRecord, aloud: bool) -> None:
        # The progress bar has shown the metrics, and hundreds of them would push the rest off the screen.
        shows: list[Callable[[RunRecord], object]] = [write_html]
        shows.append(show_inline if is_notebook() else partial(print_report, with_metrics=False))
        for show in shows if aloud else shows[:1]:
            try:
                show(record)
            except Exception as error:
                self._warn("The run's files are written, but its report could not be shown", error)

    def _warn(self, effect: str, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s: %s", effect, error)
            log.debug("The failure in reporting:", exc_info=error)


def status_after(error: BaseException) -> str:
    return "preempted" if isinstance(error, Preempted) else "failed"


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else repr(value)


class _LogFile(logging.FileHandler):
    """A log that holds its lines back until `release_lines`."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, encoding="utf-8", errors="backslashreplace", delay=True)
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        self._held: list[str] | None = []

    def emit(self, record: logging.LogRecord) -> None:
        if self._held is None:
            super().emit(record)
        else:
            self._held.append(self.format(record) + self.terminator)

    def release_lines(self) -> None:
        with open(self.baseFilename, "a", encoding=self.encoding, errors=self.errors) as file:
            held, self._held = self._held or [], None
            file.writelines(held)


@contextlib.contextmanager
def logging_to(run_dir: Path, rank: int, logs_all: bool = True) -> Iterator[_LogFile]:
    """Send log messages to rankN.log inside the block, and to the console unless the user has set one up.

    Without `logs_all`, other loggers than Paceline's keep their level.
    """
    root = logging.getLogger()
    file = _LogFile(run_dir / f"rank{rank}.log")
    # A user who has set up logging keeps their console and their level.
    handlers = [file] if root.handlers else [file, _Console(rank)]
    logger = logging.getLogger("paceline") if root.handlers or not logs_all else root
    level = logger.level
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    for handler in handlers:
        root.addHandler(handler)
    try:
        yield file
    finally:
        logger.setLevel(level)
        for handler in handlers:
            root.removeHandler(handler)
            with contextlib.suppress(OSError):
                handler.close()


class _Console(logging.Handler):
    """Shows every rank's warnings, and the user's other messages from rank 0."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank

    def emit(self, record: logging.LogRecord) -> None:
        is_ours = record.name.partition(".")[0] == "paceline"
        # Paceline's errors are raised as well as logged, and would show twice.
        if is_ours and record.levelno != logging.WARNING:
            return
        if record.levelno >= logging.WARNING:
            # One write, so that the ranks' lines do not run into each other.
            sys.stderr.write(f"[rank {self._rank}] {record.levelname.title()}: {self.format(record)}\n")
        # httpx tells of every request, and Hugging Face makes several for each file.
        elif self._rank == 0 and not record.name.startswith("httpx"):
            print(self.format(record), file=sys.stderr)
