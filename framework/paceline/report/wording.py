"""Words the sentences, and formats the figures, that every form of the report shares."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass

from paceline.records.memory import MemoryRecord
from paceline.records.summary import MAX_METRICS, Summary
from paceline.report.assembly import RunRecord
from paceline.settings import MiB, format_bytes

UNKNOWN = "-"
_MAX_RANK_SPEEDS = 8
_MAX_NAME_LETTERS = 120
# Of findings that differ only in their figures, two are shown if more ranks have them, or if they are many.
_MAX_SIMILAR_FINDINGS, _MANY_FINDINGS = 2, 8

_SOURCES = {
    "nvml": "Process memory is NVML's figure, as in nvidia-smi.",
    "nvml_inferred": "NVML does not list this process's id, as in a container. Process memory is NVML's "
    "figure for the one process that it can be.",
    "device_delta": "NVML gives no figure for the process. Process memory is the allocator's, plus what the "
    "device's use grew by while the context and the communicator were made.",
    "resident": "Process memory is the peak resident size.",
    None: "Process memory is unknown: no source could tell this process's share of the device.",
}
_UNFINISHED = {
    "running": "The run is still going. These are the figures that its ranks last saved.",
    "killed": "The run was killed. These are the figures that its ranks last saved.",
    "preempted": "A signal ended the run. Start it again with this run_dir to go on from its checkpoint.",
}


@dataclass(frozen=True)
class Notice:
    """A finding or the run's error, as it is shown."""

    kind: str
    ranks: list[int]
    message: str
    is_fatal: bool

    @property
    def where(self) -> str:
        return rank_names(self.ranks) if self.ranks else ""

    @property
    def heading(self) -> str:
        if self.is_fatal:
            return self.kind.replace("_", " ").capitalize() + (f" ({self.where})" if self.ranks else "")
        return f"Warning ({printable(self.kind)}{', ' if self.ranks else ''}{self.where})"


def notices(run: RunRecord) -> list[Notice]:
    """Return the run's findings and its error, the fatal ones first.

    Ranks that say the same, or the same with other figures, are grouped.
    """
    alike: dict[tuple[str, str], dict[str, set[int]]] = {}
    for finding in run.memory.warnings:
        pattern = re.sub(r"\d[\d.,]*( ([KMGT]i)?B)?", "#", finding.message)
        ranks = alike.setdefault((finding.kind, pattern), {}).setdefault(finding.message, set())
        ranks.update([] if finding.rank is None else [finding.rank])
    found = []
    for (kind, _), messages in alike.items():
        said = list(messages.items())
        rest = {rank for _, ranks in said[_MAX_SIMILAR_FINDINGS:] for rank in ranks}
        if len(rest) > 1 or len(said) > _MANY_FINDINGS:
            said[_MAX_SIMILAR_FINDINGS:] = [("The same, with other figures. --format json gives each.", rest)]
        found += [Notice(kind, sorted(ranks), message, kind == "out_of_memory") for message, ranks in said]
    if run.summary.error:
        found.append(Notice("error", [], run.summary.error, is_fatal=True))
    return sorted(found, key=lambda notice: not notice.is_fatal)


def headline(summary: Summary) -> str:
    facts = [printable(summary.status), *counts(summary)]
    if summary.samples_per_second is not None:
        facts.append(f"{summary.samples_per_second:,.1f} samples/s")
    return ", ".join(facts)


def counts(summary: Summary) -> list[str]:
    known = {
        "rank": summary.world_size,
        "step": summary.steps,
        "sync": summary.syncs,
        "sample": summary.samples,
    }
    return [f"{n:,} {unit}{'' if n == 1 else 's'}" for unit, n in known.items() if n is not None]


def caveats(run: RunRecord) -> Iterator[str]:
    """Yield the reasons why the report may be incomplete."""
    present, size = len(run.memory.ranks), run.summary.world_size
    if not present:
        yield "No rank has measured its memory."
        return
    if run.summary.status in _UNFINISHED:
        yield _UNFINISHED[run.summary.status]
    if size and present < size:
        yield f"Only {present:,} of the {size:,} ranks saved figures. Totals leave out the others."


def speed_lines(summary: Summary) -> Iterator[str]:
    if shares := time_shares(summary):
        yield f"Time: {', '.join(f'{share:.1%} {name}' for name, share in shares.items())}."
    if ranks := summary.ranks:
        by_speed = sorted(ranks, key=lambda each: each.samples_per_second)
        shown = ranks if len(ranks) <= _MAX_RANK_SPEEDS else [by_speed[0], by_speed[-1]]
        parts = [
            f"rank {r.rank} has {r.share:.1%} at {number(r.samples_per_second)} samples/s" for r in shown
        ]
        yield f"Shares and speeds{'' if shown is ranks else ', slowest and fastest'}: {', '.join(parts)}."
    if summary.speedup is not None:
        yield f"Speed-up over one device: {summary.speedup:,.2f}x."


def time_shares(summary: Summary) -> dict[str, float]:
    seconds = {name: max(0.0, s) for name, s in asdict(summary.seconds).items()} if summary.seconds else {}
    total = sum(seconds.values())
    return {name: spent / total for name, spent in seconds.items()} if total > 0 else {}


def memory_caption(run: RunRecord) -> str:
    size = run.memory.parameter_bytes
    parameters = "" if size is None else f" The parameters take {format_bytes(size)}."
    return f"Peak memory per rank on {printable(run.memory.device)}, in MiB.{parameters}"


def memory_notes(run: RunRecord) -> Iterator[str]:
    sources = {record.process_source for record in run.memory.ranks}
    yield from (note for source, note in _SOURCES.items() if source in sources)
    if saved := min((record.sharding_saves_bytes or 0 for record in run.memory.ranks), default=0):
        yield f"Against one device, sharding and offload save each rank {format_bytes(saved)} or more."
    if run.memory.baseline:
        yield "The baseline is the same script on one device. Overheads are above it."
    elif sources and not any(finding.kind == "baseline" for finding in run.memory.warnings):
        yield "No baseline was measured. Set memory.baseline=true to compare with one device."


def metric_notes(run: RunRecord) -> Iterator[str]:
    """Yield what the report leaves out of the logged metrics."""
    omitted = run.history.omitted_metrics
    if omitted.count:
        more = omitted.count - len(omitted.names)
        names = ", ".join(map(short_name, omitted.names)) + (f" and {more:,} more" if more > 0 else "")
        yield (
            f"Only metrics.jsonl has {names}. A report leaves out a metric that was never a finite number, "
            f"and any after the first {MAX_METRICS:,} names."
        )


def peak(record: MemoryRecord) -> str | None:
    if record.peak_allocated_bytes is None or (record.peak_phase is None and record.peak_step is None):
        return None
    phase = f" in {printable(record.peak_phase)}" if record.peak_phase else ""
    step = "" if record.peak_step is None else f" at step {record.peak_step:,}"
    return f"Tensors peak at {format_bytes(record.peak_allocated_bytes)} on rank {record.rank},{phase}{step}."


def rank_names(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    return f"rank{'s' if len(ordered) > 1 else ''} {spans(ordered)}"


def spans(ranks: list[int]) -> str:
    """Write `[0, 1, 2, 5]` as `0-2, 5`."""
    present = set(ranks)
    firsts = [rank for rank in ranks if rank - 1 not in present]
    lasts = [rank for rank in ranks if rank + 1 not in present]
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=False))


def mib(count: float | None, *, signed: bool = False) -> str:
    return UNKNOWN if count is None else format(count / MiB, "+z,.1f" if signed else "z,.1f")


def number(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:z.4g}"


def printable(text: str, *, lines: bool = False) -> str:
    """Replace what could act on a terminal or fail to encode: control codes and lone surrogates."""
    if text.isprintable():
        return text
    spaces = {"\n": "\n" if lines else " ", "\t": " "}
    return "".join(letter if letter.isprintable() else spaces.get(letter, "?") for letter in text)


def short_name(text: str) -> str:
    """Cut the middle out of a long name. Paths and modules' names may differ at either end."""
    half = _MAX_NAME_LETTERS // 2
    return printable(text if len(text) <= _MAX_NAME_LETTERS else f"{text[:half]}...{text[-half:]}")
