"""report.html: one file that needs no network and runs no script."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jinja2

from paceline.records.files import write_text
from paceline.records.folder import REPORT_FILE
from paceline.records.summary import Summary
from paceline.report import memory_charts, sheets, wording
from paceline.report.assembly import RunRecord
from paceline.report.charts import HALF, SMALL, Chart, Series, line_chart
from paceline.report.memory_charts import Bar, Segment
from paceline.report.tradeoffs import choices_of, tradeoff_chart, tradeoff_sheet
from paceline.settings import format_bytes

_MOST_CURVES = 100


class Tile(NamedTuple):
    label: str
    figure: str
    remark: str


def write_html(run: RunRecord) -> Path:
    """Replace the run's report.html in one step. Raises PacelineError if it cannot be written."""
    path = run.dir / REPORT_FILE
    write_text(path, _page(run))
    return path


@cache
def templates(*packages: str) -> jinja2.Environment:
    """The report's templates and those of `packages`, all of which escape what they are given."""
    return jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in ("paceline.report", *packages)]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _page(run: RunRecord) -> str:
    memory, fullest = run.memory, sheets.most_tensors(run.memory)
    bars = memory_charts.stacked_bars(memory)
    tones = {segment.tone for bar in bars for segment in bar.segments}
    names = sorted(run.history.curves, key=lambda name: (sheets.is_sync_metric(name), "loss" not in name))
    drawn = names[:_MOST_CURVES]
    page = templates().get_template("page.html")
    return page.render(
        name=run.dir.absolute().name,
        run=run,
        counts=wording.counts(run.summary),
        gaps=list(wording.gaps(run)),
        notices=wording.notices(run),
        tiles=list(_tiles(run)),
        caption=wording.memory_caption(run),
        peak=fullest and wording.peak(fullest),
        notes=list(wording.memory_notes(run)),
        bars=bars,
        parts={tone: name for tone, name in memory_charts.PARTS.items() if tone in tones},
        columns=memory_charts.rank_columns(memory),
        items=sheets.item_sheet(memory),
        ranks=sheets.rank_sheet(memory),
        modules=sheets.module_sheet(memory),
        tradeoffs=[(tradeoff_chart(each), tradeoff_sheet(each)) for each in choices_of(memory)],
        every_timeline=memory_charts.every_timeline(run),
        timelines=memory_charts.rank_timelines(run),
        throughput=_throughput(run),
        shares=_shares(run.summary),
        speeds=_speeds(run.summary),
        curves=_curves(run, [name for name in drawn if not sheets.is_sync_metric(name)]),
        sync_curves=_curves(run, [name for name in drawn if sheets.is_sync_metric(name)]),
        undrawn=len(names) - len(drawn),
    )


def _printable(value: object) -> object:
    # A macro's output is a subclass of str, and must keep its type or it would be escaped again.
    return wording.printable(value, lines=True) if type(value) is str else value


def _tiles(run: RunRecord) -> Iterator[Tile]:
    summary, baseline = run.summary, run.memory.baseline
    if run.memory.ranks and (held := (record := sheets.by_size(run.memory)[-1]).process_bytes):
        alone = baseline.process_bytes if baseline else None
        against = f", {held / alone:,.2f}x baseline" if alone else ""
        yield Tile("Process memory", format_bytes(held), f"rank {record.rank}{against}")
        if unused := record.unused_claim_bytes():
            yield Tile("Preallocated, unused", format_bytes(unused), f"{unused / held:.0%} of the process")
    if (fullest := sheets.most_tensors(run.memory)) and fullest.peak_allocated_bytes is not None:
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


def _shares(summary: Summary) -> list[Segment]:
    segments, start = [], 0.0
    for name, share in wording.time_shares(summary).items():
        segments.append(Segment(name, name, f"{share:.1%}", start, share))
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
        segment = Segment(tone, label, f"{wording.number(alone * factor)} samples/s", 0, factor / longest)
        bars.append(Bar(label, [segment], wording.number(alone * factor), f"{factor:,.2f}x"))
    return bars


def _curves(run: RunRecord, names: list[str]) -> list[tuple[Chart, str]]:
    """Each chart, and its latest value."""
    curves = []
    for name in names:
        frame = SMALL if sheets.is_sync_metric(name) else HALF
        if chart := line_chart(
            wording.short_name(name), [Series("", "line", run.history.curves[name])], frame
        ):
            curves.append((chart, f"latest {wording.number(run.history.latest.get(name))}"))
    return curves
