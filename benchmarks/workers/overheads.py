"""Worker: the time that Paceline adds to a loop in a step, or in monitoring."""

import itertools
import statistics
import sys
import time

import torch

import paceline
from benchlib import models
from benchlib.measuring import interleaved_ms, scratch_run, write_result

STEP_S, TIMED_STEPS, ROUNDS = 0.05, 200, 3
# Quick steps use up the allowance that monitors a short run closely.
WARM_UP_STEPS = 2000


def awake_s(device: str, monitored: bool) -> float:
    """Return the time that a step of 50 ms is awake: the mean, since some costs come every few seconds.

    The step computes little and sleeps for the rest. That takes the noise of 50 ms out of a difference that
    is a hundred times smaller, and leaves the caches as cold as a real step does. The model holds 604
    tensors, which monitoring has to measure, and only one layer of it trains.
    """
    with scratch_run(device=device, sync=paceline.Average(every=10**9, check_finite=False)) as run:
        model = models.build("small", run.device)
        run.attach(model, torch.optim.SGD(model.norm.parameters()))
        if not monitored:
            # Users have no switch for this.
            run._runtime.memory.close()
            run._runtime.writer.publish = lambda *_, **__: None
        stream = run.batches(itertools.repeat(torch.ones(8, 64, device=run.device)))
        seconds = []
        for step in range(WARM_UP_STEPS + TIMED_STEPS):
            started = time.perf_counter()
            run.step(lambda batch: model.norm(batch).sum(), next(stream))
            if step >= WARM_UP_STEPS:
                seconds.append(time.perf_counter() - started)
                time.sleep(max(0.0, STEP_S - seconds[-1]))
    return statistics.fmean(seconds)


def monitoring_us(device: str) -> float:
    """Return the microseconds that monitoring and live reports add to a step."""
    return 1e6 * statistics.median(awake_s(device, True) - awake_s(device, False) for _ in range(ROUNDS))


def step_us() -> dict[str, float]:
    """Time a step with no sync beside a plain one. The model is tiny, so that the difference shows."""
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    plain_model = torch.nn.Linear(4, 4)
    plain_optimizer = torch.optim.SGD(plain_model.parameters(), lr=1e-3)
    batch = (torch.randn(8, 4), torch.randn(8, 4))

    def loss_of(network: torch.nn.Module, batch: tuple) -> torch.Tensor:
        return (network(batch[0]) - batch[1]).square().mean()

    def plain() -> None:
        for _ in range(TIMED_STEPS):
            plain_optimizer.zero_grad()
            loss_of(plain_model, batch).backward()
            plain_optimizer.step()

    with scratch_run(device="cpu", sync=paceline.Average(every=10**9)) as run:
        run.attach(model, optimizer)
        stream = run.batches(itertools.repeat(batch))

        def with_paceline() -> None:
            for _ in range(TIMED_STEPS):
                run.log(loss=run.step(lambda batch: loss_of(model, batch), next(stream)))

        times = interleaved_ms(
            {"A plain loop": plain, "run.batches, run.step and run.log": with_paceline}, 41
        )
        return {name: 1000 * ms / TIMED_STEPS for name, ms in times.items()}


if __name__ == "__main__":
    write_result({"step": step_us, "monitoring": monitoring_us}[sys.argv[1]](*sys.argv[2:]))
