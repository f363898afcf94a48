"""Worker: the time of one epoch when rank 1 takes four times as long over a step as rank 0.

A step sleeps for most of its time, as a host does while its GPU computes.
"""

import contextlib
import time

import torch

import paceline
from benchlib.measuring import interleaved_ms, scratch_run, write_result

STEP_S, BATCHES, BATCH_SIZE, WIDTH = 0.02, 100, 8, 512


def epoch_under(stack: contextlib.ExitStack, rule: paceline.SyncRule):
    """Enter a run with that rule, and return a function that trains it for one epoch."""
    run = stack.enter_context(scratch_run(device="cpu", sync=rule, data={"batch_size": BATCH_SIZE}))
    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, WIDTH))
    examples = torch.randn(BATCHES * BATCH_SIZE, WIDTH)
    run.attach(model, torch.optim.SGD(model.parameters(), lr=1e-3))

    def train() -> None:
        for batch in run.batches(examples):
            ends = time.perf_counter() + STEP_S * (4 if run.rank == 1 else 1)
            run.step(lambda batch: model(batch).square().mean(), batch)
            time.sleep(max(0.0, ends - time.perf_counter()))

    return train


def main() -> None:
    with contextlib.ExitStack() as stack:
        rules = [paceline.Easgd(), paceline.AsyncEasgd(), paceline.AsyncDownpour()]
        write_result(interleaved_ms({rule.name: epoch_under(stack, rule) for rule in rules}, repeats=3))


if __name__ == "__main__":
    main()
