"""Worker: a script for `paceline plan` to predict, and with `measure`, the same training timed on 2 ranks."""

import sys
import time

import torch

import paceline
from benchlib import models
from benchlib.measuring import scratch_run, write_result

MODEL, PERIOD = "large", 10
# The first sync sets up its buffers, and a plan leaves out start-up.
WARM_UP_STEPS = PERIOD
TIMED_STEPS = 2 * PERIOD
RULES = {
    "gradient": paceline.Gradient(),
    "average": paceline.Average(every=PERIOD),
    "diloco": paceline.Diloco(every=PERIOD),
}


def samples_per_second(run: paceline.Run, steps: int) -> float:
    model = models.build(MODEL)
    examples = run.world_size * models.BATCH * (WARM_UP_STEPS + steps + 1)
    source = torch.utils.data.DataLoader(torch.randint(1000, (examples, models.LENGTH)), models.BATCH)
    run.attach(model, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True))
    started_s = []
    for batch in run.batches(source):
        started_s.append(time.perf_counter())
        run.step(model, batch)
    return run.world_size * models.BATCH * steps / (started_s[-1] - started_s[WARM_UP_STEPS])


def measure() -> None:
    speeds = {}
    for name, rule in RULES.items():
        with scratch_run(device="cpu", sync=rule) as run:
            speeds[name] = samples_per_second(run, TIMED_STEPS)
    write_result(speeds)


@paceline.main()
def train(run: paceline.Run, cfg: object) -> None:
    samples_per_second(run, steps=1000)


if __name__ == "__main__":
    measure() if sys.argv[1:] == ["measure"] else train()
