"""`run.log_to`: functions, and the real wandb and MLflow, offline and with their telemetry off."""

import json
import struct
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import gpusim
import paceline
import toy

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_CONSOLE": "off",
    "WANDB_DISABLE_GIT": "true",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db",
    "DO_NOT_TRACK": "true",
}


def train(run, steps, pause_s=0.0):
    _, loss_fn = toy.attach(run)
    for batch in run.batches(toy.stream(run.rank, steps)):
        run.step(loss_fn, batch)
        own = torch.full((), 10.0 * run.rank + run.steps, device=run.device)
        run.log({"train/own": own}, name=f"rank {run.rank}")
        if run.rank == 1:
            run.log(rare=1.0)
            time.sleep(pause_s)


def _track(callers, pause_s):
    points, live = [], []
    with toy.new_run(sync=paceline.Average(every=4)) as run:
        if run.rank in callers:
            run.log_to(lambda step, metrics: points.append((step, metrics)))
        train(run, 12, pause_s)
        live = list(points)
        run.log(final=run.rank)
    return points, len(live)


@pytest.mark.parametrize("callers", [(0, 1), (0,)], ids=["all ranks", "rank 0"])
def test_rank_0_gets_each_steps_means_once_and_in_order(cpu, callers):
    (points, live), (others, _) = cpu(_track, 2, callers, 0.12)
    assert [step for step, _ in points] == [*range(13)] and live > 0 and others == []
    for step, metrics in points[:12]:
        assert (metrics["train/own"], metrics["name"], metrics["rare"]) == (5.0 + step, "rank 0", 1.0)
    assert [step for step, metrics in points if "sync_bytes" in metrics] == [4, 8, 12]
    last = points[-1][1]
    assert last["final"] == 0.5 and last["memory/parameters_bytes"] > 0 and last["memory/process_bytes"] > 0


def _track_on_gpus():
    points, waits = [], []
    with toy.new_run(sync=paceline.Average(every=4)) as run:
        run.log_to(lambda step, metrics: points.append((step, metrics)))
        _, loss_fn = toy.attach(run)
        for batch in run.batches(toy.stream(run.rank, 18)):
            run.log(loss=run.step(loss_fn, batch), own=torch.full((), float(run.rank), device=run.device))
            waits.append(gpusim.counters().syncs)
    return points, waits


def test_a_tracker_never_makes_a_step_wait_for_the_gpu(sim):
    (points, waits), _ = sim(_track_on_gpus, 2)
    assert [metrics["own"] for _, metrics in points[:18]] == [0.5] * 18 and waits[6] == waits[-1]
    assert [step for step, metrics in points if "sync_seconds" in metrics] == [4, 8, 12, 16, 18]
    assert points[-1][1]["memory/peak_reserved_bytes"] > 0


@pytest.mark.heavy
def test_a_slow_tracker_and_a_failing_one_cost_a_warning_each(tmp_path, caplog):
    released, steps = threading.Event(), []

    def slow(step, metrics):
        assert released.wait(30)
        time.sleep(0.2)
        steps.append(step)

    def failing(step, metrics):
        raise ConnectionError("no route")

    with toy.new_run(run_dir=tmp_path / "run", device="cpu") as run:
        run.log_to(slow)
        run.log_to(failing)
        train(run, 6)
        assert steps == []
        released.set()
    assert steps == [*range(7)] and toy.read(tmp_path, "summary.json")["status"] == "finished"
    warnings = sorted(record.message for record in caplog.records if record.levelname == "WARNING")
    assert len(warnings) == 2 and "ConnectionError: no route" in warnings[0] and "slow is slow" in warnings[1]


def test_a_stuck_tracker_does_not_keep_the_run_open(tmp_path, caplog):
    released = threading.Event()
    with toy.new_run(run_dir=tmp_path / "run", device="cpu", timeout_s=0.2) as run:
        run.log_to(lambda step, metrics: released.wait(30))
        train(run, 2)
    assert "has not finished in 0.2 s" in caplog.text
    released.set()


def test_a_failed_run_delivers_what_it_has_logged(tmp_path):
    steps = []
    with pytest.raises(KeyError), toy.new_run(run_dir=tmp_path / "run", device="cpu") as run:
        run.log_to(lambda step, metrics: steps.append(step))
        train(run, 3)
        raise KeyError
    assert steps[:3] == [0, 1, 2]


@pytest.mark.parametrize(("target", "words"), [("wanb", "Did you mean wandb"), (3, "Or give a function")])
def test_a_wrong_target_is_named(tmp_path, target, words):
    with (
        toy.new_run(run_dir=tmp_path / "run", device="cpu") as run,
        pytest.raises(paceline.ConfigError, match=words),
    ):
        run.log_to(target)


def _two_attempts(name):
    for steps in (4, 8):
        with toy.new_run(
            sync=paceline.Average(every=2), checkpoint={"every": 100}, stop={"max_steps": steps}
        ) as run:
            run.log_to(name)
            train(run, 8)
    return {"wandb": _read_wandb, "mlflow": _read_mlflow}[name]() if run.rank == 0 else None


def _records_in(path):
    """wandb's file is a LevelDB log: blocks of 32 KiB, with pieces of records behind headers of 7 bytes."""
    data, at, record = path.read_bytes(), 7, b""
    while (at := at + (left if (left := -at % 32768) < 7 else 0)) < len(data):
        length, kind = struct.unpack_from("<4xHB", data, at)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield record
            record = b""


def _read_wandb():
    from wandb.proto.wandb_internal_pb2 import Record

    ids, config, own = set(), {}, []
    for path in sorted(Path("run/wandb").glob("offline-run-*/*.wandb")):
        for record in map(Record.FromString, _records_in(path)):
            ids |= {record.run.run_id} - {""}
            config |= {item.key: json.loads(item.value_json) for item in record.config.update if item.key}
            row = {"".join(item.nested_key) or item.key: item.value_json for item in record.history.item}
            own += [(int(row["_step"]), float(row["train/own"]))] if "train/own" in row else []
    return len(ids), config["sync"]["every"], own


def _read_mlflow():
    import mlflow

    (run,) = (client := mlflow.MlflowClient()).search_runs(["0"])
    assert run.info.status == "FINISHED" and run.data.tags["name"] == "rank 0"
    assert run.data.metrics["sync_bytes"] > 0 and run.data.metrics["memory/parameters_bytes"] > 0
    history = client.get_metric_history(run.info.run_id, "train/own")
    return 1, int(run.data.params["sync.every"]), [(each.step, each.value) for each in history]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_resume_continues_the_tracked_run(cpu, tmp_path, name):
    folders = {f"WANDB_{kind}_DIR": tmp_path / "home" for kind in ("CACHE", "CONFIG", "DATA")}
    found, _ = cpu(partial(_two_attempts, name), 2, env=OFFLINE | folders, timeout_s=200)
    assert found == (1, 2, [(step, 5.0 + step) for step in range(8)])
    assert "tracker" not in (tmp_path / "run/rank0.log").read_text()
