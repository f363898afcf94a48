"""`paceline.Run`: what a training script calls."""

import atexit
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from paceline.config import Config
from paceline.data.inspection import Collate, Count, check_source
from paceline.data.micro_batches import Split
from paceline.errors import PacelineError
from paceline.report.html import inline_html
from paceline.runtime.attach import Training
from paceline.runtime.startup import Origin, Runtime
from paceline.runtime.teardown import Teardown
from paceline.settings import check_integer
from paceline.sync.collectives import Collectives
from paceline.trackers import Target
from paceline.train.evaluation import ScoreFn
from paceline.train.step.optimizers import Choice
from paceline.train.step.stepper import LossFn

T = TypeVar("T")

_NOT_CLOSED = "The script ended without run.close(), so the run has no final model. Call run.close() last."


class Run:
    """One training run on this rank. Use it in `with`, or `start` it, or get it from `@paceline.main`.

    Every rank must make the same calls in the same order, but for `log`, `stop` and an asynchronous rule's
    `sync`. If they do not, or if one rank fails, all raise a `PacelineError` that names the rank.
    """

    def __init__(self, config: Config | None = None) -> None:
        if config is not None and not isinstance(config, Config):
            raise PacelineError(f"Run got a {type(config).__name__}. Give it a paceline.Config.")
        self._config = config or Config()
        self._origin: Origin | None = None
        self._started: Runtime | None = None
        self._has_ended = False

    def __enter__(self) -> Self:
        if self._started is not None:
            raise PacelineError("This run has already started. Make a new paceline.Run for each run.")
        self._started = runtime = Runtime(self._config, self._origin)
        self._teardown = Teardown(runtime)
        try:
            runtime.start(self._teardown)
        except BaseException as error:
            self._has_ended = True
            self._teardown.fail(error)
            runtime.close()
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._end(error)

    def start(self) -> Self:
        """Start the run as `with` does, for a flat script or a notebook. End it with `close`."""
        self.__enter__()
        atexit.register(self._end_at_exit)
        return self

    def close(self) -> None:
        """End the run as leaving `with` does: sync the ranks a last time, and write the model and the report.

        While an exception is being handled, as in a `finally` block, the run ends as failed.
        """
        error = None if isinstance(sys.exception(), StopIteration) else sys.exception()
        self._end(error)

    @property
    def rank(self) -> int:
        return self._runtime.worker.rank

    @property
    def world_size(self) -> int:
        return self._runtime.worker.size

    @property
    def device(self) -> torch.device:
        return self._runtime.worker.device

    @property
    def island_mesh(self) -> DeviceMesh:
        """The ranks of this rank's island, as the mesh for `fully_shard`. It is there before `attach`."""
        return self._runtime.island_mesh()

    @property
    def dir(self) -> Path:
        """The run's folder, which is the same on every rank."""
        return self._runtime.writer.dir

    @property
    def steps(self) -> int:
        """This rank's finished steps, so not the current one."""
        if training := self._runtime.training:
            training.checkpoints.note_read(sys._getframe(1).f_lineno, is_count=True)
        return self._runtime.clock.steps

    @property
    def batch_size(self) -> int:
        """Examples per rank in one batch: what was found, under `data.batch_size=auto`."""
        return self._runtime.sources.own_batch_size

    @property
    def is_trial(self) -> bool:
        """True in the processes that measure the baseline or try batch sizes. Skip trackers there."""
        return self._runtime.trial is not None

    @property
    def stopped(self) -> bool:
        """Whether training has ended early. It changes on all ranks together, when their loop ends."""
        if training := self._runtime.training:
            training.checkpoints.note_read(sys._getframe(1).f_lineno, is_count=False)
        return self._runtime.coordinator.stop_is_agreed

    @property
    def scaler(self) -> torch.amp.GradScaler:
        """The gradient scaler for an own loop. It does nothing unless `precision=fp16`."""
        return self._runtime.scaler

    def attach(self, model: nn.Module, *optimizers: Optimizer, **stateful: Any) -> None:
        """Give every rank rank 0's weights and buffers. Nothing is wrapped or replaced.

        Keywords are saved with checkpoints, and if `run_dir` has one, all of these are restored from it.
        `run.step` steps what is attached as `scheduler`, or under a name that ends in `_scheduler`.
        """
        if self._runtime.training is not None:
            raise PacelineError("run.attach was already called. Put several networks in one nn.ModuleDict.")
        for value, kind in [(model, nn.Module), *((optimizer, Optimizer) for optimizer in optimizers)]:
            if not isinstance(value, kind):
                raise PacelineError(
                    f"run.attach got a {type(value).__name__} where it needs a torch {kind.__name__}. Call "
                    "run.attach(model, optimizer, scheduler=scheduler), "
                    "with several networks in one nn.ModuleDict."
                )
        self._runtime.attach(model, optimizers, stateful, self._teardown)

    def epochs(self, n: int) -> Iterator[int]:
        """Count from 0 to n - 1, or on from a checkpoint. The sync period runs on across epochs."""
        return self._attached("epochs").loops.epochs(check_integer("run.epochs: n", n, least=0))

    def batches(self, source: Any, collate_fn: Collate = None, *, count: Count = None) -> Iterator[Any]:
        """Yield one epoch of `source`'s batches, on this rank's device. Syncs happen between the steps.

        When the outermost of `epochs` and `batches` ends, every rank holds the consensus model.
        `count(batch)` gives a batch's examples, for a source that Paceline cannot count.
        """
        check_source(source, collate_fn)
        return self._attached("batches").loops.batches(source, collate_fn, count)

    def steps_per_epoch(self, source: Any) -> int:
        """Return how many batches one epoch gives this rank. It works before `attach`, for schedules.

        There, a run resumed on other ranks gets the first run's count, and `step` paces schedulers to match.
        """
        steps = self._runtime.sources.promise_steps(source)
        if steps is None:
            raise PacelineError(
                f"This {type(source).__name__} has no length, so its steps cannot be counted. "
                "Give it a __len__, or give the schedule a number of steps yourself."
            )
        return self._runtime.schedule_scale.answer(steps) if self._runtime.training is None else steps

    def step(
        self,
        loss_fn: LossFn,
        batch: Any,
        optimizer: Choice = None,
        *,
        split: Split = None,
    ) -> Tensor:
        """Clear the gradients, compute them in micro-batches, sync and clip them, and step the optimizer.

        `loss_fn(batch)` returns a mean loss, or `(loss, weight)`. The result is the batch's detached loss.
        `split(batch, size)` yields `(micro_batch, examples)`, for a batch that Paceline cannot cut.
        `optimizer` may be a list. Schedulers step too. Outside `batches`, each call counts as a step.
        """
        training = self._outside_abandoned_loops("step")
        if training.engine.checks.is_evaluating or not training.lone_steps.is_between_calls:
            return training.stepper.step(loss_fn, batch, optimizer, split)
        with training.lone_steps.step(batch):
            return training.stepper.step(loss_fn, batch, optimizer, split)

    def end_step(self, examples: int | None = None) -> None:
        """End a step of a loop with no `batches`. Syncs, checkpoints, stops and measurements happen here.

        `examples` is how many this rank trained on, for the report. After `step`, it counts no second step.
        """
        if examples is not None:
            examples = check_integer("run.end_step: examples", examples, least=0)
        self._outside_abandoned_loops("end_step").lone_steps.end_step(examples)

    def forward(self) -> AbstractContextManager[Any]:
        """Return the context for an own loop's forward pass: autocast by `precision`, and `memory.budget`."""
        training = self._runtime.training
        return training.stepper.forward() if training else self._runtime.autocast()

    def sync_gradients(self, optimizer: Choice = None, weight: float | Tensor | None = None) -> None:
        """Average an own loop's gradients over the ranks, if the rule needs that. Call it before clipping.

        `weight` is this rank's share of the mean, such as a token count. The default is the batch's examples.
        """
        self._attached("sync_gradients").stepper.sync_gradients(optimizer, weight)

    def backward(self, loss: Tensor, optimizer: Choice = None, weight: float | Tensor | None = None) -> None:
        """Do `scaler.scale(loss).backward()` and `sync_gradients` in one, so that the two can overlap."""
        self._attached("backward").stepper.backward(loss, optimizer, weight)

    def evaluate(
        self, fn: ScoreFn, source: Any, collate_fn: Collate = None, *, count: Count = None
    ) -> dict[str, float]:
        """Score the consensus model on each example once. It never changes training.

        `fn(batch)` returns a dict of means, or of `(mean, weight)`. Every rank gets the same result.
        """
        training = self._outside_abandoned_loops("evaluate")
        training.checkpoints.begin_evaluation()
        with training.engine.evaluating():
            return training.evaluator.evaluate(fn, source, collate_fn, count)

    def due(self, n: int) -> bool:
        """Return True about every n steps, on all ranks together, to guard `evaluate` in an epoch."""
        return self._runtime.clock.due(check_integer("run.due: n", n, least=1))

    def log(self, named: Mapping[str, Any] | None = None, /, **values: Any) -> None:
        """Record numbers or strings in metrics.jsonl, without waiting for other ranks or for the GPU.

        Give them as keywords, or as a dict for names such as `train/loss`.
        """
        if named is not None:
            if not isinstance(named, Mapping):
                raise PacelineError(
                    f"run.log got a {type(named).__name__} with no name. Write run.log(loss=loss)."
                )
            values = {str(name): value for name, value in named.items()} | values
        # Reading a value would end a calibration's steps on fake tensors.
        if not self._runtime.is_calibration:
            self._runtime.metrics.log(self._runtime.clock.steps, values)

    def log_to(self, target: Target) -> None:
        """Send the ranks' means of what is logged to `"wandb"`, `"mlflow"` or `target(step, metrics)`.

        Rank 0 does so on a thread, and has delivered all by the time that the run has closed.
        """
        self._runtime.report.log_to(target)

    def sync(self) -> None:
        """Sync now. The ranks count equally if none has finished a step since the last sync.

        Under an asynchronous rule this is the calling rank's own exchange with the centre.
        """
        self._outside_abandoned_loops("sync").engine.sync_now()

    def save(self) -> None:
        """Take a checkpoint: at once between steps, and inside one when it ends."""
        training = self._outside_abandoned_loops("save")
        if not self.is_trial:
            training.lone_steps.save()

    def stop(self) -> None:
        """End training on all ranks, once each has finished the steps that any has begun."""
        if training := self._runtime.training:
            training.checkpoints.stop()
        else:
            self._runtime.stopper.request()

    def all_reduce(self, tensor: Tensor | float, op: Any = "sum") -> Tensor:
        """Return a new tensor: the sum, mean, max, min or prod over the ranks.

        `op` may be a torch ReduceOp.
        """
        return self._collectives.all_reduce(tensor, op)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks.

        GPU tensors in it arrive on this rank's GPU.
        """
        return self._collectives.gather(value)

    def main_first(self) -> AbstractContextManager[None]:
        """Let one rank on each node run the block first, as for a download, and the others afterwards."""
        return self._collectives.main_first()

    def _repr_html_(self) -> str | None:
        """Return the report as it stands, which a notebook shows."""
        if (runtime := self._started) is None or not runtime.has_started:
            return None
        if not self._has_ended:
            runtime.report.publish()
        return inline_html(runtime.writer.dir)

    @classmethod
    def _from(cls, config: Config, origin: Origin) -> Self:
        """Return a run for `@paceline.main` or a trainer, which know more of it than its config."""
        run = cls(config)
        run._origin = origin
        return run

    def _end(self, error: BaseException | None) -> None:
        if self._has_ended:
            return
        runtime, self._has_ended = self._runtime, True
        atexit.unregister(self._end_at_exit)
        cause = error and runtime.worker.cause_of(error)
        try:
            if cause is None or (isinstance(cause, SystemExit) and not cause.code):
                self._teardown.finish()
            else:
                self._teardown.fail(cause)
        except BaseException as late_error:
            self._teardown.fail(late_error)
            raise
        finally:
            runtime.close()
        if cause is not None and cause is not error:
            raise cause from error
        if runtime.trial and error is None:
            raise SystemExit(0)

    def _end_at_exit(self) -> None:
        """End a run that the script has left open. Only a trial is known to have done all that it meant."""
        error = getattr(sys, "last_value", None) or self._teardown.preemption
        if error is None and not self.is_trial:
            print(error := PacelineError(_NOT_CLOSED), file=sys.stderr)
        notes = len(getattr(error, "__notes__", ()))
        with suppress(BaseException):
            self._end(error)
        # Python has printed the error already, without what the run has added to it.
        for note in getattr(error, "__notes__", ())[notes:]:
            print(note, file=sys.stderr)

    @property
    def _collectives(self) -> Collectives:
        if training := self._runtime.training:
            training.loops.end_abandoned()
        return self._runtime.collectives

    @property
    def _runtime(self) -> Runtime:
        if self._started is None:
            raise PacelineError(
                "This run has not started. Write `with paceline.Run(config) as run:`, or call run.start()."
            )
        return self._started

    def _attached(self, method: str) -> Training:
        if (training := self._runtime.training) is None:
            raise PacelineError(
                f"run.{method} came before run.attach. Call run.attach(model, optimizer) first."
            )
        return training

    def _outside_abandoned_loops(self, method: str) -> Training:
        (training := self._attached(method)).loops.end_abandoned()
        return training
