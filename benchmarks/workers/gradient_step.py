"""Worker: the time of a whole training step that syncs its gradients, beside DistributedDataParallel's."""

import sys
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import paceline
from benchlib import models
from benchlib.drifting import require_close
from benchlib.measuring import interleaved_ms, scratch_run, write_result

ALONE, DDP, BUCKET_VIEWS = "No sync", "DistributedDataParallel", "DistributedDataParallel, bucket views"
# Paceline meters every op of the process in its first three steps, so no other variant runs meanwhile.
CHECKED_STEPS = 3
HOST_REPEATS, LINK_REPEATS = 41, 5
# Its backward pass is long enough to hide much of the transfer.
LINK_BATCH = 8


def build(model_name: str) -> tuple[nn.Module, torch.optim.Optimizer]:
    """Return a model and an optimizer with a learning rate of 0, so that all variants' gradients agree."""
    model = models.build(model_name)
    if isinstance(model, models.Transformer):
        model.tokens.weight.data.mul_(0.02)  # Otherwise the softmax saturates, and the gradients vanish.
    return model, torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)


def plain_step(model, optimizer, batch: Tensor, after_backward=lambda: None) -> None:
    optimizer.zero_grad()
    model(batch).backward()
    after_backward()
    optimizer.step()


def alone(model, optimizer, batches) -> Iterator[None]:
    """Train with no sync. Like the other variants, this takes one step at each `next` after the first."""
    for batch in batches:
        yield
        plain_step(model, optimizer, batch)


def ddp(model, optimizer, batches, **options) -> Iterator[None]:
    return alone(DistributedDataParallel(model, **options), optimizer, batches)


class OwnBatches:
    """A rank's own batches. Their number is known, as a data set's is, so a step needs no host all-gather."""

    def __init__(self, batches: Iterator[Tensor]) -> None:
        self._batches = list(batches)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._batches)


def with_paceline(
    model, optimizer, batches, own_loop: bool = False, is_stream: bool = False, **settings
) -> Iterator[None]:
    with scratch_run(device="cpu", sync=paceline.Gradient(**settings)) as run:
        run.attach(model, optimizer)
        for batch in run.batches(batches if is_stream else OwnBatches(batches)):
            # Paceline watches every module's calls until its own model's next, which would slow the peers.
            run._runtime.memory._phases.evals.disarm()
            yield
            if own_loop:
                plain_step(model, optimizer, batch, run.sync_gradients)
            else:
                run.step(model, batch)


PEERS = {DDP: ddp, BUCKET_VIEWS: partial(ddp, gradient_as_bucket_view=True)}
ON_ONE_HOST = {
    "run.step, shared memory": partial(with_paceline, transport="shared"),
    "run.step, gloo": partial(with_paceline, transport="collective"),
    "run.step, gloo, on a stream": partial(with_paceline, transport="collective", is_stream=True),
}
ON_THE_LINK = {
    "Own loop with run.sync_gradients": partial(with_paceline, own_loop=True),
    "run.step": with_paceline,
    "run.step, int8": partial(with_paceline, compress="int8"),
    "run.step, int3": partial(with_paceline, compress="int3"),
}
# As shares of the largest gradient. A value is rounded twice, each time by less than a level.
TOLERANCES = {"run.step, int8": 0.02, "run.step, int3": 0.75}


def warm_up(steps: Iterator[None], model: nn.Module) -> Iterator[Tensor]:
    """Take the first steps, and yield the gradients of each."""
    next(steps)
    for _ in range(CHECKED_STEPS):
        next(steps)
        yield nn.utils.parameters_to_vector(weight.grad for weight in model.parameters())


def require_synced(name: str, found: list[Tensor], means: list[Tensor]) -> None:
    """Check that all ranks hold the same gradients, and that these are near the mean in norm.

    Under int3, one value's tolerance is so wide that unsynced or zeroed gradients could pass it.
    """
    for own, mean in zip(found, means, strict=True):
        dist.broadcast(first := own.clone(), 0)
        require_close(name, [own], [first], 0.0)
        if not (share := (own - mean).norm() / mean.norm()) < 0.6:
            raise AssertionError(f"{name} gave gradients that are off by {share:.2f} of their norm.")


def step_ms(model_name: str, ours: dict, batch_size: int, repeats: int) -> dict[str, float]:
    """Check each variant's first gradients, and return the median time of its step."""
    own_seed = torch.Generator().manual_seed(dist.get_rank())
    # A last, untimed step lets each loop end as it normally does.
    sizes = [1] * CHECKED_STEPS + [batch_size] * repeats + [1]
    batches = [torch.randint(1000, (size, models.LENGTH), generator=own_seed) for size in sizes]
    steps, means, largest = {}, [], torch.zeros(())
    for name, variant in ({ALONE: alone} | PEERS | ours).items():
        model, optimizer = build(model_name)
        steps[name] = variant(model, optimizer, iter(batches))
        if name == ALONE:
            for gradients in warm_up(steps[name], model):
                dist.all_reduce(largest := largest.max(gradients.abs().max()), dist.ReduceOp.MAX)
                dist.all_reduce(gradients.div_(dist.get_world_size()))
                means.append(gradients)
        else:
            tolerance = largest.item() * TOLERANCES.get(name, 1e-5)
            require_close(name, found := list(warm_up(steps[name], model)), means, tolerance)
            require_synced(name, found, means)
    times = interleaved_ms({name: partial(next, step) for name, step in steps.items()}, repeats, warm_ups=0)
    for name in reversed(ours):
        next(steps[name], None)
    return times


def main(case: str, *names: str) -> None:
    dist.init_process_group("gloo")
    if case == "link":
        write_result({"large": step_ms("large", ON_THE_LINK, LINK_BATCH, LINK_REPEATS)})
    else:
        names = names or (*models.SHAPES, "tiny")
        write_result({name: step_ms(name, ON_ONE_HOST, models.BATCH, HOST_REPEATS) for name in names})
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
