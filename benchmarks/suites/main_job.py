"""The suite that runs the examples as users do: under torchrun, over NCCL, with real values.

With fewer than two GPUs they run on the simulated device, and so are cut to a size that it can compute.
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchlib import sample_data
from benchlib.launching import ROOT, SIMULATOR_WITH_VALUES
from benchlib.measuring import metrics_in
from benchlib.tables import print_rows

RULES, PRECISIONS = ("average", "gradient", "slow_link"), ("fp32", "bf16")
JOBS = {
    "GPT-2": ["finetune_gpt2.py", "model=tiny", "data.path=text.txt", "lr=0.02"],
    "ResNet": [
        *("train_resnet.py", "data.path=photos", "data.size=32", "data.batch_size=8", "data.num_workers=1"),
        *("epochs=2", "lr=0.002"),
    ],
}
# The later steps' mean loss may differ by this share of the first step's from that of CPU ranks in fp32.
TOLERANCE = 0.15


def losses_of(folder: Path, name: str, job: list[str], under: list[str]) -> tuple[float, float]:
    """Run the job on 2 ranks, and return rank 0's first loss and the mean of its later half."""
    script, *overrides = job
    torchrun = [sys.executable, "-m", "paceline.loopback", "--nproc-per-node=2"]
    command = [*under, *torchrun, ROOT / "examples" / script, *overrides, f"run_dir={name}"]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    ended = subprocess.run(list(map(str, command)), cwd=folder, env=env, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(f"{name} failed:\n{ended.stdout}{ended.stderr}")
    if ("transport: nccl" in (folder / name / "rank0.log").read_text()) == ("device=cpu" in job):
        sys.exit(f"{name} ran on the wrong transport.")
    losses = [row["loss"] for row in metrics_in(folder / name) if "loss" in row and row["rank"] == 0]
    return losses[0], statistics.mean(losses[len(losses) // 2 :])


def main_job() -> None:
    """Check that each example's loss over NCCL ends near its loss on CPU ranks."""
    is_real = torch.cuda.device_count() > 1
    under, rows = [] if is_real else SIMULATOR_WITH_VALUES, {}
    with tempfile.TemporaryDirectory() as name:
        sample_data.write_text((folder := Path(name)) / "text.txt", 300)
        sample_data.save_tiny_gpt2(folder / "tiny")
        sample_data.write_images(folder / "photos", 108)
        for (example, job), rule in itertools.product(JOBS.items(), RULES):
            job, row = [*job, f"sync={rule}", "memory.baseline=false"], f"{example}, {rule}"
            first, expected = losses_of(folder, f"{example}-{rule}", [*job, "device=cpu"], [])
            rows[row] = {"first step": f"{first:.3f}", "CPU ranks, fp32": f"{expected:.3f}"}
            for precision in PRECISIONS:
                _, last = losses_of(
                    folder, f"{example}-{rule}-{precision}", [*job, f"precision={precision}"], under
                )
                rows[row][f"NCCL, {precision}"] = f"{last:.3f}"
                if not abs(last - expected) <= TOLERANCE * first:
                    sys.exit(f"{row} in {precision} ended at a loss of {last}, and CPU ranks at {expected}.")
    print_rows(
        f"The examples' later losses, {torch.cuda.get_device_name() if is_real else 'simulated device'}", rows
    )
