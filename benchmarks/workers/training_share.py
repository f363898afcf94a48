"""Worker: the share of wall time spent training, when a step sleeps as a host does while its GPU computes.

The variants run one after another, since a pause would give an overlapped sync free time.
"""

import itertools
import json
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import paceline
from benchlib import drifting, models, peers
from benchlib.measuring import kept_run, write_result

STEP_S, PERIOD, PERIODS, OVERLAP_STEPS = 0.1, 20, 3, 5
TENSORS, MODEL_BYTES = 16, 64 * 2**20
# It must hold one period of sync.every=auto, which is about 120 steps here.
AUTO_STEPS = 200
DDP_STEPS = 5


def sleep_until(moment_s: float) -> None:
    time.sleep(max(0.0, moment_s - time.perf_counter()))


def sample(weights) -> Tensor:
    return torch.cat([weight.detach().flatten()[::257] for weight in weights])


def warm_up(name: str, model: nn.Module, gain: float, tolerance: float, kept: float = 0.0) -> Iterator[None]:
    """Yield steps until every fragment has synced, and check each weight when it first changes.

    `kept` is the share of its own weights that a rank keeps at a merge.
    """
    expected = sample(drifting.after_sync(model.parameters(), gain))
    drifting.drift(model.parameters())
    drifted = first_synced = sample(model.parameters())
    expected.lerp_(drifted, kept)
    for step in range(1, 3 * PERIOD):
        yield
        first_synced = torch.where(first_synced == drifted, sample(model.parameters()), first_synced)
        if step >= PERIOD and (first_synced - expected).abs().max() <= tolerance:
            break
        time.sleep(STEP_S)
    drifting.require_close(name, [first_synced], [expected], tolerance)


def timed(model: nn.Module, steps: int, starts_s: list[float]) -> Iterator[None]:
    """Yield steps, and note when each starts. Each changes one tensor, so a sync finds them all changed."""
    for weight in itertools.islice(itertools.cycle(model.parameters()), steps):
        starts_s.append(time.perf_counter())
        drifting.drift([weight])
        sleep_until(starts_s[-1] + STEP_S)
        yield
    starts_s.append(time.perf_counter())


def summarise(starts_s: list[float], period: int) -> dict[str, float]:
    """Return the steps and the seconds of the last whole periods, on the slower rank."""
    if not (steps := (len(starts_s) - 1) // period * period):
        raise RuntimeError(f"A period of {period} steps is longer than the timing. Raise AUTO_STEPS.")
    seconds = torch.tensor(starts_s[-1] - starts_s[-1 - steps])
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return {"period": period, "steps": steps, "seconds": seconds.item()}


def with_peer(name: str, model: nn.Module, peer: Callable) -> dict[str, float]:
    starts_s, gain = [], drifting.DILOCO_GAIN if "DiLoCo" in name else 1.0
    with peer(model, PERIOD) as after_step:
        checked = warm_up(name, model, gain, drifting.EXACT)
        for _ in itertools.chain(checked, timed(model, PERIODS * PERIOD, starts_s)):
            after_step()
    return summarise(starts_s, PERIOD)


def with_paceline(name: str, model: nn.Module, every: int | str = PERIOD, **settings) -> dict[str, float]:
    starts_s, rule = [], paceline.Diloco(every=every, **settings)
    with kept_run(name, device="cpu", sync=rule) as run:
        run.attach(model)
        folder = run.dir
        kept = (rule.overlap_steps and rule.merge_share()) or 0.0
        checked = warm_up(name, model, drifting.DILOCO_GAIN, drifting.tolerance_of(rule), kept)
        steps = itertools.chain(
            checked, timed(model, AUTO_STEPS if every == "auto" else PERIODS * PERIOD, starts_s)
        )
        for _ in run.batches(itertools.repeat(torch.zeros(1))):
            if next(steps, "ended"):
                break
    dist.barrier()
    if every == "auto":
        every = json.loads((folder / "summary.json").read_text())["sync_every"]
    return summarise(starts_s, every)


def ddp(name: str, model: nn.Module) -> dict[str, float]:
    """Time DDP. Only the forward third of a step sleeps, since the transfer would hide the rest."""
    wrapped, starts_s = DistributedDataParallel(model, gradient_as_bucket_view=True), []
    for _ in range(2 + DDP_STEPS):
        starts_s.append(time.perf_counter())
        model.zero_grad()
        loss = wrapped(1.0 + dist.get_rank())
        sleep_until(starts_s[-1] + STEP_S / 3)
        loss.backward()
    starts_s.append(time.perf_counter())
    mean = torch.tensor((1 + dist.get_world_size()) / 2)
    drifting.require_close(name, (weight.grad for weight in model.weights), [mean] * TENSORS, drifting.EXACT)
    return summarise(starts_s[2:], period=1)


def variants() -> dict[str, Callable]:
    # torchft's delay must be shorter than the gap between two fragments.
    streaming = partial(
        peers.DILOCO["torchft DiLoCo"], fragments=PERIOD // OVERLAP_STEPS, delay=OVERLAP_STEPS - 1
    )
    others = peers.AVERAGING | peers.DILOCO | {f"torchft DiLoCo, delay {OVERLAP_STEPS - 1}": streaming}
    del others["torchft LocalSGD"]
    overlapped = partial(with_paceline, overlap_steps=OVERLAP_STEPS)
    return {
        "DistributedDataParallel, bucket views": ddp,
        **{name: partial(with_peer, peer=peer) for name, peer in others.items()},
        "Paceline diloco": with_paceline,
        "Paceline diloco, int8": partial(with_paceline, compress="int8"),
        f"Paceline diloco, overlap {OVERLAP_STEPS}": overlapped,
        f"Paceline diloco, int8, overlap {OVERLAP_STEPS}": partial(overlapped, compress="int8"),
        "Paceline diloco, auto": partial(with_paceline, every="auto"),
    }


def main() -> None:
    dist.init_process_group("gloo")
    write_result(
        {name: train(name, models.EqualTensors(TENSORS, MODEL_BYTES)) for name, train in variants().items()}
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
