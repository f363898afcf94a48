"""Worker: trains a task's model once for each trial given, and scores it on held-out examples.

A seed fixes the first weights, the held-out text and the order of the examples, for every method alike.
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import (
    PostLocalSGDState,
    post_localSGD_hook,
)
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchlib import peers
from benchlib.measuring import kept_run, metrics_in, private_address, write_result
from benchlib.tasks import TASKS, loss_of

SCORED_AT_ONCE, LR_WARMUP_STEPS = 128, 20
BETA1S, BETA2S, LR_FACTOR = (0.0, 0.5, 0.9), (0.99, 0.999), 1.5


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The settings of one training run."""

    task: str
    # A key of PEERS, or None for Paceline.
    peer: str | None = None
    # Paceline's `sync` keys, or the peer's arguments.
    sync: dict[str, Any]
    lr: float
    beta1: float
    beta2: float
    seed: int
    steps: int
    scores: int = 1
    held_out: int | None = None
    # Whether Muon trains the hidden matrices, with beta1 as its momentum.
    muon: bool = False


class Training:
    """The model, data and optimizers that every method starts from, and the loss curve that it records."""

    def __init__(self, trial: Trial) -> None:
        torch.manual_seed(trial.seed)
        self.trial, self.task = trial, TASKS[trial.task]
        self.train_set, held_out = self.task.examples(trial.steps)
        starts = range(0, trial.held_out or len(held_out), SCORED_AT_ONCE)
        self.held_out = [held_out[start : start + SCORED_AT_ONCE] for start in starts]
        self.model = self.task.model()
        self.optimizers = self._optimizers()
        self.schedulers = [
            torch.optim.lr_scheduler.LambdaLR(
                each, lambda step: min((step + 1) / LR_WARMUP_STEPS, 1 - step / trial.steps)
            )
            for each in self.optimizers
        ]
        # Each score's step, seconds of training and held-out loss.
        self.curve: list[tuple[int, float, float]] = []
        # What all ranks have put on this namespace's wires while they trained, headers included.
        self.wire_bytes = 0

    def next_scored_step(self) -> int:
        return self.trial.steps * (len(self.curve) + 1) // self.trial.scores

    def start_clock(self) -> None:
        dist.barrier()
        self._started_s, self._wire_before = time.perf_counter(), _wire_bytes()

    def record(self, step: int) -> None:
        """Add a score to the curve. The clock runs until the slowest rank is here, and stops for scoring."""
        dist.barrier()
        paused_s = time.perf_counter()
        self.wire_bytes += _wire_bytes() - self._wire_before
        dist.barrier()
        self.curve.append((step, paused_s - self._started_s, self.score()))
        self._started_s, self._wire_before = self._started_s + time.perf_counter() - paused_s, _wire_bytes()

    @torch.no_grad()
    def score(self) -> float:
        """Return the held-out loss of the ranks' mean weights."""
        rank, ranks, model = dist.get_rank(), dist.get_world_size(), self.task.model().eval()
        weights = parameters_to_vector(self.model.parameters())
        dist.all_reduce(ends := torch.stack([weights.sum(), -weights.sum()]), dist.ReduceOp.MAX)
        if ends.sum():
            dist.all_reduce(weights.div_(ranks))
        vector_to_parameters(weights, model.parameters())
        losses = (loss_of(model, batch) * len(batch[0]) for batch in self.held_out[rank::ranks])
        dist.all_reduce(total := sum(losses, torch.zeros(())))
        return total.item() / sum(len(batch[0]) for batch in self.held_out)

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        trial, named = self.trial, dict(self.model.named_parameters())
        hidden = [
            named.pop(name) for name in [*named] if trial.muon and "blocks" in name and named[name].dim() == 2
        ]
        optimizers = [torch.optim.AdamW(named.values(), trial.lr, (trial.beta1, trial.beta2), fused=True)]
        if hidden:
            options = {"weight_decay": 0.01, "momentum": trial.beta1, "adjust_lr_fn": "match_rms_adamw"}
            optimizers.append(torch.optim.Muon(hidden, trial.lr, **options))
        return optimizers


def _wire_bytes() -> int:
    return psutil.net_io_counters().bytes_sent if private_address() else 0


def with_paceline(training: Training, name: str) -> float:
    """Train with Paceline, and return the mean of the `sync_bytes` of the ranks."""
    trial, model, ranks = training.trial, training.model, dist.get_world_size()
    data = {"batch_size": training.task.batch // ranks, "shuffle": False}
    sync = {"transport": "collective"} | trial.sync
    with kept_run(name, device="cpu", seed=trial.seed, sync=sync, data=data) as run:
        schedulers = {f"of{at}_scheduler": each for at, each in enumerate(training.schedulers)}
        run.attach(model, *training.optimizers, **schedulers)
        training.start_clock()
        for batch in run.batches(training.train_set):
            if run.steps == training.next_scored_step() < trial.steps:
                training.record(run.steps)
            run.step(lambda batch: loss_of(model, batch), batch, training.optimizers)
        training.record(trial.steps)
    dist.barrier()
    return sum(row.get("sync_bytes", 0) for row in metrics_in(run.dir)) / ranks


def train_plainly(training: Training, model: nn.Module, step: Callable[[], object] | None = None) -> None:
    """Run a peer's loop over the batches that Paceline would give this rank."""
    batch, rank = training.task.batch, dist.get_rank()
    size = batch // dist.get_world_size()
    training.start_clock()
    for done in range(1, training.trial.steps + 1):
        start = (done - 1) * batch + rank * size
        model.zero_grad()
        loss_of(model, training.train_set[start : start + size]).backward()
        for each in [step] if step else [optimizer.step for optimizer in training.optimizers]:
            each()
        for scheduler in training.schedulers:
            scheduler.step()
        if done == training.next_scored_step():
            training.record(done)


def wrapped(model: nn.Module, **options: float) -> DistributedDataParallel:
    # The one buffer is a constant mask, so sending it at every step would only slow the peer down.
    return DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True, **options)


def ddp(training: Training) -> None:
    train_plainly(training, wrapped(training.model))


def power_sgd(training: Training, rank: int, warmup_steps: int) -> None:
    # With several buckets, the hook's chained collectives can hang over gloo.
    model = wrapped(training.model, bucket_cap_mb=1024)
    model.register_comm_hook(PowerSGDState(None, rank, start_powerSGD_iter=warmup_steps), powerSGD_hook)
    train_plainly(training, model)


def post_local_sgd(training: Training, every: int, warmup_steps: int) -> None:
    model = wrapped(training.model)
    # Its default subgroup is the whole host, within which it would go on averaging gradients.
    state = PostLocalSGDState(None, None, warmup_steps, post_local_gradient_allreduce=False)
    model.register_comm_hook(state, post_localSGD_hook)
    optimizer = PostLocalSGDOptimizer(*training.optimizers, PeriodicModelAverager(every, warmup_steps))
    train_plainly(training, model, optimizer.step)


def accelerate_local_sgd(training: Training, every: int) -> None:
    from accelerate import Accelerator, DistributedDataParallelKwargs
    from accelerate.local_sgd import LocalSGD

    accelerator = Accelerator(
        cpu=True, kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)]
    )
    model, optimizer = accelerator.prepare(training.model, *training.optimizers)
    with LocalSGD(accelerator, model, local_sgd_steps=every) as local_sgd:
        train_plainly(training, model, lambda: (optimizer.step(), local_sgd.step()))


def torchft_diloco(training: Training, **options: float) -> None:
    with peers.torchft_diloco(training.model, *training.optimizers, **options):
        train_plainly(training, training.model)


PEERS = {
    peer.__name__: peer for peer in (ddp, power_sgd, post_local_sgd, accelerate_local_sgd, torchft_diloco)
}
RUNS = iter(range(sys.maxsize))


def outcome_of(trial: Trial) -> dict[str, Any]:
    training, ranks = Training(trial), dist.get_world_size()
    if trial.peer:
        PEERS[trial.peer](training, **trial.sync)
    sent_bytes = None if trial.peer else with_paceline(training, f"trial{next(RUNS)}")
    ring_bytes = 2 * (ranks - 1) / ranks * sum(each.nbytes for each in training.model.parameters())
    return {
        "curve": training.curve,
        "saving": sent_bytes and trial.steps * ring_bytes / sent_bytes,
        "wire_bytes": training.wire_bytes,
    }


def search(best: Trial) -> list[tuple[dict[str, Any], float]]:
    """Try each beta1, then move the rate while that helps, then try each beta2. Return all that was tried."""
    tried: list[tuple[Trial, float]] = []

    def best_after(**choices: list[float]) -> Trial:
        ((key, values),) = choices.items()
        for trial in (replace(best, **{key: value}) for value in values):
            if all(trial != other for other, _ in tried):
                tried.append((trial, torch.tensor(outcome_of(trial)["curve"][-1][2]).nan_to_num(99).item()))
        return min(tried, key=lambda pair: pair[1])[0]

    best = best_after(beta1=BETA1S)
    first_lr = best.lr
    for factor in (LR_FACTOR, 1 / LR_FACTOR):
        lr = first_lr
        while best.lr == lr:
            best = best_after(lr=[lr := float(f"{lr * factor:.1e}")])
    best_after(beta2=BETA2S)
    return [(asdict(trial), loss) for trial, loss in tried]


def main(mode: str, *trials: str) -> None:
    # Denormal numbers would slow some runs on a CPU, whatever their method.
    torch.set_flush_denormal(True)
    dist.init_process_group("gloo")
    write_result(
        [{"train": outcome_of, "search": search}[mode](Trial(**json.loads(each))) for each in trials]
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
