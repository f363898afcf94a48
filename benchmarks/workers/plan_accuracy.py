"""Worker: a script for `paceline plan` to predict, and with `measure`, the same training timed on 2 ranks."""

import csv
import subprocess
import sys
import time
from pathlib import Path

import torch

import models
import paceline
from measuring import hand_back, scratch_run

MODEL, PERIOD, ROUNDS = "large", 10, 5
# The first sync sets up its buffers, and a plan leaves out start-up.
WARM_UP_STEPS = PERIOD
TIMED_STEPS = 2 * PERIOD
RULES = {
    "gradient": paceline.Gradient(),
    "average": paceline.Average(every=PERIOD),
    "diloco": paceline.Diloco(every=PERIOD),
}


def predict(folder: str, link: str | None) -> dict[str, float]:
    """Each rule's samples per second. The first call leaves its calibration in `folder`."""
    grid = [
        "device=cpu",
        f"data.batch_size={models.BATCH}",
        f"sync={','.join(RULES)}",
        f"sync.every={PERIOD}",
    ]
    options = ["--world-size=2", f"--output={folder}", *([f"--link={link}"] if link else [])]
    command = [sys.executable, "-m", "paceline", "plan", __file__, *grid, *options]
    if (ended := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(f"paceline plan failed:\n{ended.stderr}")
    with open(Path(folder, "plan.csv")) as file:
        return {row["sync"]: float(row["predicted_samples_per_second"]) for row in csv.DictReader(file)}


def samples_per_second(run: paceline.Run, steps: int) -> float:
    model = models.build(MODEL)
    run.attach(model, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True))
    examples = run.world_size * models.BATCH * (WARM_UP_STEPS + steps + 1)
    source = torch.utils.data.DataLoader(torch.randint(1000, (examples, models.LENGTH)), models.BATCH)
    started_s = []
    for batch in run.batches(source):
        started_s.append(time.perf_counter())
        run.step(model, batch)
    return run.world_size * models.BATCH * steps / (started_s[-1] - started_s[WARM_UP_STEPS])


def measure() -> None:
    speeds = {}
    for name, rule in RULES.items():
        with scratch_run(device="cpu", sync=rule) as run:
            speeds[name] = samples_per_second(run, TIMED_STEPS)
    hand_back(speeds)


@paceline.main()
def train(run: paceline.Run, cfg: object) -> None:
    samples_per_second(run, steps=1000)


if __name__ == "__main__":
    measure() if sys.argv[1:] == ["measure"] else train()
