"""Builds the report's tables as plain text, for the terminal, Markdown and HTML to lay out."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from paceline.records.memory import ITEMS, Choice, MemoryRecord, MemoryReport
from paceline.report.assembly import RunRecord
from paceline.report.wording import mib, number, short_name, spans

# With more ranks than this, the items are shown for three of them, and each rank gets a row of totals.
MAX_RANK_COLUMNS = 4
_MAX_MODULES = 8

TOTALS = {
    "process": "process_bytes",
    "process overhead": "overhead_process_bytes",
    "peak allocated": "peak_allocated_bytes",
    "allocated overhead": "overhead_allocated_bytes",
    "peak reserved": "peak_reserved_bytes",
}
SETTINGS = {
    "limit": "limit_bytes",
    "preallocated": "preallocated_bytes",
    "cache threshold": "cache_threshold_bytes",
    "budget": "budget_bytes",
}


@dataclass(frozen=True)
class TableRow:
    """A row of cells, the first of which is its label."""

    cells: list[str]
    # Set off from the row above, and in bold.
    opens_section: bool = False
    # Indented, as a part of the row above.
    is_part: bool = False


@dataclass(frozen=True)
class Table:
    """A header and rows of text, with no layout."""

    header: list[str]
    rows: list[TableRow] = field(default_factory=list)
    # The columns after these hold figures.
    text_columns: int = 1


def by_size(report: MemoryReport) -> list[MemoryRecord]:
    """Sort the ranks' records by process memory, smallest first."""
    return sorted(report.ranks, key=lambda r: (r.process_bytes or 0, r.peak_allocated_bytes or 0, -r.rank))


def most_tensors(report: MemoryReport) -> MemoryRecord | None:
    """Return the record of the rank whose tensors peaked highest."""
    return max(report.ranks, key=lambda record: record.peak_allocated_bytes or 0, default=None)


def shown_records(report: MemoryReport, max_ranks: int = MAX_RANK_COLUMNS) -> dict[str, MemoryRecord]:
    """Return the baseline and every rank by their labels. Of too many ranks, three stand for all."""
    chosen = {"baseline": report.baseline} if report.baseline else {}
    if len(report.ranks) <= max_ranks:
        return chosen | {f"rank {record.rank}": record for record in report.ranks}
    ordered = by_size(report)
    picks = {"least": ordered[0], "median": ordered[len(ordered) // 2], "most": ordered[-1]}
    return chosen | {f"{word}:\nrank {record.rank}": record for word, record in picks.items()}


def item_table(report: MemoryReport) -> Table:
    """Give the baseline and each rank shown a column, and each figure a row."""
    columns = shown_records(report)
    table = Table(["", *columns])
    unused = [record.unused_preallocated_bytes() for record in columns.values()]
    parts = dict.fromkeys(name for record in columns.values() for name in record.sync_parts)
    for item in ITEMS:
        table.rows.append(TableRow([item, *(mib(record.items.get(item)) for record in columns.values())]))
        for name in parts if item == "sync" and len(parts) > 1 else ():
            cells = (mib(record.sync_parts.get(name, 0)) for record in columns.values())
            table.rows.append(TableRow([short_name(name), *cells], is_part=True))
        if item == "cache" and any(unused):
            table.rows.append(TableRow(["from preallocate", *map(mib, unused)], is_part=True))
    for label, name in (TOTALS | SETTINGS).items():
        values = [getattr(record, name) for record in columns.values()]
        if label == "process" or any(value is not None for value in values):
            cells = (mib(value, signed="overhead" in name) for value in values)
            table.rows.append(TableRow([label, *cells], opens_section=label == "process"))
    return table


def rank_table(report: MemoryReport) -> Table | None:
    """Give each rank a row of totals, where they are too many for columns. Equal neighbours share one."""
    if len(report.ranks) <= MAX_RANK_COLUMNS:
        return None
    rows: list[tuple[list[int], list[str]]] = []
    for record in report.ranks:
        cells = [mib(getattr(record, name), signed="overhead" in name) for name in TOTALS.values()]
        if rows and rows[-1][1] == cells:
            rows[-1][0].append(record.rank)
        else:
            rows.append(([record.rank], cells))
    header = ["rank", *(label.replace(" ", "\n") for label in TOTALS)]
    return Table(header, [TableRow([spans(ranks), *cells]) for ranks, cells in rows])


def module_table(report: MemoryReport) -> Table | None:
    """List the modules that keep the most for the backward pass, on the fullest rank that knows them."""
    known = [record for record in report.ranks if record.modules]
    if not known:
        return None
    record = max(known, key=lambda record: record.peak_allocated_bytes or 0)
    rows = [
        TableRow(
            [short_name(module.name or "(the model)"), short_name(module.type), mib(module.activation_bytes)]
        )
        for module in record.modules[:_MAX_MODULES]
    ]
    return Table([f"module on rank {record.rank}", "type", "activations, MiB"], rows, text_columns=2)


def metric_table(run: RunRecord, names: Iterable[str] | None = None) -> Table | None:
    """List the latest value of these metrics, or else of each of the user's own."""
    latest = run.history.latest
    names = [name for name in latest if not is_sync_metric(name)] if names is None else names
    rows = [TableRow([short_name(name), number(latest.get(name))]) for name in names]
    return Table(["metric", "latest"], rows) if rows else None


def is_sync_metric(name: str) -> bool:
    return name.startswith("sync_")


def recompute_choices(report: MemoryReport) -> list[Choice]:
    """Return the run's recomputation plans. Ranks share them, so the first rank that has any gives all."""
    return next(
        (known for record in report.ranks if (known := [c for c in record.recomputation if c.curve])), []
    )


def tradeoff_table(choice: Choice) -> Table:
    """List the peaks that recomputing can reach, each with its extra compute."""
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
        rows.append(TableRow([", ".join(mark for mark, applies in marks.items() if applies), *cells]))
    header = [
        f"recomputing in {tradeoff_subject(choice)}",
        "peak,\nMiB",
        "of\nplain",
        "extra\nFLOPs",
        "extra time,\nmodelled",
    ]
    return Table(header, rows)


def tradeoff_subject(choice: Choice) -> str:
    return f"{short_name(choice.site)}, batch {choice.examples:,}"
