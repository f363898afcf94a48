"""The page's pictures of memory: stacked bars, and timelines."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from paceline.records.history import PHASES, Reading
from paceline.records.memory import ITEMS, MemoryRecord, MemoryReport
from paceline.report import sheets, wording
from paceline.report.assembly import RunRecord
from paceline.report.charts import WIDE, Axis, Chart, Points, Series, Trace, byte_unit, line_chart
from paceline.report.sheets import Row, Sheet
from paceline.settings import format_bytes

# With more ranks than this, three stand for them all, and a chart gives each a thin column or line.
MAX_RANK_BARS = 8
_CLAIM = "preallocated"
# Unused memory comes last, so that what the ranks share with the baseline lines up.
PARTS = {item: item for item in ITEMS if item != "cache"} | {
    "cache": "cache",
    _CLAIM: "cache from memory.preallocate, unused",
}
_MEASURES = {"process": "process_bytes", "reserved": "reserved_bytes", "allocated": "allocated_bytes"}


class Segment(NamedTuple):
    tone: str
    name: str
    amount: str
    # Fractions of the bar's full length.
    start: float
    length: float


class Bar(NamedTuple):
    label: str
    segments: list[Segment]
    total: str
    remark: str = ""


@dataclass(frozen=True)
class RankTimeline:
    rank: int
    remark: str
    charts: list[Chart]
    phases: Sheet


def _parts(record: MemoryRecord) -> dict[str, int]:
    parts = {name: record.items.get(name) or 0 for name in PARTS}
    parts[_CLAIM] = record.unused_claim_bytes() or 0
    parts["cache"] -= parts[_CLAIM]
    return {name: count for name, count in parts.items() if count > 0}


def stacked_bars(report: MemoryReport) -> list[Bar]:
    records = sheets.chosen_records(report, MAX_RANK_BARS)
    longest = max((sum(_parts(record).values()) for record in records.values()), default=0)
    alone = report.baseline.process_bytes if report.baseline else None
    bars = []
    for label, record in records.items():
        segments, start = [], 0
        for name, count in _parts(record).items():
            segments.append(Segment(name, PARTS[name], format_bytes(count), start / longest, count / longest))
            start += count
        held = record.process_bytes
        ratio = f"{held / alone:,.2f}x" if held and alone and record is not report.baseline else ""
        bars.append(Bar(label, segments, "unknown" if held is None else format_bytes(held), ratio))
    return bars


def rank_columns(report: MemoryReport) -> Chart | None:
    """A column for every rank, with a line at the baseline."""
    parts = {record.rank: _parts(record) for record in report.ranks}
    if len(parts) <= MAX_RANK_BARS or not any(parts.values()):
        return None
    alone = (report.baseline.process_bytes if report.baseline else None) or 0
    tallest = max(alone, *(sum(own.values()) for own in parts.values()))
    size, unit = byte_unit(tallest)
    across = Axis.over(min(parts) - 0.5, max(parts) + 0.5, WIDE.left, WIDE.right, least_step=1)
    up = Axis.over(0, tallest / size, WIDE.bottom, WIDE.top).widened()
    width = (WIDE.right - WIDE.left) / (max(parts) - min(parts) + 1)
    width *= 0.85 if width > 6 else 1
    # One path for each part keeps the page small.
    paths = dict.fromkeys(PARTS, "")
    for rank, own in parts.items():
        left, below = across.place(rank) - width / 2, 0.0
        for name, count in own.items():
            bottom, top = up.place(below), up.place(below := below + count / size)
            paths[name] += f"M{left:.2f},{bottom:.1f}V{top:.1f}h{width:.2f}V{bottom:.1f}z"
    traces = [Trace("", f"solid {name}", path, []) for name, path in paths.items() if path]
    if alone:
        level = f"M{WIDE.left},{up.place(alone / size):.1f}H{WIDE.right}"
        traces.append(Trace("baseline", "reference", level, []))
    return Chart("Every rank", WIDE, "rank", across.ticks(), up.ticks(unit), traces)


def rank_timelines(run: RunRecord) -> list[RankTimeline]:
    """The most telling rank first. Of many ranks, only the telling and the typical."""
    readings = {timeline.rank: timeline.readings for timeline in run.history.timelines if timeline.readings}
    remarks: dict[int, str] = {}
    for notice in wording.notices(run):
        if notice.ranks and (notice.is_fatal or notice.kind == "leak"):
            remarks.setdefault(notice.ranks[0], notice.kind.replace("_", " "))
    if fullest := sheets.most_tensors(run.memory):
        remarks.setdefault(fullest.rank, "most tensors" if len(readings) > 1 else "")
    if len(readings) <= MAX_RANK_BARS:
        remarks |= {rank: "" for rank in readings if rank not in remarks}
    elif ordered := sheets.by_size(run.memory):
        for word, index in (("most", -1), ("median", len(ordered) // 2), ("least", 0)):
            remarks.setdefault(ordered[index].rank, f"{word} process memory")
    shown = [rank for rank in remarks if rank in readings][:MAX_RANK_BARS]
    return [_timeline(rank, remarks[rank], readings[rank]) for rank in shown]


def every_timeline(run: RunRecord) -> Chart | None:
    """A faint line for each rank, in which an odd one stands out."""
    timelines = run.history.timelines
    if len(timelines) <= MAX_RANK_BARS:
        return None
    measure = _best_measure(max((timeline.readings for timeline in timelines), key=len))
    series = [Series("", "faint", _highest(timeline.readings, measure)) for timeline in timelines]
    title = f"{measure.capitalize()} memory, a line for each rank"
    return line_chart(title, series, WIDE, in_bytes=True, from_zero=True)


def _timeline(rank: int, remark: str, readings: list[Reading]) -> RankTimeline:
    by_phase = {phase: own for phase in PHASES if (own := [r for r in readings if r.phase == phase])}
    measure = _best_measure(readings)
    totals = [Series(name, name, _highest(readings, name)) for name in _MEASURES]
    phases = [Series(phase, phase, _highest(own, measure)) for phase, own in by_phase.items()]
    title = f"{measure.capitalize()} memory by phase"
    charts = (
        line_chart("The most in any phase", totals, in_bytes=True, from_zero=True),
        # Process memory differs too little between phases to show on an axis from zero.
        line_chart(title, phases, in_bytes=True, from_zero=measure == "allocated"),
    )
    rows = []
    for name in _MEASURES:
        peaks = [max((y for _, y in _highest(own, name)), default=None) for own in by_phase.values()]
        if any(peak is not None for peak in peaks):
            rows.append(Row([name, *map(wording.mib, peaks)]))
    return RankTimeline(rank, remark, [c for c in charts if c], Sheet(["peak, MiB", *by_phase], rows))


def _best_measure(readings: list[Reading]) -> str:
    """On CPU, tensors are followed only through the first iterations."""
    allocated, process = (len(_highest(readings, name)) for name in ("allocated", "process"))
    return "allocated" if 2 * allocated > process else "process"


def _highest(readings: Iterable[Reading], measure: str) -> Points:
    index = Reading._fields.index(_MEASURES[measure])
    most: dict[int, int] = {}
    for reading in readings:
        count = reading[index]
        if isinstance(count, int) and count > most.get(reading.step, -1):
            most[reading.step] = count
    return sorted(most.items())
