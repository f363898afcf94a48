"""The report as JSON, CSV and Markdown."""

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import asdict

from paceline.records.files import json_text
from paceline.records.memory import ITEMS, MemoryRecord
from paceline.report import sheets, wording
from paceline.report.assembly import RunRecord
from paceline.report.sheets import Sheet
from paceline.report.tradeoffs import choices_of, tradeoff_sheet

_FIGURES = (*sheets.TOTALS.values(), *sheets.SETTINGS.values(), "process_source", "peak_phase", "peak_step")
# Markup, tables, maths, and what GitHub turns into links or emoji. An underscore inside a word is inert.
_MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def report_json(run: RunRecord) -> str:
    return json_text(asdict(run.memory) | {"summary": asdict(run.summary), "metrics": run.history.latest})


def report_csv(run: RunRecord) -> str:
    """A row for the baseline and one for each rank. What concerns the whole run is on each rank's row."""
    items = [f"{item}_bytes" for item in ITEMS]
    header = ["rank", *items, *_FIGURES, "largest_module", "warnings", "status", "error"]
    rows: list[list[object]] = [[*header]]
    if run.memory.baseline:
        rows.append(["baseline", *_figures(run.memory.baseline), None, None, None])
    for record in run.memory.ranks:
        kinds = dict.fromkeys(each.kind for each in run.memory.warnings if each.rank in (None, record.rank))
        rows.append([record.rank, *_figures(record), " ".join(kinds), run.summary.status, run.summary.error])
    if not run.memory.ranks:
        rows.append([*[None] * (len(header) - 2), run.summary.status, run.summary.error])
    return csv_text(rows)


def _figures(record: MemoryRecord) -> list[object]:
    largest = record.modules[0].name if record.modules else None
    return [*map(record.items.get, ITEMS), *(getattr(record, name) for name in _FIGURES), largest]


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_csv_cell, row) for row in rows)
    return text.getvalue()


def _csv_cell(value: object) -> object:
    """A spreadsheet runs text that starts like a formula. In some locales it also splits at semicolons."""
    if not isinstance(value, str):
        return value
    return re.sub(r"""(^|;)(?=[\s"]*[-=+@])""", r"\1'", wording.printable(value))


def report_markdown(run: RunRecord) -> str:
    lines = [wording.headline(run.summary) + ".", *wording.pace(run.summary), *wording.gaps(run)]
    blocks = [f"# Run {markdown_text(str(run.dir))}", markdown_text(" ".join(lines))]
    if notices := wording.notices(run):
        bullets = (f"- **{markdown_text(each.heading)}:** {markdown_text(each.message)}" for each in notices)
        blocks += ["## Findings", "\n".join(bullets)]
    if fullest := sheets.most_tensors(run.memory):
        tables = (make(run.memory) for make in (sheets.item_sheet, sheets.module_sheet, sheets.rank_sheet))
        blocks += ["## Memory", markdown_text(f"{wording.memory_caption(run)} {wording.peak(fullest) or ''}")]
        blocks += [markdown_table(sheet) for sheet in tables if sheet]
        blocks += [markdown_table(tradeoff_sheet(choice)) for choice in choices_of(run.memory)]
        blocks.append(markdown_text(" ".join(wording.memory_notes(run))))
    if metrics := sheets.metric_sheet(run):
        blocks += ["## Metrics", markdown_table(metrics)]
    return "\n\n".join(blocks) + "\n"


def markdown_table(sheet: Sheet) -> str:
    sides = ["---" if index < sheet.text_columns else "---:" for index in range(len(sheet.header))]
    rows = [[*map(markdown_text, sheet.header)], sides]
    for row in sheet.rows:
        label, *cells = map(markdown_text, row.cells)
        rows.append([f"**{label}**" if row.opens_section else "&emsp;" * row.is_part + label, *cells])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def markdown_text(text: str) -> str:
    escaped = _MARKDOWN_SIGNS.sub(r"\\\g<0>", wording.printable(text).strip())
    # At the start of a paragraph, these would open a list.
    return re.sub(r"^(\d*)([-+.)])(?= )", r"\1\\\2", escaped)
