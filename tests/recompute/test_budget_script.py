"""memory.budget from the command line: with the batch finder, in the report and in a plan."""

import csv
import math

import pytest

import forked_python
import toy
from forked_trials import run_forked
from paceline.autotune import calibrator

pytestmark = pytest.mark.slow

SCRIPT = """
import torch, paceline
from torch import nn

@paceline.main()
def train(run, cfg):
    layers = [layer for _ in range(12) for layer in (nn.Linear(32, 32), nn.GELU())]
    model = nn.Sequential(*layers).to(run.device)
    run.attach(model, torch.optim.AdamW(model.parameters()))
    for batch in run.batches(torch.ones(1, 1, 1).expand(10**5, cfg.length, 32)):
        run.step(lambda batch: model(batch).square().mean(), batch)

train()
"""


@pytest.fixture(autouse=True)
def script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)


def test_the_finder_gives_the_largest_batch_that_recomputing_allows(cuda, tmp_path):
    settings = ["+length=16384", "memory.budget=1GiB", "sync=none", "stop.max_steps=5"]
    ended = run_forked(cuda, "train.py", *settings, "run_dir=run", "data.batch_size=auto")
    assert ended.returncode == 0, ended.stdout
    summary, (record,) = toy.read(tmp_path, "summary.json"), toy.read(tmp_path, "memory.json")["ranks"]
    assert summary["trials"] <= 3 and record["peak_allocated_bytes"] <= 2**30
    assert record["recomputation"][0]["curve"][0][0] > 2 * 2**30
    assert "recomputing in run.step" in ended.stdout and "chosen" in ended.stdout
    assert "Peak against extra compute in run.step" in (tmp_path / "run/report.html").read_text()

    larger = f"data.batch_size={math.ceil(1.1 * summary['batch_size'])}"
    ended = run_forked(cuda, "train.py", *settings, "run_dir=larger", larger)
    assert ended.returncode and "memory.budget=1GiB cannot be met" in ended.stdout
    assert "SystemExit: BudgetError" in ended.stdout


def test_the_finder_splits_a_batch_to_meet_a_budget_with_no_limit_on_cpu(cpu, tmp_path):
    settings = ["+length=64", "memory.budget=4MiB", "data.batch_size=128", "data.micro_batch_size=auto"]
    ended = run_forked(cpu, "train.py", *settings, "run_dir=run", "stop.max_steps=3")
    assert ended.returncode == 0, ended.stdout
    assert 32 <= toy.read(tmp_path, "summary.json")["micro_batch_size"] < 128
    assert toy.read(tmp_path, "memory.json")["ranks"][0]["peak_allocated_bytes"] <= 4 * 2**20


def test_the_finder_leaves_room_in_a_budget_for_two_ranks_sync(cpu, tmp_path):
    settings = [
        "+length=256",
        "memory.budget=32MiB",
        "data.batch_size=auto",
        "sync=diloco",
        "stop.max_steps=3",
    ]
    ended = run_forked(cpu, "train.py", *settings, "run_dir=run", ranks=2)
    assert ended.returncode == 0, ended.stdout
    assert toy.read(tmp_path, "summary.json")["trials"] <= 3
    for record in toy.read(tmp_path, "memory.json")["ranks"]:
        assert 28 * 2**20 < record["peak_allocated_bytes"] <= 32 * 2**20


def run_with_brief_timings(*arguments):
    calibrator._TIMED_S = 0
    return forked_python.run(*arguments)


def test_a_plan_shows_the_curve_and_what_a_budget_allows(cpu, tmp_path):
    grid = ["+length=32", "memory.budget=4MiB", "data.batch_size=8,64,512", "--world-size=1"]
    (ended,) = cpu(run_with_brief_timings, 1, "-m", "paceline", "plan", "train.py", *grid, timeout_s=240)
    assert ended.returncode == 0 and "recomputing in run.step, batch 512" in " ".join(ended.stdout.split()), (
        ended.stdout
    )
    assert "Memory against extra compute" in (tmp_path / "plans/train/plan.html").read_text()
    with open(tmp_path / "plans/train/plan.csv") as file:
        rows = [
            (int(row["predicted_peak_allocated_bytes"]), row["predicted_fits"])
            for row in csv.DictReader(file)
        ]
    assert rows[0][0] < rows[1][0] == 4 * 2**20 < rows[2][0]
    assert [fits for _, fits in rows] == ["True", "True", "False"]
