"""Sharded and offloaded optimizers beside DistributedDataParallel with ZeroRedundancyOptimizer; islands."""

import bisect
import functools

from benchlib.launching import SHAPED_LINK, SIMULATOR, MiB, can_run, launch
from benchlib.tables import against_first, print_rows, print_table
from workers.sharding import DDP, GRADIENTS, OFFLOADED, OPTIMIZER, ZERO

RANKS, WIDTH = 4, 1024
# Layers and vocabulary. In GPT-2 medium, the tied embedding is 15% of the parameters.
MODELS = {"GPT-2 medium": (24, 50_257), "12 of its layers, on bytes": (12, 256)}


@functools.cache
def _peak(name: str, layers: int, vocabulary: int = 50_257, device_mib: int = 4096) -> dict[str, int] | None:
    """Return the fullest rank's figures on simulated GPUs, or None if one has run out of memory."""
    under = ["env", f"GPUSIM_MIB={device_mib}", f"GPUSIM_DEVICES={RANKS}", *SIMULATOR]
    ranks = launch("sharding.py", "memory", name, layers, WIDTH, vocabulary, ranks=RANKS, under=under)
    return None if None in ranks else max(ranks, key=lambda each: each["peak"])


def sharded_step() -> None:
    """Measure a step's time on CPU ranks."""
    times = launch("sharding.py", "time")[0]
    print_table("A step of the large model, on 2 CPU ranks", {"time": against_first(times)})


def sharded_memory() -> None:
    """Measure the peak memory on simulated GPUs."""
    columns = {}
    for model, sizes in MODELS.items():
        peaks = {name: _peak(name, *sizes, 8192) for name in (DDP, ZERO, OPTIMIZER, GRADIENTS, OFFLOADED)}
        columns[model] = {name: f"{each['peak'] / each['size']:.2f}" for name, each in peaks.items()}
    print_table(f"The peak over the parameters' size, with AdamW on {RANKS} simulated GPUs", columns)


def largest_model() -> None:
    """Find the deepest GPT-2 that trains on simulated GPUs of 4 GiB. They take about 20 GiB of the host."""
    rows = {}
    for name, depths in {DDP: range(9, 16), ZERO: range(18, 25), OFFLOADED: range(36, 49, 4)}.items():
        fitting = bisect.bisect(depths, False, key=lambda layers, name=name: not _peak(name, layers))
        if not 0 < fitting < len(depths):
            raise AssertionError(f"The deepest model of {name} is not in {depths}.")
        millions = _peak(name, layers := depths[fitting - 1])["size"] / 4e6
        rows[name] = {"layers": str(layers), "parameters": f"{millions:.0f}M"}
    print_rows(f"The largest GPT-2 of width {WIDTH}, on {RANKS} simulated GPUs of 4 GiB", rows)


def island_link() -> None:
    """Count the bytes that one of two nodes sends, with one rank on each and with islands of two."""
    if not can_run(SHAPED_LINK, "The count of bytes between nodes"):
        return
    (single,) = launch("island_link.py", ranks=1, under=SHAPED_LINK)[0]
    plain, fsdp = launch("island_link.py", ranks=1, under=["env", "PET_NPROC_PER_NODE=2", *SHAPED_LINK])[0]
    columns = {
        title: {name: f"{sent / MiB:.1f} ({sent / single[name]:.3f})" for name, sent in own.items()}
        for title, own in {"Single ranks": single, "Islands of 2": plain, "With FSDP2": fsdp}.items()
    }
    print_table("MiB that the first node sends in a run", columns)
