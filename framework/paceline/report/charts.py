"""Computes the geometry of line charts. The templates draw them as SVG, and escape their names."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from paceline.settings import GiB, KiB, MiB

Points = Sequence[tuple[float, float]]

# Beyond these, the arithmetic of an axis overflows.
_LARGEST, _SMALLEST = 1e300, 1e-300
_MAX_DOTS = 12


class Frame(NamedTuple):
    """A chart's size, and the edges of its plot within it."""

    width: int
    height: int

    @property
    def left(self) -> int:
        return 72

    @property
    def right(self) -> int:
        return self.width - 22

    @property
    def top(self) -> int:
        return 10

    @property
    def bottom(self) -> int:
        return self.height - 38


HALF, WIDE, SMALL = Frame(480, 220), Frame(984, 240), Frame(316, 160)


class Tick(NamedTuple):
    """A label on an axis, and its position in pixels."""

    at: float
    label: str


@dataclass(frozen=True)
class Axis:
    """Maps values from `low` to `high` onto pixels from `start` to `end`."""

    low: float
    high: float
    step: float
    start: float
    end: float

    @classmethod
    def over(cls, low: float, high: float, start: float, end: float, min_step: float = 0) -> Self:
        """Make an axis over this range, with a round step between its ticks."""
        if high - low <= max(_SMALLEST, abs(high) * 1e-6):
            margin = abs(high) / 10 if abs(high) > _SMALLEST * 1e9 else 1
            low, high = (low if low == 0 else low - margin), high + margin
        rough = (high - low) / max(5, abs(end - start) / 65)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= rough)
        return cls(low, high, max(step, min_step), start, end)

    def widened(self) -> Self:
        """Extend the range to the next tick at each end."""
        low, high = math.floor(self.low / self.step), math.ceil(self.high / self.step)
        return type(self)(low * self.step, high * self.step, self.step, self.start, self.end)

    def place(self, value: float) -> float:
        """Return the value's position in pixels."""
        return self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start)

    def ticks(self, unit: str = "") -> list[Tick]:
        first, last = math.ceil(self.low / self.step - 1e-6), math.floor(self.high / self.step + 1e-6)
        values = [index * self.step for index in range(first, last + 1)]
        label = _labeller(max(abs(self.low), abs(self.high)), self.step)
        return [Tick(round(self.place(value), 1), f"{label(value)} {unit}".strip()) for value in values]


def _labeller(largest: float, step: float) -> Callable[[float], str]:
    """Return a function that formats ticks with just enough digits to tell them apart."""
    if not 1e-3 <= largest < 1e12:
        return lambda value: f"{value:z.3g}" if step > largest / 100 else f"{value:z.6g}"
    size, suffix = next(((s, x) for s, x in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if step >= 10 * s), (1, ""))
    decimals = max(0, -math.floor(math.log10(step) + 1e-9))
    return lambda value: f"{value / size:z,.{decimals}f}{suffix if value else ''}"


class Series(NamedTuple):
    """A named line, in the units of the data."""

    name: str
    # The CSS class that colours it.
    tone: str
    points: Points


class ChartTrace(NamedTuple):
    """A series in pixels: an SVG path, and the dots on it."""

    name: str
    tone: str
    path: str
    dots: list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    """A chart that is ready for a template to draw."""

    title: str
    frame: Frame
    x_label: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    traces: list[ChartTrace]

    @property
    def legend(self) -> dict[str, str]:
        """The name of the first trace in each colour."""
        names: dict[str, str] = {}
        for trace in self.traces:
            names.setdefault(trace.tone, trace.name)
        return {tone: name for tone, name in names.items() if name}


def byte_unit(largest_bytes: float) -> tuple[int, str]:
    """Return the size and name of the unit that suits an axis up to `largest_bytes`."""
    return next(((s, n) for s, n in ((GiB, "GiB"), (MiB, "MiB")) if largest_bytes >= 2 * s), (KiB, "KiB"))


def line_chart(
    title: str,
    series: list[Series],
    frame: Frame = HALF,
    *,
    x_label: str = "step",
    from_zero: bool = False,
    in_bytes: bool = False,
    log_x: bool = False,
) -> Chart | None:
    """Lay out a line chart, or return None if there is nothing to draw.

    Values that are not finite are left out. `log_x` needs x >= 1.
    """
    spread: Callable[[float], float] = math.log2 if log_x else float
    finite = [
        each._replace(points=points)
        for each in series
        if (points := [(spread(x), y) for x, y in each.points if abs(x) < _LARGEST and abs(y) < _LARGEST])
    ]
    if not finite:
        return None
    xs, ys = zip(*(point for each in finite for point in each.points), strict=True)
    size, unit = byte_unit(max(ys)) if in_bytes else (1, "")
    low = min(0, min(ys)) if from_zero else min(ys)
    across = Axis.over(min(0, min(xs)), max(xs), frame.left, frame.right, min_step=log_x or x_label == "step")
    up = Axis.over(low / size, max(ys) / size, frame.bottom, frame.top).widened()
    traces = []
    for name, tone, known in finite:
        placed = [(across.place(x), up.place(y / size)) for x, y in known]
        path = "M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in placed)
        traces.append(ChartTrace(name, tone, path, placed if len(placed) <= _MAX_DOTS else []))
    x_ticks = across.ticks()
    if log_x:
        x_ticks = [Tick(at, f"{2 ** int(power):,}") for at, power in x_ticks]
    return Chart(title, frame, x_label, x_ticks, up.ticks(unit), traces)
