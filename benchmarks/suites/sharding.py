"""Sharded and offloaded optimizers, beside DistributedDataParallel with ZeroRedundancyOptimizer."""

import bisect
import functools

from benchlib.launching import SIMULATOR, launch
from benchlib.tables import against_first, print_rows, print_table
from workers.sharding import DDP, GRADIENTS, OFFLOADED, OPTIMIZER, ZERO

RANKS, WIDTH = 4, 1024
# GPT-2 medium has 24 layers of this width.
MEDIUM = 24


@functools.cache
def _peak(name: str, layers: int, device_mib: int) -> dict[str, int] | None:
    """Return the fullest rank's figures on simulated GPUs, or None if one has run out of memory."""
    under = ["env", f"GPUSIM_MIB={device_mib}", f"GPUSIM_DEVICES={RANKS}", *SIMULATOR]
    ranks = launch("sharding.py", "memory", name, layers, WIDTH, ranks=RANKS, under=under)
    return None if None in ranks else max(ranks, key=lambda each: each["peak"])


def sharding() -> None:
    """Measure a step's time on CPU ranks, and the peak memory on simulated GPUs."""
    print_table(
        "A step of the large model, on 2 CPU ranks", {"": against_first(launch("sharding.py", "time")[0])}
    )
    peaks = {name: _peak(name, MEDIUM, 8192) for name in (DDP, ZERO, OPTIMIZER, GRADIENTS, OFFLOADED)}
    cells = {name: f"{each['peak'] / each['size']:.2f}" for name, each in peaks.items()}
    print_table(f"GPT-2 medium with AdamW, on {RANKS} simulated GPUs", {"peak / parameters": cells})


def largest_model() -> None:
    """Find the deepest GPT-2 that trains on simulated GPUs of 4 GiB. They take about 20 GiB of the host."""
    rows = {}
    for name, depths in {DDP: range(12, 16), ZERO: range(24, 28), OFFLOADED: range(44, 52)}.items():
        fitting = bisect.bisect(depths, False, key=lambda layers, name=name: not _peak(name, layers, 4096))
        if not 0 < fitting < len(depths):
            raise AssertionError(f"The deepest model of {name} is not in {depths}.")
        millions = _peak(name, layers := depths[fitting - 1], 4096)["size"] / 4e6
        rows[name] = {"layers": str(layers), "parameters": f"{millions:.0f}M"}
    print_rows(f"The largest GPT-2 of width {WIDTH}, on {RANKS} simulated GPUs of 4 GiB", rows)
