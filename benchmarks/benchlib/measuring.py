"""What the workers share: interleaved timing, temporary runs, memory readings and writing the result."""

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

import psutil
import torch
import torch.distributed as dist

import paceline
from paceline.memory.tensor_meter import allocator_changes


def interleaved_ms(
    variants: dict[str, Callable[[], object]],
    repeats: int,
    prepare: Callable[[str], object] | None = None,
    warm_ups: int = 1,
) -> dict[str, float]:
    """Return each variant's median time on the slowest rank. The order is shuffled in every round."""
    order, seconds = random.Random(0), {name: [] for name in variants}
    for _ in range(warm_ups + repeats):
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
        name: 1000 * statistics.median(row[warm_ups:])
        for name, row in zip(variants, table.tolist(), strict=True)
    }


@contextlib.contextmanager
def scratch_run(**settings: object) -> Iterator[paceline.Run]:
    """Enter a run whose folder is removed when it ends."""
    with (
        tempfile.TemporaryDirectory() as folder,
        paceline.Run(paceline.Config(run_dir=folder, **settings)) as run,
    ):
        yield run


def kept_run(name: str, **settings: object) -> paceline.Run:
    """Return a run whose folder lasts until the launch ends, so that its records can be read afterwards."""
    return paceline.Run(paceline.Config(run_dir=Path(os.environ["BENCHMARK_RESULTS"], name), **settings))


def own_gpu() -> torch.device:
    """Bind this rank to its GPU, and return the device. Ranks share GPUs where there are too few."""
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def private_address() -> str | None:
    """Return this rank's address, if it runs in a network namespace that `launch` has made."""
    return os.environ.get("BENCHMARK_PRIVATE_ADDRESS")


def allocation_profile() -> torch.profiler.profile:
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)


def shared_memory_bytes() -> int:
    """Return the shared memory that Paceline's transport has touched. torch's allocator does not see it."""
    return sum(area.rss for area in psutil.Process().memory_maps() if area.path.startswith("/dev/shm/#"))


def peak_of(profile: torch.profiler.profile) -> int:
    """Return the most bytes that were allocated at once during an `allocation_profile`."""
    return max(itertools.accumulate(allocator_changes(profile)))


def metrics_in(run_dir: Path) -> list[dict]:
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def write_result(result: object) -> None:
    """Write this rank's result as JSON, for `launch` to return."""
    Path(os.environ["BENCHMARK_RESULTS"], f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(result))
