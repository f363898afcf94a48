"""How long training waits for a checkpoint, against torch.save of the same state by each rank."""

import os
import sys
import time

import torch

import paceline
from measuring import hand_back, interleaved_ms, scratch_run
from models import batches, build


def main(shape: str, device: str) -> None:
    with scratch_run(device=device, checkpoint=paceline.CheckpointConfig(keep=1)) as run:
        model = build(shape, run.device)
        optimizer = torch.optim.AdamW(model.parameters())
        run.attach(model, optimizer)
        for batch in run.batches(batches(5)):
            run.step(model, batch)
        path = run.dir / f"plain{run.rank}.pt"

        def plain() -> None:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)

        def let_the_disk_rest(_: str) -> None:
            path.unlink(missing_ok=True)
            os.sync()
            time.sleep(0.5)

        times = interleaved_ms({"torch.save": plain, "run.save": run.save}, 15, let_the_disk_rest)
    hand_back(times)


if __name__ == "__main__":
    main(*sys.argv[1:])
