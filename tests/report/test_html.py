"""report.html as a file. test_html_browser.py looks at it as a page."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import sample_runs
from paceline.errors import PacelineError
from paceline.records.memory import Finding, MemoryRecord
from paceline.records.summary import Reading, Snapshot
from paceline.report.charts import HALF, Series, line_chart
from paceline.report.html import rank_timelines, write_html
from paceline.settings import MiB


def test_ranks_can_write_the_page_at_once(tmp_path):
    run = sample_runs.healthy(tmp_path)
    alone = write_html(run).read_bytes()
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: write_html(run).read_bytes(), range(4))) == {alone}
    assert not list(tmp_path.glob(".*"))


def test_a_page_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(PacelineError, match=r"Cannot write .*absent/report\.html"):
        write_html(replace(sample_runs.healthy(tmp_path), dir=tmp_path / "absent"))


@pytest.mark.parametrize("world", [1, 16])
def test_unknown_figures_are_not_drawn(tmp_path, world):
    nothing = [Reading(0, "setup", None, None, None)]
    snapshots = [Snapshot("cuda", world, MemoryRecord(rank), timeline=nothing) for rank in range(world)]
    page = write_html(sample_runs.written(tmp_path, snapshots)).read_text()
    assert "<b>unknown</b>" in page and "Process memory is unknown" in page
    assert "<figure" not in page and not re.search(r"None(?!\.)", page)


def test_a_cpu_timeline_draws_process_memory_by_phase(tmp_path):
    readings = [Reading(step, "forward", MiB if step < 3 else None, None, 90 * MiB) for step in range(20)]
    run = sample_runs.written(tmp_path, [Snapshot("cpu", 1, MemoryRecord(0), timeline=readings)])
    [timeline] = rank_timelines(run)
    totals, phases = timeline.charts
    assert list(totals.legend) == ["process", "allocated"]
    assert phases.title == "Process memory by phase"
    assert [row.cells for row in timeline.phases.rows] == [["process", "90.0"], ["allocated", "1.0"]]


def test_of_many_ranks_the_one_that_ran_out_has_the_first_timeline(tmp_path):
    snapshots = [sample_runs.snapshot(rank, 12) for rank in range(12)]
    snapshots[5] = replace(snapshots[5], findings=[Finding("out_of_memory", 5, "It ran out.")])
    first, *others = rank_timelines(sample_runs.written(tmp_path, snapshots, "failed"))
    assert (first.rank, first.remark, len(others)) == (5, "out of memory", 3)


@pytest.mark.parametrize(
    "values",
    [
        [0.0],
        [-3.0, -3.0],
        [1e-9, 3e-9],
        [5e-324, 0.0],
        [1.0, 1.0 + 1e-15],
        [1000.01, 1000.02],
        [-1e299, 1e299],
        [1.0, math.nan, math.inf, 1.7e308, 2.0],
    ],
    ids=str,
)
def test_any_curve_stays_inside_its_chart_with_distinct_ticks(values):
    chart = line_chart("loss", [Series("", "line", list(enumerate(values)))])
    [trace] = chart.traces
    assert trace.dots
    for x, y in trace.dots:
        assert HALF.left <= round(x) <= HALF.right and HALF.top <= round(y) <= HALF.bottom
    for ticks in (chart.x_ticks, chart.y_ticks):
        assert 2 <= len({tick.label for tick in ticks}) == len(ticks) <= 8
