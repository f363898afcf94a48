"""`paceline compare`: several runs' figures, and the settings in which they differ."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from paceline.records.files import json_text
from paceline.records.folder import CONFIG_FILE
from paceline.records.memory import ITEMS
from paceline.report import sheets, wording
from paceline.report.assembly import RunRecord
from paceline.report.exports import csv_text, markdown_table, markdown_text
from paceline.report.saved_config import Value, read_config
from paceline.report.sheets import Row, Sheet

_RUN_KEYS = ("status", "world_size", "steps", "samples", "syncs", "batch_size", "micro_batch_size")
_SPEED_KEYS = ("samples_per_second", "steady_samples_per_second", "speedup")

Section = dict[str, list[Value]]


def _as_written(value: Value) -> str:
    return str(value).lower() if isinstance(value, bool) else wording.short_name(str(value))


# Each section's title, how its values are shown, and whether a relative change means anything.
_STYLES: dict[str, tuple[str, Callable[[Any], str], bool]] = {
    "run": ("Run", lambda value: f"{value:,}" if isinstance(value, int) else _as_written(value), False),
    "speed": ("Speed", wording.number, True),
    "time_share": ("Share of time", "{:.1%}".format, False),
    "memory": ("Fullest rank, MiB", wording.mib, True),
    "metrics": ("Latest metrics", wording.number, True),
    "config": ("Config that differs", _as_written, False),
}


@dataclass(frozen=True)
class SideBySide:
    names: list[str]
    # In each section, a figure's name and its value in each run.
    sections: dict[str, Section]
    notes: list[str]

    @classmethod
    def of(cls, runs: list[RunRecord]) -> Self:
        configs = [read_config(run.dir) for run in runs]
        notes = [
            f"{run.dir} has no {CONFIG_FILE}, so settings are not compared."
            for run, config in zip(runs, configs, strict=True)
            if config is None
        ]
        settings = {} if notes else _gather([config or {} for config in configs])
        # The folders head the columns already.
        differing = {k: each for k, each in settings.items() if len(set(each)) > 1 and k != "run_dir"}
        for run in runs:
            notes += [f"{run.dir}: {gap}" for gap in wording.gaps(run)]
            notes += [f"{run.dir}: {n.heading}: {n.message}" for n in wording.notices(run) if n.is_fatal]
        sections = {
            "run": _gather([_outcome(run) for run in runs]),
            "speed": _gather([{key: getattr(run.summary, key) for key in _SPEED_KEYS} for run in runs]),
            "time_share": _gather([wording.time_shares(run.summary) for run in runs]),
            "memory": _gather([_memory(run) for run in runs]),
            "metrics": _gather([run.history.latest for run in runs]),
            "config": differing,
        }
        return cls([str(run.dir) for run in runs], sections, [wording.printable(note) for note in notes])

    def sheet(self) -> Sheet:
        is_pair = len(self.names) == 2
        sheet = Sheet(["", *map(wording.short_name, self.names), *["change"] * is_pair])
        for key, section in self.sections.items():
            title, show, has_change = _STYLES[key]
            if section:
                sheet.rows.append(Row([title, *[""] * (len(sheet.header) - 1)], opens_section=True))
            for name, values in section.items():
                label = name.removesuffix("_bytes") if key == "memory" else wording.short_name(name)
                cells = [wording.UNKNOWN if value is None else show(value) for value in values]
                if is_pair:
                    cells.append(_change(*values) if has_change else "")
                sheet.rows.append(Row([label, *cells], is_part=True))
        return sheet

    def json(self) -> str:
        return json_text({"runs": self.names, **self.sections, "notes": self.notes})

    def csv(self) -> str:
        rows = [
            [key, name, *each] for key, section in self.sections.items() for name, each in section.items()
        ]
        return csv_text([["section", "name", *self.names], *rows])

    def markdown(self) -> str:
        return "\n\n".join([markdown_table(self.sheet()), *map(markdown_text, self.notes)]) + "\n"


def _gather(figures_by_run: Sequence[Mapping[str, Value]]) -> Section:
    """Each figure that any run knows."""
    names = dict.fromkeys(name for figures in figures_by_run for name in figures)
    rows = {name: [figures.get(name) for figures in figures_by_run] for name in names}
    return {name: values for name, values in rows.items() if any(value is not None for value in values)}


def _outcome(run: RunRecord) -> dict[str, Value]:
    kinds = ", ".join(dict.fromkeys(finding.kind for finding in run.memory.warnings))
    return {key: getattr(run.summary, key) for key in _RUN_KEYS} | {"warnings": kinds or None}


def _memory(run: RunRecord) -> dict[str, Value]:
    if not run.memory.ranks:
        return {}
    record = sheets.by_size(run.memory)[-1]
    totals = ("process_bytes", "peak_allocated_bytes", "peak_reserved_bytes", "preallocated_bytes")
    items: dict[str, Value] = {f"{item}_bytes": record.items.get(item) for item in ITEMS}
    return items | {name: getattr(record, name) for name in totals}


def _change(before: Value, after: Value) -> str:
    if not (isinstance(before, int | float) and isinstance(after, int | float)) or before in (0, after):
        return ""
    if after / before >= 2:
        return f"{wording.number(round(after / before, 1))}x"
    return f"{(after - before) / abs(before):+z.1%}"
