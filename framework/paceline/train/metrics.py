"""Records logged values without waiting for the device or for other ranks."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.errors import PacelineError
from paceline.host_copy import HostCopy
from paceline.records.metrics import Row
from paceline.records.summary import MAX_METRICS, Curve, Downsampler, OmittedMetrics, curve_downsampler
from paceline.state import State

_FLUSH_S = 0.25
_MOST_WAITING = 512
# Later names get coarser curves, which bounds a snapshot. Pairs of a count of names and their spans.
_SPANS = ((128, 128), (1000, 16), (MAX_METRICS, 1))
_MOST_OMITTED_NAMES = 20


class Metrics:
    """Serves `run.log`. Values on a GPU are copied to the host in bulk, and written once that is done."""

    def __init__(self, *writers: Callable[[list[Row]], None], is_muted: bool = False) -> None:
        self.latest: dict[str, Any] = {}
        # While a resumed script replays what it has logged before.
        self.is_muted = is_muted
        self._writers = writers
        self._started = time.monotonic()
        self._next_flush = 0.0
        self._rows: list[Row] = []
        self._on_device: list[tuple[dict[str, Any], str]] = []
        self._in_flight: deque[_PendingRows] = deque()
        self._curves: dict[str, Downsampler[None, tuple[int, float, int]]] = {}
        self._last_numbers: dict[str, float] = {}
        self._omitted: dict[str, None] = {}

    def unmute(self) -> None:
        self.is_muted = False

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        was_muted, self.is_muted = self.is_muted, True
        try:
            yield
        finally:
            self.is_muted = was_muted

    def count_on_device(self) -> int:
        return len(self._on_device)

    def curves(self) -> dict[str, Curve]:
        return {
            name: Curve(
                [(start, *sums) for (start, _), sums in spans.values.items()], self._last_numbers[name]
            )
            for name, spans in self._curves.items()
        }

    def omitted(self) -> OmittedMetrics:
        return OmittedMetrics(len(self._omitted), list(itertools.islice(self._omitted, _MOST_OMITTED_NAMES)))

    def state_dict(self) -> dict[str, Any]:
        self.flush(wait=True)
        curves = {
            name: (np.array(curve.sums, np.float64), curve.latest) for name, curve in self.curves().items()
        }
        omitted = {"omitted": self.omitted().names} if self._omitted else {}
        return {"curves": curves, "elapsed_s": time.monotonic() - self._started, **omitted}

    def load_state_dict(self, state: State) -> None:
        self._started = time.monotonic() - state["elapsed_s"]
        self._omitted |= dict.fromkeys(state.get("omitted", ()))
        # The saved names come first, so that each gets the spans that it had.
        newer = {name: spans for name, spans in self._curves.items() if name not in state["curves"]}
        self._curves = {}
        for name, (sums, self._last_numbers[name]) in state["curves"].items():
            self._start_curve(name)
            for start, steps, total, count in sums.tolist():
                self._curves[name].add(int(start), None, (int(steps), total, int(count)))
        self._curves |= newer

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        if self.is_muted:
            return
        row = {name: _own_copy(name, value) for name, value in values.items()}
        self._on_device += [(row, name) for name, value in row.items() if isinstance(value, Tensor)]
        now = time.monotonic()
        self._rows.append(Row(step, now - self._started, row))
        if now > self._next_flush or len(self._rows) >= _MOST_WAITING:
            self.flush()

    def flush(self, wait: bool = False) -> None:
        self._next_flush = time.monotonic() + _FLUSH_S
        if self._rows:
            self._in_flight.append(_PendingRows(self._rows, self._on_device))
            self._rows, self._on_device = [], []
        while self._in_flight and (rows := self._in_flight[0].rows(wait)):
            self._in_flight.popleft()
            for row in rows:
                self.latest.update(row.values)
                self._add_to_curves(row)
            for write in self._writers:
                write(rows)

    def flush_until(self, step: int) -> int:
        """Flush if that is due, and return the earliest step, up to this one, that may still get a row."""
        if (self._rows or self._in_flight) and time.monotonic() > self._next_flush:
            self.flush()
        waiting = self._in_flight[0].waiting if self._in_flight else self._rows
        return waiting[0].step if waiting else step

    def _add_to_curves(self, row: Row) -> None:
        for name, value in row.values.items():
            # The bound keeps sums finite, and leaves out NaN.
            is_number = isinstance(value, int | float) and abs(value) < 1e200
            if is_number and name not in self._curves and len(self._curves) < MAX_METRICS:
                self._start_curve(name)
            if name not in self._curves:
                if value is not None:
                    self._omitted[name] = None
            elif is_number:
                self._curves[name].add(row.step, None, (row.step, float(value), 1))
                self._last_numbers[name] = float(value)

    def _start_curve(self, name: str) -> None:
        self._omitted.pop(name, None)
        self._curves[name] = curve_downsampler(
            next(spans for most, spans in _SPANS if len(self._curves) < most)
        )


class _PendingRows:
    """Rows whose values are on their way from the GPU."""

    def __init__(self, rows: list[Row], on_device: list[tuple[dict[str, Any], str]]) -> None:
        self.waiting, self._slots = rows, on_device
        if on_device:
            self._copy = HostCopy(torch.stack([values.pop(name) for values, name in on_device]))

    def rows(self, wait: bool) -> list[Row] | None:
        if self._slots:
            if not (wait or self._copy.has_arrived()):
                return None
            for (values, name), number in zip(self._slots, self._copy.wait().tolist(), strict=True):
                values[name] = number
        return self.waiting


def _own_copy(name: str, value: Any) -> Any:
    """Return a value that keeps no graph alive, and that the script's later changes cannot reach."""
    if isinstance(value, Tensor):
        if value.numel() == 1 and not value.is_complex():
            return value.detach().reshape(()).to(torch.float64, copy=True) if value.is_cuda else value.item()
    elif value is None or isinstance(value, int | float | str):
        return value
    elif getattr(value, "size", None) == 1 and isinstance(number := value.item(), int | float):
        return number
    found = f"has shape {tuple(value.shape)}" if hasattr(value, "shape") else f"is a {type(value).__name__}"
    raise PacelineError(f"run.log({name}=...) {found}. Log one number, such as its mean, or a string.")
