"""The suites of the peak predictor and of the batch finder."""

import json
import math
import tempfile
from itertools import product
from pathlib import Path

from launching import gpu_if_any, is_installed, launch, print_table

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


def train(under: list[str], *overrides: str) -> dict:
    """The run's summary, and `peak_bytes`."""
    with tempfile.TemporaryDirectory() as folder:
        (peak,) = launch("sized_training.py", f"run_dir={folder}", *overrides, ranks=1, under=under)
        return json.loads(Path(folder, "summary.json").read_text()) | {"peak_bytes": peak}


def predictor() -> None:
    for (label, (device, under)), precision in product(
        (gpu_if_any() | {"CPU": ("cpu", [])}).items(), ("fp32", "bf16")
    ):
        errors = {}
        for workload, size in BATCHES[device, precision].items():
            overrides = [f"+workload='{workload}'", f"device={device}", f"precision={precision}", "sync=none"]
            overrides += ["+steps=2", "+profile=true", f"data.batch_size={size}"]
            ((predicted, method),) = launch("predicted_peak.py", size, *overrides, ranks=1, under=under)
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
    (run,) = launch("peer_finders.py", peer, workload, *LIMITS[workload], ranks=1, under=under)
    size = run["batch_size"]
    return {f"{peer}: batch, trials, trains": f"{size}, {run['trials']}, {_trains(under, settings, size)}"}


def finder() -> None:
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
