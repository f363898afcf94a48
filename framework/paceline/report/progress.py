"""Draws the progress bar: live in a terminal, and as a line now and then in a pipe or a job's log."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

_LIVE_PERIOD_S = 0.2
_FIRST_LINE_S, _LONGEST_PAUSE_S = 2.0, 60.0
_BAR_WIDTH = 20
_MAX_METRICS = 3


class Progress:
    """Shows an epoch's steps, their rate and the latest metrics on stderr.

    Drawing happens on the training thread, so that no thread holds a lock when a DataLoader forks.
    """

    def __init__(self, visible: bool, metrics: Mapping[str, Any]) -> None:
        self._visible, self._metrics = visible, metrics
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._live: Live | None = None
        self._scored: set[str] = set()
        self._label = "training"
        self._total: int | None = None
        self._done = self._done_before = 0
        self._drawn = True
        self._started = time.monotonic()
        self._pause_s = _LIVE_PERIOD_S if self._console.is_terminal else _FIRST_LINE_S
        self._next_draw = 0.0 if self._console.is_terminal else self._started + _FIRST_LINE_S

    def show_epoch(self, epoch: int, count: int) -> None:
        self._label = f"epoch {epoch + 1}/{count}"

    def begin_epoch(self, total: int | None, done: int = 0) -> None:
        self._total, self._done, self._done_before, self._started = total, done, done, time.monotonic()

    def advance(self, steps: int) -> None:
        self._done += steps
        self._drawn = False
        if self._visible and time.monotonic() >= self._next_draw:
            self._draw()

    def show_scores(self, step: int, scores: Mapping[str, float]) -> None:
        self._scored.update(scores)
        if self._visible:
            self._print(f"step {step}  {_listing(scores)}")

    def close(self) -> None:
        if self._visible and not self._drawn:
            self._draw()
        if self._live is not None:
            with contextlib.suppress(OSError):
                self._live.stop()
            self._live = None

    def _draw(self) -> None:
        now, self._drawn = time.monotonic(), True
        names = [
            name for name in self._metrics if name not in self._scored and not str(name).startswith("sync_")
        ]
        shown = _listing({name: self._metrics[name] for name in names[:_MAX_METRICS]})
        count = f"{self._done}/{self._total}" if self._total else str(self._done)
        rate = (self._done - self._done_before) / max(now - self._started, 1e-9)
        facts = f"{count}  {rate:.1f} it/s  {shown}".rstrip()
        if self._console.is_terminal:
            self._update_live(facts)
        else:
            filled = min(_BAR_WIDTH * self._done // self._total, _BAR_WIDTH) if self._total else 0
            bar = f"[{'#' * filled:-<{_BAR_WIDTH}}] " if self._total else ""
            self._print(f"{self._label} {bar}{facts}")
            self._pause_s = min(self._pause_s * 1.25, _LONGEST_PAUSE_S)
        self._next_draw = now + self._pause_s

    def _update_live(self, facts: str) -> None:
        row = Table.grid(padding=(0, 1))
        bar = ProgressBar(total=self._total, completed=self._done, width=_BAR_WIDTH)
        row.add_row(Text(self._label), bar, Text(facts, no_wrap=True))
        with contextlib.suppress(OSError):
            if self._live is None:
                # Live would send the user's prints to stderr, even where stdout is a file.
                self._live = Live(
                    console=self._console, auto_refresh=False, redirect_stdout=Console().is_terminal
                )
                self._live.start()
                self._console.show_cursor(True)  # torchrun may end this rank before it could show it again.
            self._live.update(row, refresh=True)

    def _print(self, line: str) -> None:
        with contextlib.suppress(OSError):
            self._console.print(line, soft_wrap=True)


def _listing(values: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in values.items()
    )
