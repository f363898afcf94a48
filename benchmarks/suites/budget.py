"""The suites on memory.budget, beside torch's own ways of recomputing activations."""

import json
import re
import tempfile
from pathlib import Path

import torch

from benchlib.launching import GiB, MiB, gpu_if_any, launch
from benchlib.tables import print_table

# The batch, and budgets as shares of the plain peak.
FULL_SIZE = {"ResNet-50": (184, 0.335, 0.5), "GPT-2": (8, 0.39, 0.5)}
# The batch, its side or length, and the rounds that are timed.
ON_CPU = {"ResNet-50": (4, 224, 21), "GPT-2": (2, 512, 7)}
ON_GPU = {"ResNet-50": (184, "5.5GiB"), "GPT-2": (8, "7GiB")}
_KERNELS = "convolution|batch_norm|attention"


def budget() -> None:
    """Compare peaks and extra FLOPs at full size on fake tensors, and time the host's added work."""
    for name, (examples, *shares) in FULL_SIZE.items():
        (found,) = launch("budget_on_fakes.py", name, examples, *shares, ranks=1)
        plain_bytes, plain_flops = found["rows"].pop("plain")
        columns = {
            "peak": {way: f"{peak / plain_bytes:.3f}" for way, (peak, _) in found["rows"].items()},
            "extra FLOPs": {
                way: f"{flops / plain_flops - 1:.1%}" for way, (_, flops) in found["rows"].items()
            },
            "planning": {
                f"Paceline at {share}": f"{seconds:.1f} s" for share, seconds in found["seconds"].items()
            },
        }
        print_table(
            f"{name}, batch {examples}, on fake tensors: plain peak {plain_bytes / GiB:.2f} GiB", columns
        )
        with tempfile.TemporaryDirectory() as folder:
            (plan := Path(folder, "plan.json")).write_text(json.dumps(found["plans"][str(min(shares))]))
            (times,) = launch("budget_steps.py", "tiny", name, plan, ranks=1)
        added = {way: f"{1000 * (times[way] - times['plain']):.1f} ms" for way in ("Paceline", "checkpoint")}
        print_table(
            f"Host time added to a step of {1000 * times['plain']:.0f} ms, at {min(shares)}", {name: added}
        )


def budget_time() -> None:
    """Time real forward and backward passes on one CPU thread."""
    columns = {}
    for name, sizes in ON_CPU.items():
        (found,) = launch("budget_steps.py", "real", name, *sizes, ranks=1)
        ours, theirs = (found[way] / found["plain"] - 1 for way in ("Paceline", "checkpoint"))
        columns[f"{name}, {sizes[0]} x {sizes[1]}"] = {
            "Plain: peak, time": f"{found['plain_bytes'] / MiB:.0f} MiB, {found['plain']:.2f} s",
            "Checkpoint on each block": f"{found['checkpoint_bytes'] / MiB:.0f} MiB, {theirs:+.1%}",
            "Paceline": f"{found['peak_bytes'] / MiB:.0f} MiB, {ours:+.1%}",
            "Its extra time, of checkpoint's": f"{ours / theirs:.2f}",
            "Its peak against its plan's": f"{found['peak_bytes'] / found['planned_bytes'] - 1:+.2%}",
        }
    print_table("Real passes on one CPU thread", columns)


def record_on_gpus(
    under: list[str], name: str, examples: int, size: str, ranks: int, precision: str = "fp32"
) -> dict:
    """Train under a budget on GPUs, and return the memory record of the rank that took the most."""
    records = launch("budget_steps.py", "gpu", name, examples, size, precision, ranks=ranks, under=under)
    return max(records, key=lambda each: (each["peak_allocated_bytes"], each["process_bytes"] or 0))


def cells(record: dict) -> dict[str, str]:
    """Format a record from `record_on_gpus` as a table's column."""
    budget_bytes, items, shown = record["budget_bytes"], record["items"], "unknown"
    if record["process_bytes"] is not None:
        shown = f"{(record['process_bytes'] - items['context'] - items['communicator']) / budget_bytes:.3f}"
    kernels = [
        f"{count} of `{op}`" for op, count in sorted(record["replays"].items()) if re.search(_KERNELS, op)
    ]
    return {
        "Plain peak, predicted": f"{record['recomputation'][0]['curve'][0][0] / GiB:.2f} GiB",
        "Peak allocated, of the budget": f"{record['peak_allocated_bytes'] / budget_bytes:.3f}",
        "NVML less context and communicator": shown,
        "Requests to the driver, from step 2 on": " ".join(map(str, record["requests"])),
        "Replays of convolutions, BatchNorm and attention": ", ".join(kernels) or "none",
    }


def budget_gpu() -> None:
    """Compare the allocator's and NVML's peaks with the budget."""
    ranks = 1 if torch.cuda.device_count() == 1 else 2
    for label, (_, under) in gpu_if_any().items():
        columns = {
            f"{name}, batch {examples}, {size}": cells(record_on_gpus(under, name, examples, size, ranks))
            for name, (examples, size) in ON_GPU.items()
        }
        print_table(f"A budget at world size {ranks}: {label}", columns)
