"""Worker: the microseconds that monitoring and live reports add to a step of 50 ms.

The step computes little and sleeps for the rest, and only its time awake is compared. That takes the noise
of 50 ms out of a difference that is a hundred times smaller, and leaves the caches as cold as a real step
does. The model holds 604 tensors, which monitoring has to measure, and only one layer of it trains.
"""

import itertools
import statistics
import sys
import time

import torch

import models
import paceline
from measuring import hand_back, scratch_run

STEP_S, STEPS, ROUNDS = 0.05, 200, 3
# Quick steps use up the allowance that monitors a short run closely.
WARM_UP_STEPS = 2000


def awake_s(device: str, monitored: bool) -> float:
    """The mean, since some of the cost comes only every few seconds."""
    with scratch_run(device=device, sync=paceline.Average(every=10**9, check_finite=False)) as run:
        model = models.build("small", run.device)
        run.attach(model, torch.optim.SGD(model.norm.parameters()))
        if not monitored:
            # Users have no switch for this.
            run._parts.memory.close()
            run._parts.results.publish = lambda *_, **__: None
        stream = run.batches(itertools.repeat(torch.ones(8, 64, device=run.device)))
        seconds = []
        for step in range(WARM_UP_STEPS + STEPS):
            started = time.perf_counter()
            run.step(lambda batch: model.norm(batch).sum(), next(stream))
            if step >= WARM_UP_STEPS:
                seconds.append(time.perf_counter() - started)
                time.sleep(max(0.0, STEP_S - seconds[-1]))
    return statistics.fmean(seconds)


if __name__ == "__main__":
    hand_back(
        1e6
        * statistics.median(awake_s(sys.argv[1], True) - awake_s(sys.argv[1], False) for _ in range(ROUNDS))
    )
