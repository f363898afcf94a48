"""Worker: trains the example's byte model once for each trial given, and scores it on held-out text.

A seed fixes the first weights, the held-out text and the order of the examples, for every method alike.
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import (
    PostLocalSGDState,
    post_localSGD_hook,
)
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import DataLoader, TensorDataset

from benchlib import peers
from benchlib.measuring import kept_run, metrics_in, write_result
from text_data import load_examples
from train_bytes import ByteTransformer

LAYERS, HEADS = 2, 4
DRAWN, SCORED_AT_ONCE = 20_000, 32
LR_WARMUP_STEPS = 20


@dataclass(kw_only=True)
class Trial:
    """The settings of one training run."""

    # A key of PEERS, or None for Paceline.
    peer: str | None = None
    # Paceline's `sync` keys, or the peer's arguments.
    sync: dict[str, Any]
    lr: float
    seed: int
    steps: int
    # Examples in a step, over all ranks.
    batch: int
    width: int
    length: int
    score_every: int
    held_out: int = 512


class Training:
    """The model, data and optimizer that every method starts from, and the loss curve that it records."""

    def __init__(self, trial: Trial) -> None:
        torch.manual_seed(trial.seed)
        train_set, valid_set = load_examples(None, trial.length, DRAWN)
        self.trial = trial
        self.train_set = TensorDataset(*train_set[: trial.steps * trial.batch])
        self.valid_set = TensorDataset(*valid_set[: trial.held_out])
        assert len(self.train_set) == trial.steps * trial.batch, "The text is too short for one epoch."
        self.model = self.build_model()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=trial.lr, fused=True)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min((step + 1) / LR_WARMUP_STEPS, 1 - step / trial.steps)
        )
        self.parameter_bytes = sum(parameter.nbytes for parameter in self.model.parameters())
        # Each score's step, seconds of training and held-out loss.
        self.curve: list[tuple[int, float, float]] = []

    def build_model(self) -> nn.Module:
        return ByteTransformer(self.trial.length, self.trial.width, LAYERS, HEADS)

    def next_scored_step(self) -> int:
        return self.trial.score_every * (len(self.curve) + 1)

    def start_clock(self) -> None:
        dist.barrier()
        self._started_s = time.perf_counter()

    def record(self, step: int, score: Callable[[], float]) -> None:
        """Add a score to the curve. The clock runs until the slowest rank is here, and stops for scoring."""
        dist.barrier()
        paused_s = time.perf_counter()
        self.curve.append((step, paused_s - self._started_s, score()))
        self._started_s += time.perf_counter() - paused_s


def loss_of(model: nn.Module, batch: list[Tensor]) -> Tensor:
    text, following = batch
    return F.cross_entropy(model(text).flatten(0, 1), following.flatten())


def with_paceline(training: Training, name: str) -> float:
    """Train with Paceline. Like every method here, return the mean of the bytes that each rank sent."""
    trial, model, ranks = training.trial, training.model, dist.get_world_size()
    data = {"batch_size": trial.batch // ranks, "shuffle": False}
    with kept_run(name, device="cpu", seed=trial.seed, sync=trial.sync, data=data) as run:

        def score() -> float:
            held_out = DataLoader(training.valid_set, SCORED_AT_ONCE)
            return run.evaluate(lambda batch: {"loss": loss_of(model, batch)}, held_out)["loss"]

        run.attach(model, training.optimizer, scheduler=training.scheduler)
        training.start_clock()
        for batch in run.batches(training.train_set):
            if run.due(trial.score_every) and (step := training.next_scored_step()) < trial.steps:
                training.record(step, score)
            run.step(lambda batch: loss_of(model, batch), batch)
        training.record(trial.steps, score)
    dist.barrier()
    return sum(row.get("sync_bytes", 0) for row in metrics_in(run.dir)) / ranks


def score_mean(training: Training) -> float:
    """Return the held-out loss of the ranks' mean weights, which is what `run.evaluate` scores too."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model = training.build_model().eval()
    with torch.no_grad():
        weights = parameters_to_vector(training.model.parameters())
        dist.all_reduce(weights)
        vector_to_parameters(weights / ranks, model.parameters())
        batches = list(DataLoader(training.valid_set, SCORED_AT_ONCE))
        total = sum(loss_of(model, batch) for batch in batches[rank::ranks])
        dist.all_reduce(total)
    return total.item() / len(batches)


def train_plainly(training: Training, model: nn.Module, step: Callable[[], object]) -> None:
    """Run a peer's loop over the batches that Paceline would give this rank."""
    trial, rank, ranks = training.trial, dist.get_rank(), dist.get_world_size()
    size = trial.batch // ranks
    training.start_clock()
    for done in range(1, trial.steps + 1):
        start = (done - 1) * trial.batch + rank * size
        training.optimizer.zero_grad()
        loss_of(model, training.train_set[start : start + size]).backward()
        step()
        training.scheduler.step()
        if done in (training.next_scored_step(), trial.steps):
            training.record(done, lambda: score_mean(training))


def ring_bytes(training: Training, all_reduces: int) -> float:
    """Return the bytes that a rank sends in that many ring all-reduces of the parameters."""
    ranks = dist.get_world_size()
    return all_reduces * 2 * (ranks - 1) / ranks * training.parameter_bytes


def wrapped(model: nn.Module) -> DistributedDataParallel:
    # The one buffer is a constant mask, so sending it at every step would only slow the peer down.
    return DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)


def ddp(training: Training) -> float:
    train_plainly(training, wrapped(training.model), training.optimizer.step)
    return ring_bytes(training, training.trial.steps)


def post_local_sgd(training: Training, every: int, warmup_steps: int) -> float:
    model = wrapped(training.model)
    # Its default subgroup is the whole host, within which it would go on averaging gradients.
    state = PostLocalSGDState(None, None, warmup_steps, post_local_gradient_allreduce=False)
    model.register_comm_hook(state, post_localSGD_hook)
    optimizer = PostLocalSGDOptimizer(training.optimizer, PeriodicModelAverager(every, warmup_steps))
    train_plainly(training, model, optimizer.step)
    return ring_bytes(training, warmup_steps + len(range(warmup_steps, training.trial.steps, every)))


def accelerate_local_sgd(training: Training, every: int) -> float:
    from accelerate import Accelerator, DistributedDataParallelKwargs
    from accelerate.local_sgd import LocalSGD

    accelerator = Accelerator(
        cpu=True, kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)]
    )
    model, optimizer = accelerator.prepare(training.model, training.optimizer)
    with LocalSGD(accelerator, model, local_sgd_steps=every) as local_sgd:
        train_plainly(training, model, lambda: (optimizer.step(), local_sgd.step()))
    return ring_bytes(training, training.trial.steps // every)


def torchft_diloco(training: Training, every: int) -> float:
    with peers.torchft_diloco(training.model, training.optimizer, every):
        train_plainly(training, training.model, training.optimizer.step)
    return ring_bytes(training, training.trial.steps // every)


PEERS = {peer.__name__: peer for peer in (ddp, post_local_sgd, accelerate_local_sgd, torchft_diloco)}


def outcome_of(trial: Trial, name: str) -> dict[str, Any]:
    training = Training(trial)
    sent_bytes = PEERS[trial.peer](training, **trial.sync) if trial.peer else with_paceline(training, name)
    return {"curve": training.curve, "sent_bytes": sent_bytes}


def main(*trials: str) -> None:
    # Denormal numbers would slow some runs on a CPU, whatever their method.
    torch.set_flush_denormal(True)
    dist.init_process_group("gloo")
    write_result([outcome_of(Trial(**json.loads(trial)), f"trial{at}") for at, trial in enumerate(trials)])
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
