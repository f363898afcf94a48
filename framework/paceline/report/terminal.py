"""The report as a terminal shows it: a headline, the memory table and the warnings."""

from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from paceline.records.memory import ITEMS, Finding, MemoryRecord, MemoryReport
from paceline.report.assembly import RunRecord
from paceline.settings import MiB, format_bytes

# With more ranks than this, the items are shown for three of them, and each rank gets a row of totals.
MAX_RANK_COLUMNS = 4
MIN_WIDTH = 80

_TOTALS = {
    "process": "process_bytes",
    "process overhead": "overhead_process_bytes",
    "peak allocated": "peak_allocated_bytes",
    "allocated overhead": "overhead_allocated_bytes",
    "peak reserved": "peak_reserved_bytes",
}
_SETTINGS = {
    "limit": "limit_bytes",
    "preallocated": "preallocated_bytes",
    "cache threshold": "cache_threshold_bytes",
}
_SOURCES = {
    "nvml": "Process memory is NVML's figure, as in nvidia-smi.",
    "nvml_inferred": "NVML does not list this process's id, as in a container. Process memory is NVML's "
    "figure for the one process that it can be.",
    "device_delta": "NVML gives no figure for the process. Process memory is the allocator's, plus what the "
    "device's use grew by while the context and the communicator were made.",
    "resident": "Process memory is the peak resident size.",
    None: "Process memory is unknown: no source could tell this process's share of the device.",
}


def print_report(run: RunRecord) -> None:
    report = run.memory
    headline = _headline(run)
    console = Console(markup=False, emoji=False, highlight=False)
    # A narrower table would have its figures cut short.
    console.width = max(console.width, MIN_WIDTH)

    def say(line: str, style: str = "") -> None:
        console.print(Text(_printable(line, console.encoding), style), soft_wrap=True)

    say(headline, "bold")
    size = (
        ""
        if report.parameter_bytes is None
        else f" The parameters take {format_bytes(report.parameter_bytes)}."
    )
    say(f"Peak memory per rank on {report.device}, in MiB.{size}")
    console.print()
    if len(report.ranks) > MAX_RANK_COLUMNS:
        console.print(_rank_table(report), "")
    console.print(_item_table(report), "")
    for note in _notes(report):
        console.print(Text(note, "dim"))
    for warning in _warnings(report.warnings):
        say(warning, "yellow")


def _headline(run: RunRecord) -> str:
    run_dir, summary = run.dir, vars(run.summary)
    facts = [str(summary.get("status", "status unknown"))]
    for key, unit in (("world_size", "rank"), ("steps", "step"), ("syncs", "sync"), ("samples", "sample")):
        if isinstance(count := summary.get(key), int):
            facts.append(f"{count:,} {unit}{'' if count == 1 else 's'}")
    if isinstance(speed := summary.get("samples_per_second"), float):
        facts.append(f"{speed:,.1f} samples/s")
    return f"Run {run_dir}\n{', '.join(facts)}"


def _item_table(report: MemoryReport) -> Table:
    """A column for the baseline and for each rank shown, and a row for each figure."""
    columns = _columns(report)
    table = _table("", *columns)
    for item in ITEMS:
        table.add_row(item, *(_mib(record.items.get(item), signed=False) for record in columns.values()))
    table.add_section()
    for label, name in (_TOTALS | _SETTINGS).items():
        values = [getattr(record, name) for record in columns.values()]
        if label == "process" or any(value is not None for value in values):
            cells = (_mib(value, signed="overhead" in name) for value in values)
            table.add_row(label, *cells, style="bold" if label == "process" else None)
    return table


def _columns(report: MemoryReport) -> dict[str, MemoryRecord]:
    columns = {"baseline": report.baseline} if report.baseline else {}
    if len(report.ranks) <= MAX_RANK_COLUMNS:
        return columns | {f"rank {record.rank}": record for record in report.ranks}
    by_size = sorted(report.ranks, key=lambda r: (r.process_bytes or 0, r.peak_allocated_bytes or 0))
    picks = {"least": by_size[0], "median": by_size[len(by_size) // 2], "most": by_size[-1]}
    return columns | {f"{word}:\nrank {record.rank}": record for word, record in picks.items()}


def _rank_table(report: MemoryReport) -> Table:
    """A row of totals for each rank. Neighbours whose figures read the same share a row."""
    rows: list[tuple[list[int], list[str]]] = []
    for record in report.ranks:
        cells = [_mib(getattr(record, name), signed="overhead" in name) for name in _TOTALS.values()]
        if rows and rows[-1][1] == cells:
            rows[-1][0].append(record.rank)
        else:
            rows.append(([record.rank], cells))
    table = _table("rank", *(label.replace(" ", "\n") for label in _TOTALS))
    for ranks, cells in rows:
        table.add_row(_spans(ranks), *cells)
    return table


def _table(corner: str, *headers: str) -> Table:
    table = Table(corner, box=box.HORIZONTALS, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, justify="right", overflow="fold")
    return table


def _notes(report: MemoryReport) -> Iterator[str]:
    sources = {record.process_source for record in report.ranks}
    yield from (note for source, note in _SOURCES.items() if source in sources)
    if report.baseline:
        yield "The baseline is the same script on one device. Overheads are above it."
    elif not any(finding.kind == "baseline" for finding in report.warnings):
        yield "No baseline was measured. Set memory.baseline=true to compare with one device."


def _warnings(findings: list[Finding]) -> Iterator[str]:
    """One line for each distinct warning, however many ranks raised it."""
    raised: dict[tuple[str, str], set[int]] = {}
    for finding in findings:
        ranks = raised.setdefault((finding.kind, finding.message), set())
        if finding.rank is not None:
            ranks.add(finding.rank)
    for (kind, message), ranks in raised.items():
        where = f", rank{'s' if len(ranks) > 1 else ''} {_spans(sorted(ranks))}" if ranks else ""
        yield f"Warning ({kind}{where}): {message}"


def _spans(ranks: list[int]) -> str:
    """`[0, 1, 2, 5]` as `0-2, 5`."""
    present = set(ranks)
    firsts = [rank for rank in ranks if rank - 1 not in present]
    lasts = [rank for rank in ranks if rank + 1 not in present]
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=False))


def _mib(count: int | None, *, signed: bool) -> str:
    return "-" if count is None else format(count / MiB, "+z,.1f" if signed else ",.1f")


def _printable(text: str, encoding: str) -> str:
    """Keep names from acting as terminal escapes, or failing in a terminal that lacks their letters."""
    plain = "".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in text)
    return plain.encode(encoding, "replace").decode(encoding)
