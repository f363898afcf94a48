"""Sets several runs' figures side by side for `paceline compare`, with the settings that differ."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from paceline.errors import PacelineError
from paceline.records.folder import CONFIG_FILE, damaged, json_text
from paceline.records.memory import ITEMS
from paceline.report import tables, wording
from paceline.report.assembly import RunRecord
from paceline.report.tables import Table, TableRow
from paceline.report.text import csv_text, markdown_table, markdown_text
from paceline.settings import KiB, format_bytes

_RUN_KEYS = ("status", "world_size", "steps", "samples", "syncs", "batch_size", "micro_batch_size")
_SPEED_KEYS = ("samples_per_second", "steady_samples_per_second", "speedup")


MAX_CONFIG_BYTES = 256 * KiB
_MAX_DEPTH = 32

Value = str | float | None
Section = dict[str, list[Value]]


def _as_written(value: Value) -> str:
    return str(value).lower() if isinstance(value, bool) else wording.short_name(str(value))


# Each section's title, how its values are shown, and whether a relative change means anything.
_STYLES: dict[str, tuple[str, Callable[[Any], str], bool]] = {
    "run": ("Run", lambda value: f"{value:,}" if isinstance(value, int) else wording.printable(value), False),
    "speed": ("Speed", wording.number, True),
    "time_share": ("Share of time", "{:.1%}".format, False),
    "memory": ("Fullest rank, MiB", wording.mib, True),
    "metrics": ("Latest metrics", wording.number, True),
    "config": ("Config that differs", _as_written, False),
}


@dataclass(frozen=True)
class Comparison:
    """Several runs' figures, by section, in each form that they are printed in."""

    names: list[str]
    # In each section, a figure's name and its value in each run.
    sections: dict[str, Section]
    notes: list[str]

    @classmethod
    def of(cls, runs: list[RunRecord]) -> Self:
        configs = [read_saved_config(run.dir) for run in runs]
        notes = [
            f"{run.dir} has no {CONFIG_FILE}, so settings are not compared."
            for run, config in zip(runs, configs, strict=True)
            if config is None
        ]
        settings = {} if notes else _gather([config or {} for config in configs])
        # The folders head the columns already.
        differing = {k: each for k, each in settings.items() if len(set(each)) > 1 and k != "run_dir"}
        for run in runs:
            notes += [
                f"{run.dir}: {caveat}" for caveat in (*wording.caveats(run), *wording.metric_notes(run))
            ]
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

    def table(self) -> Table:
        is_pair = len(self.names) == 2
        table = Table(["", *map(wording.short_name, self.names), *["change"] * is_pair])
        for key, section in self.sections.items():
            title, show, has_change = _STYLES[key]
            if section:
                table.rows.append(TableRow([title, *[""] * (len(table.header) - 1)], opens_section=True))
            for name, values in section.items():
                label = name.removesuffix("_bytes") if key == "memory" else wording.short_name(name)
                cells = [wording.UNKNOWN if value is None else show(value) for value in values]
                if is_pair:
                    cells.append(_change(*values) if has_change else "")
                table.rows.append(TableRow([label, *cells], is_part=True))
        return table

    def json(self) -> str:
        return json_text({"runs": self.names, **self.sections, "notes": self.notes})

    def csv(self) -> str:
        rows = [
            [key, name, *each] for key, section in self.sections.items() for name, each in section.items()
        ]
        return csv_text([["section", "name", *self.names], *rows])

    def markdown(self) -> str:
        return "\n\n".join([markdown_table(self.table()), *map(markdown_text, self.notes)]) + "\n"


def _gather(figures_by_run: Sequence[Mapping[str, Value]]) -> Section:
    """Return each figure that any run knows, with its value in each run."""
    names = dict.fromkeys(name for figures in figures_by_run for name in figures)
    rows = {name: [figures.get(name) for figures in figures_by_run] for name in names}
    return {name: values for name, values in rows.items() if any(value is not None for value in values)}


def _outcome(run: RunRecord) -> dict[str, Value]:
    kinds = ", ".join(dict.fromkeys(finding.kind for finding in run.memory.warnings))
    return {key: getattr(run.summary, key) for key in _RUN_KEYS} | {"warnings": kinds or None}


def _memory(run: RunRecord) -> dict[str, Value]:
    if not run.memory.ranks:
        return {}
    record = tables.by_size(run.memory)[-1]
    totals = ("process_bytes", "peak_allocated_bytes", "peak_reserved_bytes", "preallocated_bytes")
    items: dict[str, Value] = {f"{item}_bytes": record.items.get(item) for item in ITEMS}
    return items | {name: getattr(record, name) for name in totals}


def _change(before: Value, after: Value) -> str:
    if not (isinstance(before, int | float) and isinstance(after, int | float)) or before in (0, after):
        return ""
    if after / before >= 2:
        return f"{wording.number(round(after / before, 1))}x"
    return f"{(after - before) / abs(before):+z.1%}"


def read_saved_config(run_dir: Path) -> dict[str, Value] | None:
    """Read config.yaml by dotted keys, or return None if there is none.

    The file may have come from anyone, so Hydra is not used, and interpolations stay as written.
    """
    path = run_dir / CONFIG_FILE
    try:
        if not path.is_file():
            return None
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise PacelineError(
                f"{path} is above {format_bytes(MAX_CONFIG_BYTES)}. Move it aside to compare the rest."
            )
        content = path.read_bytes()
        _check_plain(content)
        # libyaml's loader refuses a path that was saved in a locale without its letters.
        config = yaml.safe_load(content)
        if not isinstance(config, dict):
            raise ValueError("it holds no keys")
        return dict(_flatten(config, ""))
    except OSError as error:
        raise PacelineError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise damaged(path, " ".join(str(error).split())) from error


def _check_plain(content: bytes) -> None:
    """Refuse aliases, which can make a small file huge, and nesting that would overflow the stack."""
    depth = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH:
            raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")
        if isinstance(event, yaml.AliasEvent) or getattr(event, "tag", None):
            raise ValueError("it has a YAML alias or tag, which Paceline does not write")


def _flatten(config: dict[object, object], prefix: str) -> Iterator[tuple[str, Value]]:
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is None or (isinstance(value, int | float) and math.isfinite(value)):
            yield f"{prefix}{key}", value
        else:
            yield f"{prefix}{key}", str(value)
