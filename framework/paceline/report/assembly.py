"""Builds a run's whole record from the ranks' snapshots, or reads it from the run's folder.

The findings that need several ranks, or the baseline, are made here too.
"""

import bisect
import itertools
import statistics
from collections.abc import Container
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

from paceline.errors import PacelineError
from paceline.records.claim import is_locked
from paceline.records.folder import HISTORY_FILE, LIVE_FOLDER, MEMORY_FILE, SUMMARY_FILE, write_json
from paceline.records.memory import Finding, MemoryRecord, MemoryReport
from paceline.records.schema import read_record
from paceline.records.summary import (
    Compute,
    Curve,
    History,
    OmittedMetrics,
    RankSpeed,
    RankTimeline,
    Seconds,
    Snapshot,
    Summary,
    curve_downsampler,
)
from paceline.settings import MiB, format_bytes, user_path

_THROUGHPUT_SPANS = 48

# Findings ignore smaller differences, which are not worth a user's time.
_MIN_UNUSED_BYTES, _MIN_UNEQUAL_BYTES = 256 * MiB, 32 * MiB
_UNUSED_SHARE, _UNEQUAL_RATIO = 0.25, 1.25
_SLOW_RATIO, _MIN_STEP_S, _MIN_SAVED_S, _MIN_TIMED_STEPS = 1.2, 0.005, 0.1, 6


@dataclass(frozen=True)
class RunRecord:
    """All that a report shows: the contents of summary.json, memory.json and history.json."""

    dir: Path
    summary: Summary
    memory: MemoryReport
    history: History

    def write(self) -> None:
        """Write the three files. The summary comes last, since it marks the run as ended."""
        self.memory.write(self.dir)
        timelines = [*map(vars, self.history.timelines)]
        write_json(
            self.dir / HISTORY_FILE,
            vars(self.history)
            | {"timelines": timelines, "omitted_metrics": vars(self.history.omitted_metrics)},
            compact=True,
        )
        write_json(self.dir / SUMMARY_FILE, asdict(self.summary))


def load_run(run_dir: Path) -> RunRecord:
    """Read a run that has ended, is still going, or was killed. A bad file raises PacelineError."""
    run_dir = user_path(run_dir)
    if not run_dir.is_dir():
        raise PacelineError(f"{run_dir} is not a folder. Give a run's folder, such as outputs/NAME.")
    has_summary, has_memory = (run_dir / SUMMARY_FILE).exists(), (run_dir / MEMORY_FILE).exists()
    summary = read_record(Summary, run_dir / SUMMARY_FILE) if has_summary else None
    if not (has_memory and has_summary) and (snapshots := read_snapshots(run_dir)):
        unfinished = Summary("running" if is_locked(run_dir) else "killed")
        return assemble(run_dir, snapshots, (summary or unfinished).status, (summary or unfinished).error)
    if not has_memory and (summary or (run_dir / "rank0.log").exists()):
        # The run failed, or is still starting, before any rank has measured anything.
        summary = summary or Summary("running" if is_locked(run_dir) else "killed")
        return RunRecord(run_dir, summary, MemoryReport("unknown", None, None, [], []), History())
    memory, has_history = MemoryReport.read(run_dir), (run_dir / HISTORY_FILE).exists()
    history = read_record(History, run_dir / HISTORY_FILE) if has_history else History()
    return RunRecord(run_dir, summary or Summary("status unknown"), memory, history)


def read_snapshots(run_dir: Path) -> list[Snapshot]:
    """Read what the ranks last saved in live/."""
    return [read_record(Snapshot, path) for path in sorted((run_dir / LIVE_FOLDER).glob("rank*.json"))]


def assemble(run_dir: Path, snapshots: list[Snapshot], status: str, error: str | None = None) -> RunRecord:
    """Combine the ranks' snapshots into one record."""
    snapshots = sorted(snapshots, key=lambda snapshot: snapshot.memory.rank)
    first = snapshots[0]
    baseline = first.baseline.memory if first.baseline else None
    records = [snapshot.memory for snapshot in snapshots]
    findings = [finding for snapshot in snapshots for finding in snapshot.findings]
    findings += _cross_rank_findings(records, baseline, has_failed=status == "failed")
    findings += filter(None, [_slow_rank(snapshots)])
    findings.sort(key=lambda finding: finding.kind != "out_of_memory")
    parameter_bytes = next((s.parameter_bytes for s in snapshots if s.parameter_bytes is not None), None)
    names = dict.fromkeys(name for snapshot in snapshots for name in snapshot.curves)
    curves = {name: [s.curves[name] for s in snapshots if name in s.curves] for name in names}
    history = History(
        [RankTimeline(snapshot.memory.rank, snapshot.timeline) for snapshot in snapshots],
        {name: _mean_curve(own) for name, own in curves.items()},
        {name: sum(curve.latest / len(own) for curve in own) for name, own in curves.items()},
        _throughput([snapshot.pace.progress for snapshot in snapshots]),
        _omitted([snapshot.omitted_metrics for snapshot in snapshots], curves),
    )
    memory = MemoryReport.of(first.device, parameter_bytes, baseline, records, findings)
    return RunRecord(run_dir, _summary(snapshots, status, error), memory, history)


def _summary(snapshots: list[Snapshot], status: str, error: str | None) -> Summary:
    first, paces = snapshots[0], [snapshot.pace for snapshot in snapshots]
    samples = sum(pace.samples for pace in paces)
    steady = _rate(sum(pace.steady_samples for pace in paces), max(pace.steady_seconds for pace in paces))
    alone = first.baseline.samples_per_second if first.baseline else None
    times = [astuple(pace.seconds) for pace in paces if pace.seconds]
    return Summary(
        status=status,
        world_size=first.world_size,
        steps=max(snapshot.steps for snapshot in snapshots),
        samples=samples,
        syncs=max(snapshot.syncs for snapshot in snapshots),
        sync_every=first.sync_every,
        batch_size=first.batch_size,
        micro_batch_size=first.micro_batch_size,
        trials=first.trials,
        samples_per_second=_rate(samples, max(pace.pass_seconds for pace in paces)),
        steady_samples_per_second=steady,
        baseline_samples_per_second=alone,
        speedup=steady / alone if steady and alone and len(snapshots) == first.world_size else None,
        seconds=Seconds(*map(statistics.fmean, zip(*times, strict=True))) if times else None,
        ranks=_speeds(snapshots),
        best_score=first.best_score,
        best_step=first.best_step,
        error=error,
    )


def _computes(snapshots: list[Snapshot]) -> list[Compute]:
    """Return every rank's times, or none unless there are several ranks and all have been timed."""
    found = [
        each.compute for each in snapshots if each.compute and each.compute.median > 0 < each.compute.examples
    ]
    return found if len(found) == snapshots[0].world_size > 1 else []


def _speeds(snapshots: list[Snapshot]) -> list[RankSpeed]:
    total = sum(each.examples for each in _computes(snapshots))
    return [
        RankSpeed(rank, each.examples / total, each.examples / each.median)
        for rank, each in enumerate(_computes(snapshots))
    ]


def _slow_rank(snapshots: list[Snapshot]) -> Finding | None:
    computes, first = _computes(snapshots), snapshots[0]
    if not (computes and first.could_balance) or min(each.steps for each in computes) < _MIN_TIMED_STEPS:
        return None
    fast, *_, slow = sorted(range(len(computes)), key=lambda rank: computes[rank].median)
    slow_s, level_s = computes[slow].median, statistics.harmonic_mean([each.median for each in computes])
    saved_s = first.steps * (slow_s - level_s)
    if computes[slow].low < max(_SLOW_RATIO * computes[fast].high, _MIN_STEP_S) or saved_s < _MIN_SAVED_S:
        return None
    return Finding(
        "slow_rank",
        slow,
        f"Rank {slow} computes for {1000 * slow_s:,.1f} ms in a step, and rank {fast} for "
        f"{1000 * computes[fast].median:,.1f}, so the others wait for it. sync.balance=auto would save up to "
        f"{saved_s:,.1f} s, or {1 - level_s / slow_s:.0%} of the steps' time, by giving it fewer examples.",
    )


def _omitted(by_rank: list[OmittedMetrics], shown: Container[str]) -> OmittedMetrics:
    """Join what the ranks left out. Past the names that they list, the count is the least that it can be."""
    names = list(dict.fromkeys(name for each in by_rank for name in each.names if name not in shown))
    unlisted = max(each.count - len(each.names) for each in by_rank)
    return OmittedMetrics(len(names) + unlisted, names[: max(len(each.names) for each in by_rank)])


def _rate(samples: int, seconds: float) -> float | None:
    return samples / seconds if samples and seconds > 0 else None


def _mean_curve(curves: list[Curve]) -> list[tuple[int, float]]:
    spans = curve_downsampler()
    for start, steps, total, count in (row for curve in curves for row in curve.sums if row[3] > 0):
        spans.add(start, None, (steps, total, count))
    return sorted((steps // count, total / count) for steps, total, count in spans.values.values())


def _throughput(progress_by_rank: list[list[tuple[float, int]]]) -> list[tuple[float, float]]:
    """Turn each rank's count of samples over time into samples per second over all ranks."""
    series = [[(0.0, 0), *progress] for progress in progress_by_rank if progress]
    if not series or (end_s := max(points[-1][0] for points in series)) <= 0:
        return []
    spans = min(_THROUGHPUT_SPANS, max(map(len, series)) - 1)
    times = [end_s * index / spans for index in range(spans + 1)]
    totals = [(time_s, sum(_samples_at(points, time_s) for points in series)) for time_s in times]
    return [
        (end, (b - a) / (end - start)) for (start, a), (end, b) in itertools.pairwise(totals) if end > start
    ]


def _samples_at(points: list[tuple[float, int]], time_s: float) -> float:
    index = bisect.bisect(points, time_s, key=lambda point: point[0])
    if index == len(points):
        return points[-1][1]
    (start_s, before), (end_s, after) = points[index - 1], points[index]
    return before + (after - before) * (time_s - start_s) / (end_s - start_s) if end_s > start_s else after


def _cross_rank_findings(
    records: list[MemoryRecord], baseline: MemoryRecord | None, has_failed: bool
) -> list[Finding]:
    """Compare the ranks with each other and with the baseline.

    The ranks of a failed run stopped at different points, so their peaks are not compared.
    """
    findings = [_unused_preallocation(record, baseline) for record in records]
    return [finding for finding in [*findings, None if has_failed else _unequal_ranks(records)] if finding]


def _unused_preallocation(record: MemoryRecord, baseline: MemoryRecord | None) -> Finding | None:
    preallocated, allocated = record.preallocated_bytes, record.peak_allocated_bytes
    if preallocated is None or allocated is None:
        return None
    held = record.process_bytes or preallocated
    unused = record.unused_preallocated_bytes() or 0
    if unused < max(_MIN_UNUSED_BYTES, _UNUSED_SHARE * held):
        return None
    alone = baseline.process_bytes if baseline else None
    against = f", {held / alone:.1f} times the baseline's {format_bytes(alone)}" if alone else ""
    return Finding(
        "preallocation",
        record.rank,
        f"The process holds {format_bytes(held)}{against}. {format_bytes(unused)} of that is "
        f"memory.preallocate, which no tensor used: they peaked at {format_bytes(allocated)}. "
        f"To hold less, unset it, or set memory.preallocate={int(1.2 * (held - unused) / MiB)}MiB.",
    )


def _unequal_ranks(records: list[MemoryRecord]) -> Finding | None:
    peaks = sorted(
        (r.peak_allocated_bytes, index) for index, r in enumerate(records) if r.peak_allocated_bytes
    )
    if not peaks or peaks[-1][0] < max(_UNEQUAL_RATIO * peaks[0][0], peaks[0][0] + _MIN_UNEQUAL_BYTES):
        return None
    least, most = records[peaks[0][1]], records[peaks[-1][1]]
    item = max(
        ("parameters", "gradients", "optimizer", "activations", "sync"),
        key=lambda name: (most.items.get(name) or 0) - (least.items.get(name) or 0),
    )
    phase = f", in {most.peak_phase}" if most.peak_phase else ""
    return Finding(
        "unequal_ranks",
        most.rank,
        f"Tensors peak at {format_bytes(peaks[-1][0])} on rank {most.rank}{phase}, but at "
        f"{format_bytes(peaks[0][0])} on rank {least.rank}. Most of the difference is {item}. The fullest "
        "rank limits the batch, so even out the examples' lengths, and move what only that rank keeps "
        "to the CPU.",
    )
