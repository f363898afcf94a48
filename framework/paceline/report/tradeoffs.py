"""The curve of memory against extra compute, as a table and as a chart."""

from paceline.records.budget import Choice
from paceline.records.memory import MemoryReport
from paceline.report.charts import Chart, Series, line_chart
from paceline.report.sheets import Row, Sheet
from paceline.report.wording import mib, short_name


def choices_of(report: MemoryReport) -> list[Choice]:
    """The ranks share their plans, so the first that has any stands for all."""
    return next(
        (known for record in report.ranks if (known := [c for c in record.recomputation if c.curve])), []
    )


def tradeoff_sheet(choice: Choice) -> Sheet:
    plain_bytes = max(1, choice.curve[0].peak_bytes)
    rows = []
    for index, point in enumerate(choice.curve):
        marks = {
            "plain": index == 0,
            "lowest": index == len(choice.curve) - 1,
            "chosen": point == choice.chosen,
        }
        cells = [
            mib(point.peak_bytes),
            f"{point.peak_bytes / plain_bytes:.2f}",
            *(f"{x:.1%}" for x in point[1:]),
        ]
        rows.append(Row([", ".join(mark for mark, applies in marks.items() if applies), *cells]))
    header = [
        f"recomputing in {_subject(choice)}",
        "peak,\nMiB",
        "of\nplain",
        "extra\nFLOPs",
        "extra time,\nmodelled",
    ]
    return Sheet(header, rows)


def tradeoff_chart(choice: Choice) -> Chart | None:
    chosen, points = choice.chosen, sorted(choice.curve, reverse=True)
    series = [
        Series("FLOPs", "line", [(100 * point.extra_flops, point.peak_bytes) for point in points]),
        Series(
            "time, modelled", "activations", [(100 * point.extra_time, point.peak_bytes) for point in points]
        ),
        Series("chosen", "reference", [(100 * x, chosen.peak_bytes) for x in (0, max(points[-1][1:]))]),
    ]
    title = f"Peak against extra compute in {_subject(choice)}"
    return line_chart(title, series, x_label="extra compute, %", from_zero=True, in_bytes=True)


def _subject(choice: Choice) -> str:
    return f"{short_name(choice.site)}, batch {choice.examples:,}"
