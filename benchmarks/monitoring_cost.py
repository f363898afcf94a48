"""Worker: the microseconds that Paceline adds to a step of 50 ms, monitoring and live reports included.

The step computes little and sleeps for the rest, and only its time awake is compared. That takes the noise
of 50 ms out of a difference that is a hundred times smaller. The model holds 604 tensors, which monitoring
has to measure, and only one layer of it trains.
"""

import itertools
import statistics
import sys
import time

import torch

import models
import paceline
from measuring import hand_back, scratch_run

STEP_S, STEPS, ROUNDS = 0.05, 60, 5


def awake_s(step) -> float:
    """The mean, since some of the cost comes only every few seconds."""
    total = 0.0
    for _ in range(STEPS):
        started = time.perf_counter()
        step()
        total += time.perf_counter() - started
        time.sleep(max(0.0, started + STEP_S - time.perf_counter()))
    return total / STEPS


def main(device: str) -> None:
    with scratch_run(device=device, sync=paceline.Average(every=10**9, check_finite=False)) as run:
        model, twin = (models.build("small", run.device) for _ in range(2))
        optimizer, twin_optimizer = (torch.optim.SGD(each.norm.parameters()) for each in (model, twin))
        batch = torch.ones(8, 64, device=run.device)
        backward = torch.autograd.backward  # The plain loop must not go through Paceline's wrapper.
        run.attach(model, optimizer)
        stream = run.batches(itertools.repeat(batch))

        def plain() -> None:
            twin_optimizer.zero_grad()
            backward(twin.norm(batch).sum())
            twin_optimizer.step()

        def monitored() -> None:
            run.log(loss=run.step(lambda batch: model.norm(batch).sum(), next(stream)))

        rounds = [awake_s(monitored) - awake_s(plain) for _ in range(ROUNDS + 1)]
        hand_back(1e6 * statistics.median(rounds[1:]))


if __name__ == "__main__":
    main(sys.argv[1])
