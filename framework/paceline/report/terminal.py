"""Prints reports and tables in a terminal."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from paceline.report import tables, wording
from paceline.report.assembly import RunRecord
from paceline.report.tables import Table, recompute_choices, tradeoff_table

MIN_WIDTH = 80


def print_report(run: RunRecord) -> None:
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
    # What ended the run comes last, where it is still on the screen.
    for notice in sorted(wording.notices(run), key=lambda notice: notice.is_fatal):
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
