"""What the suites share: starting a worker, on CPU or on a GPU, and printing a table."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

HERE = Path(__file__).parent
SIMULATOR = [sys.executable, str(HERE.parent / "tests" / "gpusim"), "--no-values"]


def launch(worker: str, *arguments: object, ranks: int = 2, under: list[str] | None = None) -> list:
    """Each rank's result."""
    torchrun = ["-m", "paceline.loopback", f"--nproc-per-node={ranks}"]
    command = [*(under or []), sys.executable, *(torchrun if ranks > 1 else []), HERE / worker, *arguments]
    with tempfile.TemporaryDirectory() as results:
        settings = {"BENCHMARK_RESULTS": results, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        settings["TORCHFT_USE_OTEL"] = "false"
        ended = subprocess.run(
            list(map(str, command)), env=os.environ | settings, capture_output=True, text=True
        )
        if ended.returncode:
            sys.exit(f"{worker} {arguments} failed:\n{ended.stdout}{ended.stderr}")
        return [json.loads(Path(results, f"{rank}.json").read_text()) for rank in range(ranks)]


def print_table(title: str, columns: dict[str, dict[str, str]]) -> None:
    print(f"\n{title}\n\n| | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for row in dict.fromkeys(row for column in columns.values() for row in column):
        print(f"| {row} | {' | '.join(column.get(row, '') for column in columns.values())} |", flush=True)


def gpu_if_any() -> dict[str, tuple[str, list[str]]]:
    """By its label: the device's type, and the command to run under."""
    if torch.cuda.device_count() > 1:
        return {torch.cuda.get_device_name(): ("cuda", [])}
    has_simulator = subprocess.run([*SIMULATOR, "true"]).returncode == 0
    return {"simulated device": ("cuda", SIMULATOR)} if has_simulator else {}
