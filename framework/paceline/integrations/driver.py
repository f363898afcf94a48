"""The driver through which another library's trainer calls the engine."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline._torch import collectives_begun
from paceline.config import Config, to_mapping
from paceline.data.batch import count_examples, tensors_of
from paceline.errors import ConfigError, PacelineError
from paceline.integrations.rank_state import Packed, RankState
from paceline.records.findings import INEXACT
from paceline.run import Run
from paceline.runtime.startup import ForeignTrainer, Origin
from paceline.settings import AUTO, flatten
from paceline.sync.coordinator import Op
from paceline.tensors import parameters_of

log = logging.getLogger(__name__)

# The keys whose work the trainer does. It is an error to set the first kind, since training would differ.
_REFUSED = ("precision", "clip_norm", "data.micro_batch_size", "checkpoint", "stop")
_IGNORED = ("seed", "data")
_STEPS_WITH_COLLECTIVES = 8


def check_config(config: Config | None, own_settings: Mapping[str, str]) -> Config:
    """Refuse what cannot work under a trainer. `own_settings` has what it offers for each of our keys."""
    if config is not None and not isinstance(config, Config):
        raise ConfigError(
            f"The trainer got a {type(config).__name__} for Paceline's config. Give a paceline.Config, such "
            'as Config(sync="diloco") or Config.from_overrides(["sync=diloco"]).'
        )
    config = replace(config or Config())
    if config.sync.asynchronous:
        raise ConfigError(
            f"sync={config.sync.name} is asynchronous, but a trainer gives all ranks equally many steps, and "
            "makes them wait for each other. Choose a synchronous rule, or loop with run.batches."
        )
    if config.sync.balance != "none":
        raise ConfigError(
            f"sync.balance={config.sync.balance} cannot work under a trainer, which gives each rank its "
            "batches itself. Leave it out, or loop with run.batches."
        )
    defaults = flatten(to_mapping(Config()))
    for key, value in flatten(to_mapping(config)).items():
        name = next((each for each in (key, key.partition(".")[0]) if each in _REFUSED + _IGNORED), None)
        if name and value != defaults[key]:
            problem = f"{key}={value} has no effect, since the trainer does that itself."
            if name in _REFUSED or value == AUTO:
                raise ConfigError(f"{problem} Use {own_settings[name]}.")
            log.warning("%s Use %s.", problem, own_settings[name])
    return config


class TrainerDriver:
    """One run, from the start of a trainer's loop to its end. Each optimizer step is one of the run's steps.

    A trainer calls `attach` and perhaps `restore`. For each batch it calls `begin_batch`, and enters
    `forward` and `backward`. It calls `end_step` after each optimizer step, and at last `finish` and `close`.
    """

    def __init__(
        self, config: Config, trainer: ForeignTrainer, command: Sequence[str] | None, device: torch.device
    ) -> None:
        # Each rank is bound to its GPU by now. The ranks' configs must be equal, so that has no index here.
        has_peers = dist.is_initialized() and dist.get_world_size() > 1
        is_gloo = has_peers and "nccl" not in dist.get_backend()
        config = replace(
            config,
            device=device.type if has_peers or device.type == "cpu" else str(device),
            backend="gloo" if is_gloo else config.backend,
        )
        self.run = Run._from(config, Origin({}, command, trainer))
        self._runtime = self.run.__enter__()._runtime
        self._examples = self._steps_with_collectives = self._collectives = 0
        self._consensus: contextlib.ExitStack | None = None
        # This rank's state from before the closing sync, from which a longer run can go on.
        self.last_state: Packed | None = None

    def attach(self, model: nn.Module, optimizers: Sequence[Optimizer], collective_fix: str) -> None:
        self.run.attach(model, *optimizers)
        assert self._runtime.training is not None
        self._training, self._collective_fix = self._runtime.training, collective_fix
        self._engine, self._stepper = self._training.engine, self._training.stepper
        self._state = RankState(self._training.state, self._runtime.config.sync)

    @property
    def is_attached(self) -> bool:
        return self._runtime.training is not None

    @property
    def has_optimized(self) -> bool:
        """Whether an optimizer has stepped since the last `end_step`."""
        return self._runtime.clock.in_step and self._engine.step.has_optimized

    @property
    def is_in_lockstep(self) -> bool:
        """Whether the ranks meet in this step anyway, and so hold equal weights."""
        return self._runtime.sync.is_in_lockstep

    def restore(self, read: Callable[[int], Packed | None], step: int, scaled: Sequence[Any]) -> None:
        """Take each rank's state, once the trainer has loaded its checkpoint of that step."""
        if not self.run.is_trial:
            self._state.restore(read, step, scaled)
            self._training.lone_steps.open()

    def begin_batch(self, batch: Any) -> None:
        examples = int(count_examples(batch) or 1)
        self._examples, self.last_state = self._examples + examples, None
        self._training.lone_steps.begin(batch, examples)
        if budget := self._training.stepper.budget:
            budget.note_batch(tensors_of(batch), examples)

    def forward(self) -> contextlib.AbstractContextManager[Any]:
        return self._stepper.forward() if self._runtime.clock.in_step else contextlib.nullcontext()

    @contextlib.contextmanager
    def backward(self, loss: Tensor, is_last: bool) -> Iterator[None]:
        """Surround a backward pass. If it is a step's last, sync the gradients, during it if possible."""
        stepper, sync = self._stepper, self._stepper.gradient_sync
        optimizers = list(stepper.optimizers) if is_last and sync.is_needed else []
        context: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if overlaps := stepper.syncs_during_backward(optimizers):
            context = sync.during_backward(optimizers[0], None, 1, loss)
        elif len(optimizers) == 1:
            context = sync.before_later_sync(optimizers[0])
        with context, stepper.memory.backward(loss):
            yield
        for optimizer in () if overlaps else optimizers:
            held = parameters_of(optimizer)
            if len(optimizers) == 1 or any(each.requires_grad and each.grad is not None for each in held):
                sync.after_backward(optimizer, None, 1)

    def sync_gradients(self) -> None:
        """Sync the gradients of a step whose backward pass the trainer has not told of."""
        sync = self._stepper.gradient_sync
        for optimizer in filter(sync.owes, self._stepper.optimizers):
            sync.after_backward(optimizer, None, 1)

    def warn_of_inexact_resume(self, message: str) -> None:
        self._runtime.worker.findings.warn(INEXACT, message, "trainer", on_all_ranks=True)

    def begin_update(self) -> None:
        """Note that an optimizer's closure has returned, so that the rest counts as its own work."""
        self._runtime.memory.begin_update()

    def end_step(self) -> None:
        self._training.lone_steps.begin((), 0)
        self._check_collectives()
        # A step that the trainer's scaler has skipped is no accumulation.
        self._engine.step.has_updated_scaler = True
        examples, self._examples = self._examples, 0
        self._training.lone_steps.end(examples)
        self._collectives = self._count_collectives()

    def agree_to_end(self, is_asked: bool) -> bool:
        """Say whether all ranks end at this step, because one has been asked to. It makes no collective."""
        if is_asked:
            self._runtime.stopper.request()
        return self._runtime.stopper.is_reached()

    def enter_consensus(self) -> bool:
        """Put the consensus model in place of this rank's, and say whether it was not there already."""
        if self._consensus is not None:
            return False
        with _outside_inference_mode(), contextlib.ExitStack() as stack:
            stack.enter_context(self._engine.evaluating())
            stack.enter_context(self._runtime.sync.consensus())
            self._consensus = stack.pop_all()
        torch.clear_autocast_cache()
        return True

    def leave_consensus(self) -> bool:
        """Put this rank's own model back, and say whether it was away."""
        stack, self._consensus = self._consensus, None
        if stack is not None:
            with _outside_inference_mode():
                stack.close()
            torch.clear_autocast_cache()
        return stack is not None

    @contextlib.contextmanager
    def consensus(self) -> Iterator[None]:
        has_entered = self.enter_consensus()
        yield
        if has_entered:
            self.leave_consensus()

    @contextlib.contextmanager
    def checkpointing(self, scaled: Sequence[Any]) -> Iterator[Packed]:
        """Give this rank's state, and hold the consensus model while the trainer writes its checkpoint."""
        was_evaluating = self.leave_consensus()
        state = self.last_state or self._pack(scaled)
        self.enter_consensus()
        yield self._state.signed(state)
        if not was_evaluating:
            self.leave_consensus()

    def finish(self, keeps_state: bool, scaled: Sequence[Any] = ()) -> None:
        """Give every rank the consensus model for good, unless that has been done."""
        if self._training.loops.has_lone_steps:
            state = self._pack(scaled) if keeps_state else None
            self._training.loops.end_lone_steps()
            self.last_state = state and self._state.signed(state)

    def close(self, error: BaseException | None = None) -> None:
        """End the run, and write its report. The trainer itself raises `error`."""
        with contextlib.suppress(Exception):
            self.leave_consensus()
        if isinstance(error, SystemExit) and not error.code and not self.run.is_trial:
            error = PacelineError("The script has exited in the middle of training.")
        self.run._end(error)

    def _pack(self, scaled: Sequence[Any]) -> Packed:
        with _outside_inference_mode():
            if len(set(steps := self._runtime.coordinator.check_in(Op.TRAINERS_SAVE).steps)) > 1:
                raise PacelineError(
                    f"The ranks save a checkpoint at different steps, {steps}. Save at the same step on all."
                )
            return self._state.collect(scaled)

    def _count_collectives(self) -> int:
        is_apart = self._runtime.topology.replicas.size > 1 and not self.is_in_lockstep
        return collectives_begun(dist.group.WORLD) if is_apart else 0

    def _check_collectives(self) -> None:
        has_met = self._count_collectives() > self._collectives
        self._steps_with_collectives = has_met * (self._steps_with_collectives + 1)
        if self._steps_with_collectives == _STEPS_WITH_COLLECTIVES:
            self._runtime.worker.findings.warn(
                "step_collective",
                "Every step has a collective, so the ranks wait for each other though "
                f"sync={self._runtime.config.sync.name} would let them train apart. {self._collective_fix}",
                on_all_ranks=True,
            )


@contextlib.contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """Make tensors that training can use again, though an evaluation may be running."""
    with torch.inference_mode(False), torch.no_grad():
        yield
