"""Logged numbers reach TensorBoard's own reader, and nothing about TensorBoard can end training."""

import math
import os
import subprocess
import sys
import time
from functools import partial

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import paceline
import resuming
from paceline.records.metrics import BURST_POINTS, POINTS_PER_SECOND, MetricsWriter, Row


def read_events(run_dir, rank=0):
    reader = EventAccumulator(str(run_dir / "tensorboard" / f"rank{rank}"), {"scalars": 0}).Reload()
    return {tag: reader.Scalars(tag) for tag in reader.Tags()["scalars"]}


def read_points(run_dir, rank=0):
    events = read_events(run_dir, rank)
    return {tag: [(event.step, event.value) for event in series] for tag, series in events.items()}


def write_in_batches(run_dir, rows):
    writer = MetricsWriter(run_dir, 0)
    for start in range(0, len(rows), 500):
        writer.write(rows[start : start + 500])


def lines_of_metrics(run_dir):
    return len((run_dir / "metrics.jsonl").read_text().splitlines())


def train():
    with paceline.Run(paceline.Config(run_dir="run")) as run:
        model = torch.nn.Linear(2, 2)
        run.attach(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for batch in run.batches(iter([torch.ones(1, 2)] * 3)):
            run.step(lambda batch: model(batch).sum(), batch)
            run.log(score=torch.tensor(10.0 * run.rank + run.steps))


def test_each_rank_of_a_run_has_its_own_events(cpu, tmp_path):
    cpu(train, 2)
    for rank in range(2):
        values = [value for _, value in read_points(tmp_path / "run", rank)["score"]]
        assert values == [10 * rank + step for step in range(3)]


def test_numbers_of_every_kind_are_written_and_nothing_else(tmp_path):
    numbers = {"a/b": 0.5, "flag": True, "step": 7, "huge": -(10**400), "wide": 1e300, "é\udc80": 1}
    before = time.time()
    write_in_batches(
        tmp_path, [Row(3, 1.0, numbers | {"text": "x", "no": None}), Row(4, 3.0, {"n": math.nan})]
    )
    events, points = read_events(tmp_path), read_points(tmp_path)
    assert math.isnan(points.pop("n")[0][1])
    expected = {"a/b": 0.5, "flag": 1, "step": 7, "huge": -math.inf, "wide": math.inf, "é?": 1}
    assert points == {name: [(3, value)] for name, value in expected.items()}
    assert events["n"][0].wall_time - events["flag"][0].wall_time == pytest.approx(2)
    assert events["n"][0].wall_time == pytest.approx(before, rel=1e-4)


def test_an_ordinary_run_loses_no_point(tmp_path):
    write_in_batches(tmp_path, [Row(step, step * 0.02, {"loss": step}) for step in range(3000)])
    assert read_points(tmp_path) == {"loss": [(step, step) for step in range(3000)]}


def test_a_fast_loop_is_thinned_by_name_and_keeps_its_start_and_end(tmp_path):
    rows = [Row(step, step / 5000, {"loss": step}) for step in range(20_000)]
    for row in rows[::77]:
        row.values["rare"] = 1.0
    write_in_batches(tmp_path, rows)
    steps = {name: [step for step, _ in points] for name, points in read_points(tmp_path).items()}
    assert steps["rare"] == list(range(0, 20_000, 77))
    assert steps["loss"][:BURST_POINTS] == list(range(BURST_POINTS))
    assert steps["loss"][-1] == 19_999
    assert len(steps["loss"]) == pytest.approx(BURST_POINTS + 4 * POINTS_PER_SECOND, abs=50)
    assert lines_of_metrics(tmp_path) == 20_000


@pytest.mark.parametrize("bare_folder", [False, True])
def test_without_tensorboard_nothing_happens(tmp_path, monkeypatch, caplog, bare_folder):
    if bare_folder:
        (tmp_path / "path" / "tensorboard").mkdir(parents=True)
        monkeypatch.delitem(sys.modules, "tensorboard")
        monkeypatch.setattr(sys, "path", [str(tmp_path / "path")])
    else:
        monkeypatch.setitem(sys.modules, "tensorboard", None)
    write_in_batches(tmp_path, [Row(0, 0.0, {"loss": 1.0})])
    assert (lines_of_metrics(tmp_path), caplog.messages) == (1, [])
    assert not (tmp_path / "tensorboard").exists()


@pytest.mark.parametrize("fault", ["import", "folder"])
def test_a_failure_warns_once_and_loses_no_metric(tmp_path, monkeypatch, caplog, fault):
    if fault == "import":
        monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    else:
        (tmp_path / "tensorboard").write_text("a file")
    write_in_batches(tmp_path, [Row(step, 0.0, {"loss": 1.0}) for step in range(1500)])
    assert lines_of_metrics(tmp_path) == 1500
    assert ["goes on without TensorBoard" in message for message in caplog.messages] == [True]


IMPORTS = """
import pathlib, sys, threading
import paceline.cli.commands
from paceline.records.metrics import MetricsWriter, Row
print("tensorboard" in sys.modules)
MetricsWriter(pathlib.Path(), 0).write([Row(0, 0.0, {"loss": 1.0})])
print("tensorflow" in sys.modules, threading.active_count())
"""


@pytest.mark.process
def test_only_a_writer_imports_it_and_with_no_thread_or_tensorflow(tmp_path):
    (tmp_path / "tensorflow.py").touch()
    output = subprocess.check_output([sys.executable, "-c", IMPORTS], cwd=tmp_path, text=True)
    assert output.split() == ["False", "False", "1"]
    assert read_points(tmp_path) == {"loss": [(0, 1.0)]}


def crash_once(run):
    assert run.steps < 7 or os.path.exists("mended")


def test_a_resumed_run_has_each_point_once(cpu, tmp_path):
    script = partial(resuming.training, in_step=crash_once, epochs=1)
    cpu.outcomes(resuming.outcome_of, 1, script, checkpoint=resuming.every(4))
    assert len(read_points(tmp_path / "run")["loss"]) == 7
    (tmp_path / "mended").touch()
    cpu(resuming.outcome_of, 1, script)
    assert [step for step, _ in read_points(tmp_path / "run")["loss"]] == list(range(10))
