"""What memory.json holds. An unknown figure is None, never 0."""

from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from paceline.records.files import damaged, read_json, write_json

FILE_NAME = "memory.json"
ITEMS = (
    "parameters",
    "gradients",
    "optimizer",
    "activations",
    "sync",
    "cache",
    "context",
    "communicator",
    "other",
)


@dataclass(frozen=True)
class MemoryRecord:
    """The most that one process held on its device. `items` sum to `process_bytes` when that is known."""

    rank: int
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    process_bytes: int | None = None
    overhead_allocated_bytes: int | None = None
    overhead_process_bytes: int | None = None
    items: dict[str, int | None] = field(default_factory=lambda: dict.fromkeys(ITEMS))
    # How `process_bytes` was measured: nvml, nvml_inferred, device_delta or resident.
    process_source: str | None = None
    # The settings as they took effect, each for the whole process.
    limit_bytes: int | None = None
    preallocated_bytes: int | None = None
    cache_threshold_bytes: int | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, data: object) -> Self:
        """Unknown keys are ignored. A value of the wrong kind raises ValueError."""
        sizes = {each.name: _size(data, each.name) for each in fields(cls) if each.name.endswith("_bytes")}
        items = _value(data, "items", dict)
        return cls(
            rank=_value(data, "rank", int),
            items={name: _size(items, name) for name in ITEMS},
            process_source=_value(data, "process_source", str, type(None)),
            **sizes,
        )

    def above(self, baseline: "MemoryRecord | None") -> Self:
        """This record, with its overheads filled in."""
        base = baseline or MemoryRecord(self.rank)
        return replace(
            self,
            overhead_allocated_bytes=_difference(self.peak_allocated_bytes, base.peak_allocated_bytes),
            overhead_process_bytes=_difference(self.process_bytes, base.process_bytes),
        )


@dataclass(frozen=True)
class Finding:
    """Something that the user should know. `rank` is None where it concerns the whole run."""

    kind: str
    rank: int | None
    message: str

    @classmethod
    def from_dict(cls, data: object) -> Self:
        rank = _value(data, "rank", int, type(None))
        return cls(_value(data, "kind", str), rank, _value(data, "message", str))


@dataclass(frozen=True)
class MemoryReport:
    device: str
    parameter_bytes: int | None
    baseline: MemoryRecord | None
    ranks: list[MemoryRecord]
    warnings: list[Finding]

    @classmethod
    def of(
        cls,
        device: str,
        parameter_bytes: int | None,
        baseline: MemoryRecord | None,
        ranks: list[MemoryRecord],
        warnings: list[Finding],
    ) -> Self:
        """Gather the ranks' records, and work out each one's overhead above the baseline."""
        records = [record.above(baseline) for record in sorted(ranks, key=lambda record: record.rank)]
        return cls(device, parameter_bytes, baseline, records, list(warnings))

    def write(self, run_dir: Path) -> None:
        write_json(run_dir / FILE_NAME, asdict(self))

    @classmethod
    def read(cls, run_dir: Path) -> Self:
        path = run_dir / FILE_NAME
        data = read_json(path)
        try:
            baseline = data.get("baseline")
            return cls(
                device=_value(data, "device", str),
                parameter_bytes=_size(data, "parameter_bytes"),
                baseline=None if baseline is None else MemoryRecord.from_dict(baseline),
                ranks=[MemoryRecord.from_dict(record) for record in _value(data, "ranks", list)],
                warnings=[Finding.from_dict(finding) for finding in _value(data, "warnings", list)],
            )
        except ValueError as error:
            raise damaged(path, error) from error


def _difference(value: int | None, base: int | None) -> int | None:
    return None if value is None or base is None else value - base


def _value(data: object, key: str, *kinds: type) -> Any:
    if not isinstance(data, dict) or type(data.get(key)) not in kinds:
        raise ValueError(f'"{key}" is missing or is not of type {kinds[0].__name__}')
    return data.get(key)


def _size(data: object, key: str) -> Any:
    value = _value(data, key, int, type(None))
    if value is not None and abs(value) >= 2**63:
        raise ValueError(f'"{key}" is too large to be a size')
    return value
