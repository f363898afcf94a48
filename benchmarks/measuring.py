"""What the workers share: interleaved timing, a quiet Paceline run, and handing results to run.py."""

import contextlib
import itertools
import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

import paceline
from paceline.tracing import allocator_changes


def interleaved_ms(
    variants: dict[str, Callable[[], object]], repeats: int, prepare: Callable[[str], object] | None = None
) -> dict[str, float]:
    """Each variant's median time on the slowest rank. The order is shuffled, and one round warms up."""
    order, seconds = random.Random(0), {name: [] for name in variants}
    for _ in range(repeats + 1):
        for name in order.sample(list(variants), len(variants)):
            if prepare:
                prepare(name)
            if dist.is_initialized():
                dist.barrier()
            started = time.perf_counter()
            variants[name]()
            seconds[name].append(time.perf_counter() - started)
    table = torch.tensor(list(seconds.values()), dtype=torch.float64)
    if dist.is_initialized():
        dist.all_reduce(table, dist.ReduceOp.MAX)
    return {
        name: 1000 * statistics.median(row[1:]) for name, row in zip(variants, table.tolist(), strict=True)
    }


@contextlib.contextmanager
def scratch_run(**settings: object) -> Iterator[paceline.Run]:
    with (
        tempfile.TemporaryDirectory() as folder,
        paceline.Run(paceline.Config(run_dir=folder, **settings)) as run,
    ):
        yield run


def peak_of(profile: torch.profiler.profile) -> int:
    return max(itertools.accumulate(allocator_changes(profile)))


def hand_back(result: object) -> None:
    """Each rank writes its own file, which run.py reads."""
    Path(os.environ["BENCHMARK_RESULTS"], f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(result))
