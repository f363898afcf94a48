"""Lays the report out as text: for a terminal, and as JSON, CSV and Markdown."""

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from paceline.records.folder import json_text
from paceline.records.memory import ITEMS, MemoryRecord
from paceline.report import tables, wording
from paceline.report.assembly import RunRecord
from paceline.report.tables import Table, recompute_choices, tradeoff_table

MIN_WIDTH = 80
_FIGURES = (*tables.TOTALS.values(), *tables.SETTINGS.values(), "process_source", "peak_phase", "peak_step")
# Markup, tables, maths, and what GitHub turns into links or emoji. An underscore inside a word is inert.
_MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def print_report(run: RunRecord, with_metrics: bool = True) -> None:
    """Print the report on stdout. A closed pipe raises BrokenPipeError."""
    console = _ReportConsole()
    console.say(f"Run {wording.printable(str(run.dir))}\n{wording.headline(run.summary)}", "bold")
    for line in (*wording.speed_lines(run.summary), *wording.caveats(run)):
        console.say(line)
    if fullest := tables.most_tensors(run.memory):
        console.say(wording.memory_caption(run) + "\n")
        console.show(tables.rank_table(run.memory))
        console.show(tables.item_table(run.memory))
        console.show(tables.module_table(run.memory))
        for choice in recompute_choices(run.memory):
            console.show(tradeoff_table(choice))
        if peak := wording.peak(fullest):
            console.say(peak)
    for note in wording.memory_notes(run):
        console.print(Text(note, "dim"))
    if with_metrics:
        if metrics := tables.metric_table(run):
            console.print()
            console.show(metrics)
        for note in wording.metric_notes(run):
            console.say(note, "dim")
    # What ended the run comes last, where it is still on the screen, and its fixes last of all.
    for notice in sorted(
        wording.notices(run), key=lambda each: (each.is_fatal, each.kind == "out_of_memory")
    ):
        line = f"{notice.heading}: {notice.message}"
        console.say(f"\n{line}" if notice.is_fatal else line, "bold red" if notice.is_fatal else "yellow")


def print_tables(shown: Iterable[Table], notes: Iterable[str]) -> None:
    console = _ReportConsole()
    for table in shown:
        console.show(table)
    for note in notes:
        console.say(note)


class _ReportConsole(Console):
    """A rich console that takes no text for markup, and raises on a closed pipe."""

    def __init__(self) -> None:
        super().__init__(markup=False, emoji=False, highlight=False)
        # A narrower table would have its figures cut short.
        self.width = max(self.width, MIN_WIDTH)

    def on_broken_pipe(self) -> None:
        # rich would exit, and the caller may be a training script.
        raise BrokenPipeError

    def say(self, line: str, style: str = "") -> None:
        self.print(Text(self._plain(line), style), soft_wrap=True)

    def show(self, table: Table | None) -> None:
        if table is None:
            return
        drawn = RichTable(box=box.HORIZONTALS, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, label in enumerate(table.header):
            is_text = index < table.text_columns
            drawn.add_column(self._plain(label), justify="left" if is_text else "right", overflow="fold")
        for row in table.rows:
            if row.opens_section:
                drawn.add_section()
            label, *cells = map(self._plain, row.cells)
            drawn.add_row("  " * row.is_part + label, *cells, style="bold" if row.opens_section else None)
        self.print(drawn, "")

    def _plain(self, text: str) -> str:
        """Replace control codes, and letters that the terminal's encoding lacks."""
        return wording.printable(text, lines=True).encode(self.encoding, "replace").decode(self.encoding)


def report_json(run: RunRecord) -> str:
    added: dict[str, object] = {"summary": asdict(run.summary), "metrics": run.history.latest}
    if run.history.omitted_metrics.count:
        added["omitted_metrics"] = asdict(run.history.omitted_metrics)
    return json_text(asdict(run.memory) | added)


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
        kinds = dict.fromkeys(each.kind for each in run.memory.warnings)
        rows.append([*[None] * (len(header) - 3), " ".join(kinds), run.summary.status, run.summary.error])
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
        blocks += ["## Findings", "\n".join(map(_markdown_bullet, notices))]
    if fullest := tables.most_tensors(run.memory):
        made = (make(run.memory) for make in (tables.item_table, tables.module_table, tables.rank_table))
        blocks += ["## Memory", markdown_text(f"{wording.memory_caption(run)} {wording.peak(fullest) or ''}")]
        blocks += [markdown_table(table) for table in made if table]
        blocks += [markdown_table(tradeoff_table(choice)) for choice in recompute_choices(run.memory)]
        blocks.append(markdown_text(" ".join(wording.memory_notes(run))))
    if metrics := tables.metric_table(run):
        blocks += ["## Metrics", markdown_table(metrics)]
    blocks += map(markdown_text, wording.metric_notes(run))
    return "\n\n".join(blocks) + "\n"


def _markdown_bullet(notice: wording.Notice) -> str:
    """Make a list item of a notice, in which the message's own list stays a list."""
    return f"- **{markdown_text(notice.heading)}:** " + "\n  - ".join(
        map(markdown_text, notice.message.split("\n- "))
    )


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
