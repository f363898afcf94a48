"""One run's whole record: put together from the ranks' snapshots, or read from its folder."""

import bisect
import itertools
import statistics
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

from paceline.errors import PacelineError
from paceline.records.claim import is_claimed
from paceline.records.files import write_json
from paceline.records.folder import HISTORY_FILE, LIVE_FOLDER, MEMORY_FILE, SUMMARY_FILE
from paceline.records.history import Downsampler, History, Timeline
from paceline.records.memory import MemoryReport
from paceline.records.schema import read_record
from paceline.records.snapshot import Curve, Snapshot
from paceline.records.summary import Seconds, Summary
from paceline.report.comparisons import compare_ranks
from paceline.settings import user_path

CURVE_SPANS, _THROUGHPUT_SPANS = 128, 48


@dataclass(frozen=True)
class RunRecord:
    dir: Path
    summary: Summary
    memory: MemoryReport
    history: History

    def write(self) -> None:
        """The summary comes last, since it marks the run as ended."""
        self.memory.write(self.dir)
        write_json(
            self.dir / HISTORY_FILE,
            vars(self.history) | {"timelines": [*map(vars, self.history.timelines)]},
            compact=True,
        )
        write_json(self.dir / SUMMARY_FILE, asdict(self.summary))


def load_run(run_dir: Path) -> RunRecord:
    """A run that has ended, is still going, or was killed. A damaged or foreign file raises PacelineError."""
    run_dir = user_path(run_dir)
    if not run_dir.is_dir():
        raise PacelineError(f"{run_dir} is not a folder. Give a run's folder, such as outputs/NAME.")
    has_summary, has_memory = (run_dir / SUMMARY_FILE).exists(), (run_dir / MEMORY_FILE).exists()
    summary = read_record(Summary, run_dir / SUMMARY_FILE) if has_summary else None
    if not (has_memory and has_summary) and (snapshots := read_snapshots(run_dir)):
        unended = Summary("running" if is_claimed(run_dir) else "killed")
        return assemble(run_dir, snapshots, (summary or unended).status, (summary or unended).error)
    if not has_memory and (summary or (run_dir / "rank0.log").exists()):
        # The run failed, or is still starting, before any rank has measured anything.
        summary = summary or Summary("running" if is_claimed(run_dir) else "killed")
        return RunRecord(run_dir, summary, MemoryReport("unknown", None, None, [], []), History())
    memory, has_history = MemoryReport.read(run_dir), (run_dir / HISTORY_FILE).exists()
    history = read_record(History, run_dir / HISTORY_FILE) if has_history else History()
    return RunRecord(run_dir, summary or Summary("status unknown"), memory, history)


def read_snapshots(run_dir: Path) -> list[Snapshot]:
    return [read_record(Snapshot, path) for path in sorted((run_dir / LIVE_FOLDER).glob("rank*.json"))]


def assemble(run_dir: Path, snapshots: list[Snapshot], status: str, error: str | None = None) -> RunRecord:
    snapshots = sorted(snapshots, key=lambda snapshot: snapshot.memory.rank)
    first = snapshots[0]
    baseline = first.baseline.memory if first.baseline else None
    records = [snapshot.memory for snapshot in snapshots]
    findings = [finding for snapshot in snapshots for finding in snapshot.findings]
    findings += compare_ranks(records, baseline, has_failed=status == "failed")
    findings.sort(key=lambda finding: finding.kind != "out_of_memory")
    parameter_bytes = next((s.parameter_bytes for s in snapshots if s.parameter_bytes is not None), None)
    names = dict.fromkeys(name for snapshot in snapshots for name in snapshot.curves)
    curves = {name: [s.curves[name] for s in snapshots if name in s.curves] for name in names}
    history = History(
        [Timeline(snapshot.memory.rank, snapshot.timeline) for snapshot in snapshots],
        {name: _mean_curve(own) for name, own in curves.items()},
        {name: sum(curve.latest / len(own) for curve in own) for name, own in curves.items()},
        _throughput([snapshot.pace.progress for snapshot in snapshots]),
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
        best_score=first.best_score,
        best_step=first.best_step,
        error=error,
    )


def _rate(samples: int, seconds: float) -> float | None:
    return samples / seconds if samples and seconds > 0 else None


def add_sums(one: tuple[int, float, int], other: tuple[int, float, int]) -> tuple[int, float, int]:
    return one[0] + other[0], one[1] + other[1], one[2] + other[2]


def _mean_curve(curves: list[Curve]) -> list[tuple[int, float]]:
    spans = Downsampler[None, tuple[int, float, int]](CURVE_SPANS, add_sums)
    for start, steps, total, count in (row for curve in curves for row in curve.sums if row[3] > 0):
        spans.add(start, None, (steps, total, count))
    return sorted((steps // count, total / count) for steps, total, count in spans.values.values())


def _throughput(progress_by_rank: list[list[tuple[float, int]]]) -> list[tuple[float, float]]:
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
