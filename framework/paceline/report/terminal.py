"""The report as a terminal shows it."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from paceline.report import sheets, wording
from paceline.report.assembly import RunRecord
from paceline.report.sheets import Sheet
from paceline.report.tradeoffs import choices_of, tradeoff_sheet

MIN_WIDTH = 80


def print_report(run: RunRecord) -> None:
    """Print the report on stdout. A closed pipe raises BrokenPipeError."""
    screen = _Screen()
    screen.say(f"Run {wording.printable(str(run.dir))}\n{wording.headline(run.summary)}", "bold")
    for line in (*wording.pace(run.summary), *wording.gaps(run)):
        screen.say(line)
    if fullest := sheets.most_tensors(run.memory):
        screen.say(wording.memory_caption(run) + "\n")
        screen.show(sheets.rank_sheet(run.memory))
        screen.show(sheets.item_sheet(run.memory))
        screen.show(sheets.module_sheet(run.memory))
        for choice in choices_of(run.memory):
            screen.show(tradeoff_sheet(choice))
        if peak := wording.peak(fullest):
            screen.say(peak)
    for note in wording.memory_notes(run):
        screen.print(Text(note, "dim"))
    # What ended the run comes last, where it is still on the screen.
    for notice in sorted(wording.notices(run), key=lambda notice: notice.is_fatal):
        line = f"{notice.heading}: {notice.message}"
        screen.say(f"\n{line}" if notice.is_fatal else line, "bold red" if notice.is_fatal else "yellow")


def print_sheets(tables: Iterable[Sheet], notes: Iterable[str]) -> None:
    screen = _Screen()
    for sheet in tables:
        screen.show(sheet)
    for note in notes:
        screen.say(note)


class _Screen(Console):
    def __init__(self) -> None:
        super().__init__(markup=False, emoji=False, highlight=False)
        # A narrower table would have its figures cut short.
        self.width = max(self.width, MIN_WIDTH)

    def on_broken_pipe(self) -> None:
        # rich would exit, and the caller may be a training script.
        raise BrokenPipeError

    def say(self, line: str, style: str = "") -> None:
        self.print(Text(self._plain(line), style), soft_wrap=True)

    def show(self, sheet: Sheet | None) -> None:
        if sheet is None:
            return
        table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, label in enumerate(sheet.header):
            is_text = index < sheet.text_columns
            table.add_column(self._plain(label), justify="left" if is_text else "right", overflow="fold")
        for row in sheet.rows:
            if row.opens_section:
                table.add_section()
            label, *cells = map(self._plain, row.cells)
            table.add_row("  " * row.is_part + label, *cells, style="bold" if row.opens_section else None)
        self.print(table, "")

    def _plain(self, text: str) -> str:
        """The terminal may lack some letters."""
        return wording.printable(text, lines=True).encode(self.encoding, "replace").decode(self.encoding)
