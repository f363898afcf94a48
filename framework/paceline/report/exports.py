"""Formats the report as JSON, CSV and Markdown."""

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import asdict

from paceline.records.files import json_text
from paceline.records.memory import ITEMS, MemoryRecord
from paceline.report import tables, wording
from paceline.report.assembly import RunRecord
from paceline.report.tables import Table, recompute_choices, tradeoff_table

_FIGURES = (*tables.TOTALS.values(), *tables.SETTINGS.values(), "process_source", "peak_phase", "peak_step")
# Markup, tables, maths, and what GitHub turns into links or emoji. An underscore inside a word is inert.
_MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def report_json(run: RunRecord) -> str:
    return json_text(asdict(run.memory) | {"summary": asdict(run.summary), "metrics": run.history.latest})


def report_csv(run: RunRecord) -> str:
    """Give the baseline and each rank a row. What concerns the whole run is on each rank's row."""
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
    """Escape text that a spreadsheet would run as a formula, also after a `;`, where some locales split."""
    if not isinstance(value, str):
        return value
    return re.sub(r"""(^|;)(?=[\s"]*[-=+@])""", r"\1'", wording.printable(value))


def report_markdown(run: RunRecord) -> str:
    lines = [wording.headline(run.summary) + ".", *wording.speed_lines(run.summary), *wording.caveats(run)]
    blocks = [f"# Run {markdown_text(str(run.dir))}", markdown_text(" ".join(lines))]
    if notices := wording.notices(run):
        bullets = (f"- **{markdown_text(each.heading)}:** {markdown_text(each.message)}" for each in notices)
        blocks += ["## Findings", "\n".join(bullets)]
    if fullest := tables.most_tensors(run.memory):
        made = (make(run.memory) for make in (tables.item_table, tables.module_table, tables.rank_table))
        blocks += ["## Memory", markdown_text(f"{wording.memory_caption(run)} {wording.peak(fullest) or ''}")]
        blocks += [markdown_table(table) for table in made if table]
        blocks += [markdown_table(tradeoff_table(choice)) for choice in recompute_choices(run.memory)]
        blocks.append(markdown_text(" ".join(wording.memory_notes(run))))
    if metrics := tables.metric_table(run):
        blocks += ["## Metrics", markdown_table(metrics)]
    return "\n\n".join(blocks) + "\n"


def markdown_table(table: Table) -> str:
    sides = ["---" if index < table.text_columns else "---:" for index in range(len(table.header))]
    rows = [[*map(markdown_text, table.header)], sides]
    for row in table.rows:
        label, *cells = map(markdown_text, row.cells)
        rows.append([f"**{label}**" if row.opens_section else "&emsp;" * row.is_part + label, *cells])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def markdown_text(text: str) -> str:
    """Escape text so that Markdown shows it as it is."""
    escaped = _MARKDOWN_SIGNS.sub(r"\\\g<0>", wording.printable(text).strip())
    # At the start of a paragraph, these would open a list.
    return re.sub(r"^(\d*)([-+.)])(?= )", r"\1\\\2", escaped)
