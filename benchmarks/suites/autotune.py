"""The suites on Paceline's predictions: the peak at a batch size, the largest batch, and `paceline plan`."""

import csv
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

from benchlib import models
from benchlib.launching import SHAPED_LINK, can_run, gpu_if_any, import_path, is_installed, launch
from benchlib.tables import print_table
from workers import plan_accuracy

# The batches at which peaks are compared. A CPU with no bf16 instructions takes minutes over even its own.
ON_GPU = {"MLP": 32_768, "ResNet-50": 64, "GPT-2": 32, "LSTM": 512}
BATCHES = {
    ("cuda", "fp32"): ON_GPU,
    ("cuda", "bf16"): ON_GPU,
    ("cpu", "fp32"): {"MLP": 8192, "ResNet-50": 16, "GPT-2": 16, "LSTM": 256},
    ("cpu", "bf16"): {"MLP": 2048, "ResNet-50": 12, "GPT-2, 32 tokens": 12, "LSTM": 32},
}
# memory.limit in MiB, and the largest batch that a peer may try.
LIMITS = {"MLP": (2048, 65_536), "ResNet-50": (6000, 256), "GPT-2": (8000, 256), "LSTM": (2048, 1024)}
PLAN_ROUNDS = 5


def train(under: list[str], *overrides: str) -> dict:
    """Run sized_training.py, and return its summary with `peak_bytes` added."""
    with tempfile.TemporaryDirectory() as folder:
        (peak,) = launch("sized_training.py", f"run_dir={folder}", *overrides, ranks=1, under=under)
        return json.loads(Path(folder, "summary.json").read_text()) | {"peak_bytes": peak}


def predictor() -> None:
    """Compare each workload's predicted peak with torch's own count."""
    for (label, (device, under)), precision in product(
        (gpu_if_any() | {"CPU": ("cpu", [])}).items(), ("fp32", "bf16")
    ):
        errors = {}
        for workload, size in BATCHES[device, precision].items():
            overrides = [f"+workload='{workload}'", f"device={device}", f"precision={precision}", "sync=none"]
            overrides += ["+steps=2", "+profile=true", f"data.batch_size={size}"]
            ((predicted, method),) = launch(
                "batch_sizing.py", "predict", size, *overrides, ranks=1, under=under
            )
            error = predicted / train(under, *overrides)["peak_bytes"] - 1
            errors[f"{workload}, batch {size}"] = f"{error:+.2%} ({method})"
        print_table(f"The predicted peak against torch's own count: {label}", {precision: errors})


def settings_for(workload: str, steps: int) -> list[str]:
    return [f"+workload={workload}", f"memory.limit={LIMITS[workload][0]}MiB", "sync=none", f"+steps={steps}"]


def heading(workload: str) -> str:
    return f"{workload}, {LIMITS[workload][0]} MiB"


def installed_peers() -> list[str]:
    return [peer for peer in ("Lightning", "Accelerate") if is_installed(peer.lower(), peer)]


def found_by_paceline(under: list[str], settings: list[str], runs: int) -> dict[str, str]:
    found = [train(under, *settings, "data.batch_size=auto") for _ in range(runs)]
    return {
        "Paceline: batch in each run": ", ".join(str(run["batch_size"]) for run in found),
        "Paceline: trials": str(max(run["trials"] for run in found)),
        "It trains": _yes(all(run["status"] == "finished" for run in found)),
        "10% more does too": _trains(under, settings, math.ceil(1.1 * found[0]["batch_size"])),
    }


def found_by_peer(under: list[str], settings: list[str], workload: str, peer: str) -> dict[str, str]:
    (run,) = launch("batch_sizing.py", "peer", peer, workload, *LIMITS[workload], ranks=1, under=under)
    size = run["batch_size"]
    return {f"{peer}: batch, trials, trains": f"{size}, {run['trials']}, {_trains(under, settings, size)}"}


def finder() -> None:
    """Compare the batch that Paceline finds with those of Lightning and Accelerate."""
    peers = installed_peers()
    for label, (_, under) in gpu_if_any().items():
        columns = {}
        for workload in LIMITS:
            settings = settings_for(workload, steps=50)
            columns[heading(workload)] = column = found_by_paceline(under, settings, runs=3)
            for peer in peers:
                column |= found_by_peer(under, settings, workload, peer)
        print_table(f"Batch finders: {label}", columns)


def _trains(under: list[str], settings: list[str], size: int) -> str:
    return _yes(train(under, *settings, f"data.batch_size={size}")["status"] == "finished")


def _yes(holds: bool) -> str:
    return "yes" if holds else "no"


def predicted_speeds(folder: str, link: str | None) -> dict[str, float]:
    """Return the samples per second that `paceline plan` predicts for each rule.

    The first call leaves its calibration in `folder`, and later ones reuse it.
    """
    grid = [
        "device=cpu",
        f"data.batch_size={models.BATCH}",
        f"sync={','.join(plan_accuracy.RULES)}",
        f"sync.every={plan_accuracy.PERIOD}",
    ]
    options = ["--world-size=2", f"--output={folder}", *([f"--link={link}"] if link else [])]
    command = [sys.executable, "-m", "paceline", "plan", plan_accuracy.__file__, *grid, *options]
    if (
        ended := subprocess.run(command, capture_output=True, text=True, env=os.environ | import_path())
    ).returncode:
        sys.exit(f"paceline plan failed:\n{ended.stderr}")
    with open(Path(folder, "plan.csv")) as file:
        return {row["sync"]: float(row["predicted_samples_per_second"]) for row in csv.DictReader(file)}


def plan() -> None:
    """Compare the speeds that `paceline plan` predicts with measured ones."""
    links = {"one host": None}
    if can_run(SHAPED_LINK, "The shaped link"):
        links["1 Gbit/s"] = "1Gbit"
    pairs: dict[str, list[tuple[float, float]]] = {}
    for _ in range(PLAN_ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            for label, rate in links.items():
                predicted = predicted_speeds(folder, rate)
                under = SHAPED_LINK if rate else None
                measured = launch("plan_accuracy.py", "measure", ranks=1 if rate else 2, under=under)[0]
                for rule, speed in measured.items():
                    pairs.setdefault(f"{label}, {rule}", []).append((predicted[rule], speed))
    columns: dict[str, dict[str, str]] = {"predicted": {}, "measured": {}, "error": {}, "single rounds": {}}
    for row, rounds in pairs.items():
        guess, speed = map(statistics.median, zip(*rounds, strict=True))
        errors = [one / other - 1 for one, other in rounds]
        cells = (
            f"{guess:.2f}",
            f"{speed:.2f}",
            f"{guess / speed - 1:+.1%}",
            f"{min(errors):+.0%} to {max(errors):+.0%}",
        )
        for column, cell in zip(columns.values(), cells, strict=True):
            column[row] = cell
    print_table("Samples per second on 2 CPU ranks, against paceline plan", columns)
