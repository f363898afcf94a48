"""@paceline.main: Hydra's command line, real torchrun launches, the baseline and the demo."""

import os
import re
import signal
import socket
import textwrap
import threading
import time
from pathlib import Path

import psutil
import pytest
import yaml

import forked_python
import forked_trials
import toy
from toy import run_as_main

ROOT = Path(__file__).parents[2]
MiB = 2**20

SCRIPT = """
import logging, os, pathlib, sys, time
import torch
import paceline

time.sleep(float(os.environ.get("SKEW_S", 0)) * int(os.environ.get("RANK", 0)))

@paceline.main(%s)
def train(run, cfg):
    logging.getLogger("mine").info("hello from rank %%d", run.rank)
    logging.getLogger("httpx").info("HTTP Request")
    if run.is_trial and "in_trial" in cfg:
        assert run.world_size == 1 and not torch.distributed.is_initialized()
        pathlib.Path("trial.pid").write_text(str(os.getpid()))
        time.sleep(60) if cfg.in_trial == "hang" else 1 / 0
    model = torch.nn.Sequential(torch.nn.Linear(1024, 2048), torch.nn.Linear(2048, 1024)).to(run.device)
    run.attach(model, torch.optim.AdamW(model.parameters(), cfg.lr if "lr" in cfg.keys() else 1e-3))
    for batch in run.batches(torch.zeros(10 * run.batch_size, 1024)):
        run.log(loss=run.step(lambda batch: model(batch).sum(), batch))
        if cfg.get("crash") and run.rank == 1 and run.steps == 2:
            raise ZeroDivisionError("rank 1 slipped")
    with open("after-the-loop", "a") as file:
        file.write("x")

if __name__ == "__main__":
    train()
"""


@pytest.fixture
def script(tmp_path):
    def write(own_config=None):
        if own_config:
            (tmp_path / "conf").mkdir(exist_ok=True)
            (tmp_path / "conf/mine.yaml").write_text(textwrap.dedent(own_config))
        (tmp_path / "train.py").write_text(SCRIPT % ('"conf", "mine"' if own_config else ""))
        return tmp_path / "train.py"

    return write


def test_a_users_config_adds_keys_and_overrides_reach_the_run(cpu, tmp_path, script):
    path = script(
        """
        defaults: [paceline, _self_]
        period: 3
        sync: {every: "${period}"}
        data: {path: "???", batch_size: 2}
        """
    )
    cpu(run_as_main, 2, path, "run_dir=run", "period=2", "--local-rank=0", "--local_rank", "0")
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (config["period"], config["sync"]["every"], config["data"]["batch_size"]) == (2, 2, 2)
    assert toy.read(tmp_path, "summary.json")["syncs"] == 3


@pytest.mark.parametrize(
    ("own_config", "override", "message"),
    [
        (None, "sync.evry=2", "sync.evry is not a key of this sync rule. Did you mean sync.every?"),
        (None, "memory.limt=0.5", "Did you mean memory.limit?"),
        (None, "lr=0.1", "To add a key of your own, write +lr="),
        (None, "+memory.budgie=1", "memory.budgie is not a key"),
        (None, "sync=avrage", "sync=avrage is not a rule. Did you mean average?"),
        (None, "sync.every=0", "sync.every=0 is not allowed"),
        (None, "sync.every=abc", "sync.every=abc is not allowed"),
        (None, "sync.every=1,2", "Ambiguous value"),
        (None, "seed=${nowhere}", "nowhere"),
        (None, "--multirun", "--multirun hydra/launcher=torchrun"),
        ("lr: 1", "lr=2", "defaults: [paceline, _self_]"),
        ("defaults: [paceline, _self_]\nsync: none", "seed=1", "override sync: none"),
        ("lr: [1", "lr=2", "mine.yaml"),
        ("defaults: [paceline, _self_]\nlr: ???", "device=cpu", "lr has no value. Give one, as in lr="),
    ],
)
def test_a_bad_config_is_one_message_with_no_traceback(cpu, script, own_config, override, message):
    outcomes = cpu.outcomes(run_as_main, 2, script(own_config), override)
    toy.assert_all_fail(outcomes, "SystemExit: ConfigError: ", message)


def test_ranks_that_start_apart_share_one_folder_with_a_log_each(cpu, tmp_path, script):
    first, second = cpu.outcomes(run_as_main, 2, script(), env={"SKEW_S": 1.1})
    assert first.exit_code == second.exit_code == 0
    assert "hello" in first.output and "HTTP" not in first.output and "hello" not in second.output
    assert {path.name for path in tmp_path.iterdir()} == {"train.py", "outputs", "after-the-loop"}
    (folder,) = (tmp_path / "outputs").iterdir()
    names = {"config.yaml", "metrics.jsonl", "summary.json", "memory.json", "model.safetensors"}
    assert names <= {path.name for path in folder.iterdir()}
    for rank in range(2):
        assert re.findall(r"hello from rank (\d)", (folder / f"rank{rank}.log").read_text()) == [str(rank)]


def test_under_slurm_the_job_names_the_folder(cpu, tmp_path, script):
    cpu(run_as_main, 1, script(), env={"SLURM_JOB_ID": 42})
    assert (tmp_path / "outputs/slurm-42/summary.json").exists()


def torchrun(cpu, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    return cpu(
        forked_python.run, 1, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, *arguments
    )[0]


@pytest.mark.slow
def test_torchruns_summary_shows_the_first_traceback(cpu, script):
    ended = torchrun(cpu, script(), "+crash=true", "sync.every=3")
    assert ended.returncode != 0
    root_cause = ended.stdout.partition("Root Cause")[2]
    assert "in train" in root_cause and "ZeroDivisionError: rank 1 slipped" in root_cause


def test_torchruns_summary_shows_a_bad_settings_message(cpu, script):
    ended = torchrun(cpu, script(), "sync.every=0")
    assert ended.returncode != 0
    assert "ConfigError: sync.every=0 is not allowed" in ended.stdout.partition("Root Cause")[2]
    assert "framework" not in ended.stdout


def _check_report(tmp_path, outcomes, device):
    assert [outcome.exit_code for outcome in outcomes] == [0, 0], outcomes
    assert "baseline" in outcomes[0].output and "rank 1" in outcomes[0].output
    assert (tmp_path / "after-the-loop").read_text() == "xx"
    report = toy.read(tmp_path, "memory.json")
    size = 4 * (2 * 1024 * 2048 + 2048 + 1024)
    assert (report["format"], report["device"], report["parameter_bytes"]) == (1, device, size)
    baseline = report["baseline"]
    assert baseline["items"]["sync"] == baseline["items"]["communicator"] == 0
    for record in (baseline, *report["ranks"]):
        assert sum(record["items"].values()) == record["process_bytes"]
        assert record["items"]["parameters"] == record["items"]["gradients"] == size
        assert record["items"]["optimizer"] == pytest.approx(2 * size, abs=1024)
    for record in report["ranks"]:
        assert (
            record["overhead_allocated_bytes"]
            == record["peak_allocated_bytes"] - baseline["peak_allocated_bytes"]
        )
        assert 0 < record["overhead_allocated_bytes"] <= 8 * MiB
    assert len([row for row in toy.read(tmp_path, "metrics.jsonl") if "loss" in row]) == 10
    return report


@pytest.mark.slow
def test_each_cpu_rank_is_reported_against_the_baseline(cpu, tmp_path, script):
    overrides = ["run_dir=run", "sync.every=2", "memory.baseline=true"]
    outcomes = cpu.outcomes(forked_trials.run_as_main, 2, script(), *overrides, timeout_s=120)
    _check_report(tmp_path, outcomes, "cpu")


@pytest.mark.slow
def test_each_gpu_is_reported_against_a_baseline_with_no_preallocation(cuda, tmp_path, script):
    overrides = ["sync.every=2", "sync.check_finite=false", "memory.baseline=true", "memory.preallocate=3GiB"]
    if not cuda.has_devices_for(2):
        pytest.skip("needs a GPU for each rank")
    outcomes = cuda.outcomes(
        forked_trials.run_as_main, 2, script(), "run_dir=run", *overrides, values=False, timeout_s=120
    )
    report = _check_report(tmp_path, outcomes, "cuda")
    assert report["baseline"]["process_bytes"] < 2048 * MiB < report["ranks"][1]["process_bytes"]


@pytest.mark.slow
def test_a_failed_baseline_is_reported_and_training_goes_on(cpu, tmp_path, script):
    cpu(forked_trials.run_as_main, 1, script(), "run_dir=run", "memory.baseline=true", "+in_trial=fail")
    report = toy.read(tmp_path, "memory.json")
    assert report["baseline"] is report["ranks"][0]["overhead_allocated_bytes"] is None
    assert "ZeroDivisionError" in report["warnings"][0]["message"]


@pytest.mark.slow
def test_each_job_of_a_sweep_gets_its_own_folder_and_baseline(cpu, tmp_path, script):
    overrides = ["hydra.mode=MULTIRUN", "data.batch_size=1,1024", "memory.baseline=true", "stop.max_steps=3"]
    cpu(forked_trials.run_as_main, 1, script(), *overrides, timeout_s=120)
    reports = [toy.read(folder, "memory.json", ".") for folder in (tmp_path / "outputs").iterdir()]
    assert [report["ranks"][0]["overhead_allocated_bytes"] for report in reports] == [
        pytest.approx(0, abs=MiB)
    ] * 2


def die_once_the_trial_has_begun(path):
    def watch():
        while not (Path("trial.pid").exists() and Path("trial.pid").read_text()):
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    run_as_main(path, "memory.baseline=true", "+in_trial=hang")


@pytest.mark.slow
def test_a_trial_does_not_outlive_its_parent(cpu, tmp_path, script):
    (parent,) = cpu.outcomes(
        die_once_the_trial_has_begun, 1, script(), env={"TMPDIR": tmp_path}, timeout_s=90
    )
    assert parent.exit_code == -signal.SIGKILL
    trial = int((tmp_path / "trial.pid").read_text())
    deadline = time.monotonic() + 10
    while psutil.pid_exists(trial) and psutil.Process(trial).status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_the_demos_held_out_loss_falls(cpu, tmp_path):
    overrides = ["run_dir=run", "epochs=2", "data.examples=1200", "memory.baseline=false"]
    outcomes = cpu.outcomes(run_as_main, 2, ROOT / "examples/train_bytes.py", *overrides)
    assert [outcome.exit_code for outcome in outcomes] == [0, 0], outcomes[0].traceback
    first, second = map(float, re.findall(r"valid_loss ([\d.]+)", outcomes[0].output))
    assert second < first < 4
    assert "epoch 2/2 [####################] 36/36" in outcomes[0].output


ACCUMULATING = """
import os, torch, paceline
os.chdir("conf")

@paceline.main()
def train(run, cfg):
    model = torch.nn.Linear(2048, 1024)
    run.attach(model, optimizer := torch.optim.Adam(model.parameters()))
    for batch in run.batches(torch.zeros(30 * run.batch_size, 2048)):
        model(batch).sum().backward()
        if run.steps % 8 == 7:
            optimizer.step()

train()
"""


@pytest.mark.slow
def test_the_baseline_waits_for_optimizer_steps_in_a_script_that_changes_folder(cpu, tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "train.py").write_text(ACCUMULATING)
    ended = cpu.script("train.py", "run_dir=run", "memory.baseline=true")
    assert ended.returncode == 0, ended.stdout
    report = toy.read(tmp_path, "memory.json", "conf/run")
    assert report["baseline"]["peak_allocated_bytes"] > 4 * report["parameter_bytes"]
    assert report["ranks"][0]["overhead_allocated_bytes"] == pytest.approx(0, abs=MiB)


LSTM_RUNS = [
    *(("train_lstm.py", f"--config-name={path.stem}") for path in sorted(ROOT.glob("configs/lstm*.yaml"))),
    ("own_rule.py", "sync=outer_adam"),
]


@pytest.mark.parametrize(("example", "choice"), LSTM_RUNS)
@pytest.mark.slow
def test_the_lstm_learns_under_each_rule(cpu, tmp_path, example, choice):
    overrides = ["run_dir=run", "epochs=2", "data.examples=3400", "model.width=32", "memory.baseline=false"]
    outcomes = cpu.outcomes(run_as_main, 2, ROOT / "examples" / example, choice, *overrides)
    assert [outcome.exit_code for outcome in outcomes] == [0, 0], outcomes[0].traceback
    first, second = map(float, re.findall(r"valid_loss ([\d.]+)", outcomes[0].output))
    assert second < min(first, 4)
    rule = yaml.safe_load((tmp_path / "run/config.yaml").read_text())["sync"]["name"]
    assert choice.endswith(rule) or (choice, rule) == ("--config-name=lstm", "average")
    assert toy.read(tmp_path, "summary.json")["batch_size"] == 80
