"""`paceline plan` on a real script, with real trials and a real link."""

import csv
import json

import pytest

import forked_python
from harness.platforms import FORK_SAFE

pytestmark = pytest.mark.slow

SCRIPT = """
import torch, paceline

@paceline.main()
def train(run, cfg):
    model = torch.nn.Linear(512, cfg.width)
    run.attach(model, torch.optim.SGD(model.parameters(), lr=0.01))
    for batch in run.batches(torch.ones(4096, 512)):
        run.step(lambda batch: model(batch).mean(), batch)

train()
"""


def test_a_plan_from_real_measurements(cpu, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    grid = ["+width=256", "data.batch_size=32", "sync=average,diloco", "--world-size=2"]
    (ended,) = cpu(forked_python.run, 1, "-m", "paceline", "plan", "train.py", *grid, timeout_s=120)
    assert ended.returncode == 0, ended.stdout
    assert "torchrun --standalone --nproc-per-node 2 train.py +width=256" in ended.stdout
    assert not (tmp_path / "outputs").exists()

    (saved,) = [json.loads(path.read_text()) for path in tmp_path.glob("plans/train/calibration-*.json")]
    assert (saved["format"], saved["calibration"]["trained_bytes"]) == (1, 513 * 256 * 4)
    assert set(saved["link_seconds"]) == {"auto", "collective"} and saved["busy_step_seconds"]
    with open(tmp_path / "plans/train/plan.csv") as file:
        average, diloco = (int(row["predicted_peak_allocated_bytes"]) for row in csv.DictReader(file))
    assert diloco - average == 513 * 256 * 4


def test_a_sharded_optimizer_is_measured_at_each_world_size(sim, tmp_path):
    (tmp_path / "train.py").write_text(
        SCRIPT.replace("width)", "width).to(run.device)").replace("lr=0.01", "momentum=0.9, fused=True")
    )
    grid = [
        "+width=16384",
        "memory.shard=optimizer",
        "sync=gradient,average",
        "sync.check_finite=false",
        "--world-size=2,4",
    ]
    options = {"env": {"GPUSIM_DEVICES": 1} | FORK_SAFE, "timeout_s": 180, "values": False}
    (ended,) = sim(forked_python.run, 1, "-m", "paceline", "plan", "train.py", *grid, **options)
    assert ended.returncode == 0, ended.stdout
    with open(tmp_path / "plans/train/plan.csv") as file:
        two, four = (int(row["predicted_peak_allocated_bytes"]) for row in csv.DictReader(file))
    assert two - four == pytest.approx(512 * 16384 * 4 / 4, rel=0.02)
