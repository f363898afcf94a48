"""Worker: a blocking average's time, bytes and memory, by the model's size and its number of tensors."""

import contextlib
import sys
from pathlib import Path

import torch.distributed as dist

import paceline
from benchlib import drifting, models
from benchlib.measuring import (
    allocation_profile,
    interleaved_ms,
    kept_run,
    metrics_in,
    peak_of,
    shared_memory_bytes,
    write_result,
)

# The least is as large as a last-level cache, which would otherwise flatter it.
SHAPES = {
    "32 MiB in 64 tensors": (64, 32 * 2**20),
    "320 MiB in 64 tensors": (64, 320 * 2**20),
    "32 MiB in 640 tensors": (640, 32 * 2**20),
}
TRANSPORTS = {"shared memory": "shared", "gloo": "collective"}
REPEATS = 7


def start(stack: contextlib.ExitStack, name: str, model, transport: str) -> tuple[paceline.Run, int]:
    """Enter a run and sync once. Return the run, and the most memory that it has added so far."""
    expected, shared_before = drifting.after_sync(model.parameters()), shared_memory_bytes()
    with allocation_profile() as profile:
        run = stack.enter_context(kept_run(name, device="cpu", sync=paceline.Average(transport=transport)))
        run.attach(model)
        drifting.drift(model.parameters())
        run.sync()
    drifting.require_close(name, model.parameters(), expected, drifting.EXACT)
    return run, peak_of(profile) + shared_memory_bytes() - shared_before


def moved_bytes(folder: Path) -> int:
    """Return the bytes that all ranks together sent in one sync."""
    sent = {row["rank"]: row["sync_bytes"] for row in metrics_in(folder) if "sync_bytes" in row}
    return sum(sent[rank] for rank in range(dist.get_world_size()))


def main(shapes: list[str]) -> None:
    dist.init_process_group("gloo")
    replicas, syncs, folders, overheads = {}, {}, {}, {}
    with contextlib.ExitStack() as stack:
        for shape in shapes:
            for label, transport in TRANSPORTS.items():
                name = f"{label}, {shape}"
                replicas[name] = models.EqualTensors(*SHAPES[shape])
                run, overheads[name] = start(stack, name, replicas[name], transport)
                syncs[name], folders[name] = run.sync, run.dir
        times = interleaved_ms(syncs, REPEATS, lambda name: drifting.drift(replicas[name].parameters()))
    dist.barrier()
    write_result(
        {
            name: {"ms": ms, "moved_bytes": moved_bytes(folders[name]), "overhead_bytes": overheads[name]}
            for name, ms in times.items()
        }
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:])
