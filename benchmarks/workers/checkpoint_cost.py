"""Worker: the pause for a checkpoint, its size on disk, and the memory that a long loader's order takes."""

import itertools
import os
import resource
import shutil
import sys
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import DataLoader

import paceline
from benchlib import models
from benchlib.measuring import interleaved_ms, scratch_run, write_result

LOADER_EXAMPLES, ADAPTER_RANK = 100_000_000, 8


def pause_ms(rule: str, shape: str, device: str) -> dict[str, float]:
    """Time the wait for a checkpoint, beside two other ways to save the same state."""
    with scratch_run(device=device, sync=rule, checkpoint=paceline.CheckpointConfig(keep=1)) as run:
        model = models.build(shape, run.device)
        optimizer = torch.optim.AdamW(model.parameters())
        run.attach(model, optimizer)
        for batch in run.batches(models.batches(5)):
            run.step(model, batch)
        path, folder = run.dir / f"plain{run.rank}.pt", run.dir / "dcp"

        def state() -> dict:
            return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

        def distributed() -> None:
            # As the other two, it does not wait for the disk.
            dcp.save(state(), storage_writer=dcp.FileSystemWriter(folder, sync_files=False))

        def prepare(_: str) -> None:
            # A step, so that no two checkpoints are alike.
            for batch in run.batches(models.batches(1)):
                run.step(model, batch)
            path.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            os.sync()
            time.sleep(0.5)

        variants = {"torch.save": lambda: torch.save(state(), path), "run.save": run.save}
        if rule == "gradient":  # It keeps only one rank's copy of each tensor.
            variants["torch.distributed.checkpoint"] = distributed
        return interleaved_ms(variants, 15, prepare)


def bytes_added(run_dir: Path) -> list[int]:
    """Return what each checkpoint adds to the disk, on which a linked file counts once."""
    seen, added = set(), []
    for folder in sorted(run_dir.glob("checkpoints/step-*")):
        files = {status.st_ino: status.st_size for status in map(os.stat, folder.iterdir())}
        added.append(sum(size for inode, size in files.items() if inode not in seen))
        seen |= files.keys()
    return added


def add_adapters(model: nn.Module) -> None:
    """Freeze the model, and add a low-rank path beside each feed-forward layer."""
    model.requires_grad_(False)
    for block in model.blocks:
        for layer in (block.linear1, block.linear2):
            down, up = nn.Linear(layer.in_features, ADAPTER_RANK), nn.Linear(ADAPTER_RANK, layer.out_features)
            layer.adapter = nn.Sequential(down, up)
            layer.register_forward_hook(lambda layer, inputs, output: output + layer.adapter(*inputs))


def sizes(shape: str, trains: str) -> dict[str, object]:
    """Return the bytes of the trained weights and their optimizer's state, and of three checkpoints."""
    with scratch_run(device="cpu", sync="gradient", checkpoint={"every": 2, "keep": 9}) as run:
        model = models.build(shape)
        if trains == "adapters":
            add_adapters(model)
        trained = [each for each in model.parameters() if each.requires_grad]
        run.attach(model, torch.optim.AdamW(trained))
        for batch in run.batches(models.batches(7)):
            run.step(model, batch)
        return {"trained": 3 * sum(each.nbytes for each in trained), "added": bytes_added(run.dir)}


def loader_bytes(driver: str, order: str) -> dict[str, int]:
    """Return how far the peak resident size rises in three steps on a long loader, and what is saved."""
    loader = DataLoader(torch.ones(1, 4).expand(LOADER_EXAMPLES, 4), 32, shuffle=order == "shuffled")
    with scratch_run(device="cpu", stop={"max_steps": 3}, checkpoint={"every": 100}) as run:
        model = nn.Linear(4, 1)
        run.attach(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for batch in run.batches(loader) if driver == "Paceline" else itertools.islice(loader, 3):
            model(batch).mean().backward()
            optimizer.step()
        rise = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
        return {"rise": rise, "checkpoint": sum(bytes_added(run.dir))}


if __name__ == "__main__":
    write_result({"pause": pause_ms, "sizes": sizes, "loader": loader_bytes}[sys.argv[1]](*sys.argv[2:]))
