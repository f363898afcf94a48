"""Worker: trains the byte model on two ranks of unequal speed, which swap their speeds after one epoch.

Each step is stretched with sleep to the time that a GPU would take: a fixed part, and a part per example.
"""

import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

from benchlib.measuring import scratch_run, write_result
from benchlib.tasks import Task, loss_of

FIXED_S, EXAMPLE_S = 0.005, 0.0025
STEPS, BATCH_SIZE = 40, 32
TASK = Task(is_text=True, width=32, batch=2 * BATCH_SIZE, length=16)


def seconds_for(examples: int, slowness: float) -> float:
    return slowness * (FIXED_S + EXAMPLE_S * examples)


class Training:
    """The same start for every method, and the time at which each of this rank's steps has ended."""

    def __init__(self, slowness: float) -> None:
        torch.manual_seed(0)
        examples, self.held_out = TASK.examples(2 * STEPS)
        self.halves = [torch.utils.data.TensorDataset(*examples[at::2]) for at in range(2)]
        self.model, self._slowness = TASK.model(), slowness
        # With ReLU, a rounding error can switch a unit on, and then hides how close two runs are.
        for block in self.model.blocks:
            block.activation, block.activation_relu_or_gelu = F.gelu, 2
        self.model.tokens.register_forward_hook(self._sleep_in_backward)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        # For each epoch, when it began, and then each step's end and its examples.
        self.epochs: list[list[tuple[float, int]]] = []

    def timed(self, batches: Iterator[list[Tensor]]) -> Iterator[list[Tensor]]:
        self.epochs.append(steps := [(time.monotonic(), 0)])
        for batch in batches:
            yield batch
            steps.append((time.monotonic(), len(batch[0])))

    def _sleep_in_backward(self, first_layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        is_slow = len(self.epochs) % 2 == dist.get_rank()
        ends = time.monotonic() + seconds_for(len(output), self._slowness if is_slow else 1)
        if output.requires_grad:
            output.register_hook(lambda _: time.sleep(max(0.0, ends - time.monotonic())))


def with_paceline(training: Training, sync: dict[str, Any]) -> None:
    with scratch_run(device="cpu", sync=sync, data={"batch_size": BATCH_SIZE, "shuffle": False}) as run:
        run.attach(training.model, training.optimizer)
        for epoch in run.epochs(2):
            for batch in training.timed(run.batches(training.halves[epoch])):
                run.step(lambda batch: loss_of(training.model, batch), batch)


def with_ddp(training: Training) -> None:
    model = DistributedDataParallel(training.model, broadcast_buffers=False, gradient_as_bucket_view=True)
    for half in training.halves:
        starts = range(dist.get_rank() * BATCH_SIZE, len(half), TASK.batch)
        for batch in training.timed(half[start : start + BATCH_SIZE] for start in starts):
            training.optimizer.zero_grad()
            loss_of(model, batch).backward()
            training.optimizer.step()


def outcome_of(slowness: float, sync: dict[str, Any] | None) -> dict[str, Any]:
    training = Training(slowness)
    with_paceline(training, sync) if sync else with_ddp(training)
    cuts = [(seconds_for(size, 1), seconds_for(TASK.batch - size, slowness)) for size in range(TASK.batch)]
    with torch.no_grad():
        return {
            "epochs": training.epochs,
            "ideal": TASK.batch / min(map(max, cuts)),
            "loss": loss_of(training.model, training.held_out.tensors).item(),
            "weights": parameters_to_vector(training.model.parameters()).tolist(),
        }


def main(cases: str) -> None:
    dist.init_process_group("gloo")
    write_result([outcome_of(*case) for case in json.loads(cases)])
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
