"""Turns a run into a trial, with one `TrialHook` of the engine's for each purpose."""

import math
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from paceline.autotune.calibrator import LARGE, Calibrator, Counted, Handles
from paceline.autotune.sizes import Sizes
from paceline.autotune.trial import Failure, Trial
from paceline.data.batch import tensors_of, to_device
from paceline.data.inspection import count_source
from paceline.data.micro_batches import is_time_major, resized
from paceline.data.sharding import DataConfig
from paceline.data.sources import Sources
from paceline.errors import ConfigError, PacelineError
from paceline.memory.oom import find_oom
from paceline.recompute.budget import Budget
from paceline.recompute.review import BudgetError
from paceline.settings import AUTO
from paceline.sync.compatibility import fsdp_ranks
from paceline.train.step.state import StepState
from paceline.train.step.stepper import Stepper

# A trial times this many steps, or as many as take this long.
_TIMED_STEPS, _TIMED_S = 10, 2.0
_CONFIRMING_STEPS = 5


class TimedTrial:
    """Ends the script after a few typical steps: the baseline, or the confirmation of a batch size."""

    def __init__(self, trial: Trial, step: StepState, device: torch.device) -> None:
        self._step, self._device, self._stretch = step, device, trial.stretch
        self._wanted_steps = _TIMED_STEPS if trial.purpose == "baseline" else _CONFIRMING_STEPS

    def replace_batches(self, batches: Iterator[Counted], source: Any) -> Iterator[Counted]:
        return batches if self._stretch == 1 else map(self._stretched, batches)

    def _stretched(self, counted: Counted) -> Counted:
        size = math.ceil(self._stretch * counted[1])
        return resized(*counted, size), size

    def require_no_batches(self) -> None:
        """Do nothing, since any steps can be timed."""

    def after_step(self) -> None:
        if self._step.awaits_training:
            return
        throughput, is_warm = self._step.throughput, self._step.is_warm
        is_done = throughput.steady_steps >= self._wanted_steps or throughput.steady_seconds >= _TIMED_S
        # So few steps are timed that the work which is still queued on the GPU matters.
        if self._device.type == "cuda" and (is_done or not is_warm):
            torch.cuda.synchronize()
            throughput.end_step(0, is_warm)
        if is_done:
            raise SystemExit(0)

    def after_training(self) -> None:
        _end_if_trained(self._step)


class CalibrationTrial:
    """Feeds the script's loop batches of the sizes that the `Calibrator` chooses."""

    def __init__(
        self,
        trial: Trial,
        device: torch.device,
        budget: Budget,
        stepper: Stepper,
        sources: Sources,
        stateful: Mapping[str, Any],
        config: Mapping[str, Any],
        takes_overrides: bool,
    ) -> None:
        self._device, self._stepper, self._sources = device, stepper, sources
        self._sizes = sources.own_batch_size, stepper.settings.micro_batch_size
        self._schedules = [(s, s.state_dict()) for s in stateful.values() if isinstance(s, LRScheduler)]
        handles = Handles(
            self._count,
            self._resize,
            self._set_sizes,
            has_stepped=lambda: stepper.step_state.has_trained,
            splits_batches=lambda: stepper.has_run_a_step,
            tensors_of=tensors_of,
            tracing=budget.tracing,
            settings={key: str(value) for key, value in config.items()},
            takes_overrides=takes_overrides,
            trained_tensors=lambda: sum(each.requires_grad for each in stepper.model.parameters()),
            fsdp_ranks=len(fsdp_ranks(stepper.model) or ()) or None,
        )
        self._calibrator = Calibrator(trial, device, stepper.memory, handles)

    def replace_batches(self, batches: Iterator[Counted], source: Any) -> Iterator[Counted]:
        yield from map(
            self._with_schedules_rewound, self._calibrator.feed(batches, count_source(source), self._sizes[1])
        )
        self._set_sizes(*self._sizes)

    def require_no_batches(self) -> None:
        raise ConfigError(
            "This loop makes its own batches, so Paceline cannot try other sizes, as data.batch_size=auto "
            "and `paceline plan` need. Give the data to run.batches, or set the size yourself."
        )

    def after_step(self) -> None:
        """Do nothing, since the calibrator ends the script itself."""

    def after_training(self) -> None:
        _end_if_trained(self._stepper.step_state)

    def _count(self, batch: Any, counted: int) -> int:
        """Return a batch's examples.

        A stream's batch was counted by its first dimension, which may be time.
        """
        asked = self._sources.own_batch_size
        is_by_time = not self._sources.makes_batches and is_time_major(batch, asked) and asked == LARGE
        return asked if is_by_time else counted

    def _resize(self, batch: Any, examples: int, size: int) -> Any:
        batch = resized(batch, examples, size)
        return batch if self._device.type == "cpu" else to_device(batch, self._device)

    def _set_sizes(self, batch_size: int, micro_batch_size: int | None) -> None:
        self._sources.own_batch_size = batch_size
        self._stepper.settings.micro_batch_size = micro_batch_size or (
            batch_size if self._stepper.retry else None
        )

    def _with_schedules_rewound(self, counted: Counted) -> Counted:
        # A calibration may take more steps than a schedule has.
        for scheduler, state in self._schedules:
            scheduler.load_state_dict(state)
        return counted


def _end_if_trained(step: StepState) -> None:
    """End the trial, unless its loops have only read data so far. A later one may train."""
    if not step.awaits_training:
        raise SystemExit(0)


def sizes_in(trial: Trial, data: DataConfig) -> Sizes:
    batch_size = trial.batch_size or (data.batch_size if isinstance(data.batch_size, int) else LARGE)
    if data.micro_batch_size == AUTO:
        return Sizes(batch_size, trial.micro_batch_size or batch_size)
    return Sizes(batch_size, None if data.micro_batch_size is None else int(data.micro_batch_size))


def failure_of(error: BaseException, diagnosis: str | None) -> Failure:
    # A limit that leaves no room is refused as the run starts.
    has_no_room = isinstance(error, ConfigError) and str(error).startswith("memory.limit=")
    shown = str(error) if isinstance(error, PacelineError) else "".join(traceback.format_exception(error))
    ran_out = bool(diagnosis or has_no_room or isinstance(error, BudgetError) or find_oom(error))
    return Failure(diagnosis or shown, ran_out)
