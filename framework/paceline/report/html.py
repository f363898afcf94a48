"""Makes the report's page, for report.html and for a notebook. It needs no network and runs no script."""

import html
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jinja2

from paceline.records.folder import REPORT_FILE, write_text
from paceline.records.memory import ITEMS, Choice, MemoryRecord, MemoryReport
from paceline.records.summary import PHASES, Reading, Summary
from paceline.report import tables, wording
from paceline.report.assembly import RunRecord, load_run
from paceline.report.charts import (
    HALF,
    SMALL,
    WIDE,
    Axis,
    Chart,
    ChartTrace,
    Points,
    Series,
    byte_unit,
    line_chart,
)
from paceline.report.tables import Table, TableRow, recompute_choices, tradeoff_subject, tradeoff_table
from paceline.settings import format_bytes

_MAX_CURVES = 100

# With more ranks than this, three stand for them all, and a chart gives each a thin column or line.
MAX_RANK_BARS = 8
_PREALLOCATED = "preallocated"
# Unused memory comes last, so that what the ranks share with the baseline lines up.
PARTS = {item: item for item in ITEMS if item != "cache"} | {
    "cache": "cache",
    _PREALLOCATED: "cache from memory.preallocate, unused",
}
_MEASURES = {"process": "process_bytes", "reserved": "reserved_bytes", "allocated": "allocated_bytes"}


class Tile(NamedTuple):
    """A headline figure at the top of the page."""

    label: str
    figure: str
    remark: str


class BarSegment(NamedTuple):
    """One coloured part of a stacked bar."""

    tone: str
    name: str
    amount: str
    # Fractions of the bar's full length.
    start: float
    length: float


class Bar(NamedTuple):
    """A stacked bar, with its label and total."""

    label: str
    segments: list[BarSegment]
    total: str
    remark: str = ""


@dataclass(frozen=True)
class TimelineSection:
    """One rank's memory over the run, as charts and a table of peaks by phase."""

    rank: int
    remark: str
    charts: list[Chart]
    phases: Table


def write_html(run: RunRecord) -> Path:
    """Replace the run's report.html in one step. Raises PacelineError if it cannot be written."""
    path = run.dir / REPORT_FILE
    write_text(path, page_of(run))
    return path


@cache
def templates(*packages: str) -> jinja2.Environment:
    """Load the report's templates and those of `packages`, all of which escape what they are given."""
    return jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in ("paceline.report", *packages)]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def page_of(run: RunRecord) -> str:
    """Return the whole page, which needs no other file."""
    memory, fullest = run.memory, tables.most_tensors(run.memory)
    bars = stacked_bars(memory)
    tones = {segment.tone for bar in bars for segment in bar.segments}
    names = sorted(run.history.curves, key=lambda name: (tables.is_sync_metric(name), "loss" not in name))
    drawn = names[:_MAX_CURVES]
    page = templates().get_template("page.html")
    return page.render(
        name=run.dir.absolute().name,
        run=run,
        counts=wording.counts(run.summary),
        caveats=list(wording.caveats(run)),
        notices=wording.notices(run),
        tiles=list(_tiles(run)),
        caption=wording.memory_caption(run),
        peak=fullest and wording.peak(fullest),
        notes=list(wording.memory_notes(run)),
        bars=bars,
        parts={tone: name for tone, name in PARTS.items() if tone in tones},
        columns=rank_columns(memory),
        items=tables.item_table(memory),
        ranks=tables.rank_table(memory),
        modules=tables.module_table(memory),
        tradeoffs=[(tradeoff_chart(each), tradeoff_table(each)) for each in recompute_choices(memory)],
        every_timeline=every_timeline(run),
        timelines=rank_timelines(run),
        throughput=_throughput(run),
        shares=_shares(run.summary),
        speeds=_speeds(run.summary),
        curves=_curves(run, [name for name in drawn if not tables.is_sync_metric(name)]),
        sync_curves=_curves(run, [name for name in drawn if tables.is_sync_metric(name)]),
        undrawn=tables.metric_table(run, names[_MAX_CURVES:]),
        metric_notes=list(wording.metric_notes(run)),
    )


def _printable(value: object) -> object:
    # A macro's output is a subclass of str, and must keep its type or it would be escaped again.
    return wording.printable(value, lines=True) if type(value) is str else value


def _tiles(run: RunRecord) -> Iterator[Tile]:
    summary, baseline = run.summary, run.memory.baseline
    if run.memory.ranks and (held := (record := tables.by_size(run.memory)[-1]).process_bytes):
        alone = baseline.process_bytes if baseline else None
        against = f", {held / alone:,.2f}x baseline" if alone else ""
        yield Tile("Process memory", format_bytes(held), f"rank {record.rank}{against}")
        if unused := record.unused_preallocated_bytes():
            yield Tile("Preallocated, unused", format_bytes(unused), f"{unused / held:.0%} of the process")
    if (fullest := tables.most_tensors(run.memory)) and fullest.peak_allocated_bytes is not None:
        phase = f", in {fullest.peak_phase}" if fullest.peak_phase else ""
        yield Tile("Tensors' peak", format_bytes(fullest.peak_allocated_bytes), f"rank {fullest.rank}{phase}")
    if summary.samples_per_second is not None:
        yield Tile("Throughput", wording.number(summary.samples_per_second), "samples/s over all ranks")
    if summary.speedup is not None:
        yield Tile("Speed-up", f"{summary.speedup:,.2f}x", "over one device")
    if summary.best_score is not None:
        step = "" if summary.best_step is None else f"at step {summary.best_step:,}"
        yield Tile("Best score", wording.number(summary.best_score), step)


def _throughput(run: RunRecord) -> Chart | None:
    points, alone = run.history.throughput, run.summary.baseline_samples_per_second
    series = [Series("all ranks", "line", points)]
    if points and alone:
        series.append(Series("baseline", "reference", [(0, alone), (points[-1][0], alone)]))
    return line_chart("Samples per second", series, x_label="seconds of training", from_zero=True)


def _shares(summary: Summary) -> list[BarSegment]:
    segments, start = [], 0.0
    for name, share in wording.time_shares(summary).items():
        segments.append(BarSegment(name, name, f"{share:.1%}", start, share))
        start += share
    return segments


def _speeds(summary: Summary) -> list[Bar]:
    alone, speedup = summary.baseline_samples_per_second, summary.speedup
    if not alone or not speedup or speedup < 0:
        return []
    factors = {"baseline": ("other", 1.0), "this run": ("line", speedup)}
    if summary.world_size and summary.world_size > 1:
        factors["ideal"] = ("ideal", summary.world_size)
    longest = max(factor for _, factor in factors.values())
    bars = []
    for label, (tone, factor) in factors.items():
        segment = BarSegment(tone, label, f"{wording.number(alone * factor)} samples/s", 0, factor / longest)
        bars.append(Bar(label, [segment], wording.number(alone * factor), f"{factor:,.2f}x"))
    return bars


def _curves(run: RunRecord, names: list[str]) -> list[tuple[Chart, str]]:
    """Return a chart and the latest value for each of these metrics."""
    curves = []
    for name in names:
        frame = SMALL if tables.is_sync_metric(name) else HALF
        if chart := line_chart(
            wording.short_name(name), [Series("", "line", run.history.curves[name])], frame
        ):
            curves.append((chart, f"latest {wording.number(run.history.latest.get(name))}"))
    return curves


def _parts(record: MemoryRecord) -> dict[str, int]:
    """Return the record's items that are above zero, with unused preallocation split from the cache."""
    parts = {name: record.items.get(name) or 0 for name in PARTS}
    parts[_PREALLOCATED] = record.unused_preallocated_bytes() or 0
    parts["cache"] -= parts[_PREALLOCATED]
    return {name: count for name, count in parts.items() if count > 0}


def stacked_bars(report: MemoryReport) -> list[Bar]:
    """Make a bar of memory items for the baseline and for each rank shown."""
    records = tables.shown_records(report, MAX_RANK_BARS)
    longest = max((sum(_parts(record).values()) for record in records.values()), default=0)
    alone = report.baseline.process_bytes if report.baseline else None
    bars = []
    for label, record in records.items():
        segments, start = [], 0
        for name, count in _parts(record).items():
            segments.append(
                BarSegment(name, PARTS[name], format_bytes(count), start / longest, count / longest)
            )
            start += count
        held = record.process_bytes
        ratio = f"{held / alone:,.2f}x" if held and alone and record is not report.baseline else ""
        bars.append(Bar(label, segments, "unknown" if held is None else format_bytes(held), ratio))
    return bars


def rank_columns(report: MemoryReport) -> Chart | None:
    """Chart a column for every rank, with a line at the baseline, where they are too many for bars."""
    parts = {record.rank: _parts(record) for record in report.ranks}
    if len(parts) <= MAX_RANK_BARS or not any(parts.values()):
        return None
    alone = (report.baseline.process_bytes if report.baseline else None) or 0
    tallest = max(alone, *(sum(own.values()) for own in parts.values()))
    size, unit = byte_unit(tallest)
    across = Axis.over(min(parts) - 0.5, max(parts) + 0.5, WIDE.left, WIDE.right, min_step=1)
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
    traces = [ChartTrace("", f"solid {name}", path, []) for name, path in paths.items() if path]
    if alone:
        level = f"M{WIDE.left},{up.place(alone / size):.1f}H{WIDE.right}"
        traces.append(ChartTrace("baseline", "reference", level, []))
    return Chart("Every rank", WIDE, "rank", across.ticks(), up.ticks(unit), traces)


def rank_timelines(run: RunRecord) -> list[TimelineSection]:
    """Make the ranks' timelines, with any that failed or leaked first.

    Of many ranks, only those, the fullest, the median and the emptiest are shown.
    """
    readings = {timeline.rank: timeline.readings for timeline in run.history.timelines if timeline.readings}
    remarks: dict[int, str] = {}
    for notice in wording.notices(run):
        if notice.ranks and (notice.is_fatal or notice.kind == "leak"):
            remarks.setdefault(notice.ranks[0], notice.kind.replace("_", " "))
    if fullest := tables.most_tensors(run.memory):
        remarks.setdefault(fullest.rank, "most tensors" if len(readings) > 1 else "")
    if len(readings) <= MAX_RANK_BARS:
        remarks |= {rank: "" for rank in readings if rank not in remarks}
    elif ordered := tables.by_size(run.memory):
        for word, index in (("most", -1), ("median", len(ordered) // 2), ("least", 0)):
            remarks.setdefault(ordered[index].rank, f"{word} process memory")
    shown = [rank for rank in remarks if rank in readings][:MAX_RANK_BARS]
    return [_timeline(rank, remarks[rank], readings[rank]) for rank in shown]


def every_timeline(run: RunRecord) -> Chart | None:
    """Chart a faint line for each of many ranks, so that an odd one stands out."""
    timelines = run.history.timelines
    if len(timelines) <= MAX_RANK_BARS:
        return None
    measure = _best_measure(max((timeline.readings for timeline in timelines), key=len))
    series = [Series("", "faint", _highest(timeline.readings, measure)) for timeline in timelines]
    title = f"{measure.capitalize()} memory, a line for each rank"
    return line_chart(title, series, WIDE, in_bytes=True, from_zero=True)


def _timeline(rank: int, remark: str, readings: list[Reading]) -> TimelineSection:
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
            rows.append(TableRow([name, *map(wording.mib, peaks)]))
    return TimelineSection(rank, remark, [c for c in charts if c], Table(["peak, MiB", *by_phase], rows))


def _best_measure(readings: list[Reading]) -> str:
    """Choose the figure to draw by phase. On CPU, tensors are followed only through the first steps."""
    allocated, process = (len(_highest(readings, name)) for name in ("allocated", "process"))
    return "allocated" if 2 * allocated > process else "process"


def _highest(readings: Iterable[Reading], measure: str) -> Points:
    """Return the highest value of `measure` at each step."""
    index = Reading._fields.index(_MEASURES[measure])
    most: dict[int, int] = {}
    for reading in readings:
        count = reading[index]
        if isinstance(count, int) and count > most.get(reading.step, -1):
            most[reading.step] = count
    return sorted(most.items())


def tradeoff_chart(choice: Choice) -> Chart | None:
    """Chart peak memory against the extra compute of recomputing."""
    chosen, points = choice.chosen, sorted(choice.curve, reverse=True)
    series = [
        Series("FLOPs", "line", [(100 * point.extra_flops, point.peak_bytes) for point in points]),
        Series(
            "time, modelled", "activations", [(100 * point.extra_time, point.peak_bytes) for point in points]
        ),
        Series("chosen", "reference", [(100 * x, chosen.peak_bytes) for x in (0, max(points[-1][1:]))]),
    ]
    title = f"Peak against extra compute in {tradeoff_subject(choice)}"
    return line_chart(title, series, x_label="extra compute, %", from_zero=True, in_bytes=True)


def is_notebook() -> bool:
    """Say whether this process is a Jupyter kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def inline_html(run_dir: Path) -> str:
    return _framed(load_run(run_dir))


def show_inline(run: RunRecord) -> None:
    text = f"Run {run.dir}\n{wording.headline(run.summary)}"
    sys.modules["IPython"].display.display({"text/html": _framed(run), "text/plain": text}, raw=True)


def _framed(run: RunRecord) -> str:
    """Return the page in a frame, so that its styles and the notebook's stay apart."""
    style = "width: 100%; height: 40rem; border: 0; resize: vertical"
    return f'<iframe title="Paceline report" style="{style}" srcdoc="{html.escape(page_of(run))}"></iframe>'
