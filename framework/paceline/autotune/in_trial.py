"""What a run does differently when it is a trial."""

import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from paceline.autotune.calibrator import LARGE, Calibrator, Handles
from paceline.autotune.sizes import Sizes
from paceline.autotune.trial import Failure, Trial
from paceline.data.batch import tensors_of, to_device
from paceline.data.config import DataConfig
from paceline.data.loaders import Counted
from paceline.data.sources import Sources
from paceline.data.splitting import is_time_major, resized
from paceline.errors import ConfigError, PacelineError
from paceline.memory.monitor import MemoryMonitor
from paceline.memory.oom import find_oom
from paceline.recompute.budget import Budget
from paceline.recompute.review import BudgetError
from paceline.settings import AUTO
from paceline.train.loop import Loop
from paceline.train.step import Stepper


def sizes_in(trial: Trial, data: DataConfig) -> Sizes:
    batch_size = trial.batch_size or (data.batch_size if isinstance(data.batch_size, int) else LARGE)
    if data.micro_batch_size == AUTO:
        return Sizes(batch_size, trial.micro_batch_size or batch_size)
    return Sizes(batch_size, None if data.micro_batch_size is None else int(data.micro_batch_size))


def feed_for_calibration(
    trial: Trial,
    device: torch.device,
    memory: MemoryMonitor,
    budget: Budget,
    loop: Loop,
    stepper: Stepper,
    sources: Sources,
    stateful: Mapping[str, Any],
    config: Mapping[str, Any],
    takes_overrides: bool,
) -> None:
    settings = stepper.settings
    micro = settings.micro_batch_size

    def resize(batch: Any, examples: int, size: int) -> Any:
        batch = resized(batch, examples, size)
        return batch if device.type == "cpu" else to_device(batch, device)

    def set_sizes(batch_size: int, micro_batch_size: int | None) -> None:
        sources.dealt_size = batch_size
        settings.micro_batch_size = micro_batch_size or (batch_size if settings.retrier else None)

    def count(batch: Any, counted: int) -> int:
        """A stream's batch is counted by its first dimension, which may be time."""
        asked = sources.dealt_size
        return (
            asked if not sources.deals_batches and is_time_major(batch, asked) and asked == LARGE else counted
        )

    def rewound(item: Counted) -> Counted:
        """A calibration may take more steps than a schedule has."""
        for scheduler, state in schedules:
            scheduler.load_state_dict(state)
        return item

    schedules = [(each, each.state_dict()) for each in stateful.values() if isinstance(each, LRScheduler)]
    handles = Handles(
        count,
        resize,
        set_sizes,
        has_stepped=lambda: loop.has_stepped() or not stepper.optimizers,
        splits_batches=lambda: stepper.has_run_a_step,
        tensors_of=tensors_of,
        tracing=budget.tracing,
        settings={key: str(value) for key, value in config.items()},
        takes_overrides=takes_overrides,
    )
    calibrator = Calibrator(trial, device, memory, handles)
    batch_size = sources.dealt_size

    def refeed(feed: Iterator[Counted], examples: int | None) -> Iterator[Counted]:
        yield from map(rewound, calibrator.feed(feed, examples, micro))
        set_sizes(batch_size, micro)

    loop.refeed = refeed


def failure_of(error: BaseException, exhaustion: str | None) -> Failure:
    # A limit that leaves no room is refused as the run starts.
    has_no_room = isinstance(error, ConfigError) and str(error).startswith("memory.limit=")
    shown = str(error) if isinstance(error, PacelineError) else "".join(traceback.format_exception(error))
    ran_out = bool(exhaustion or has_no_room or isinstance(error, BudgetError) or find_oom(error))
    return Failure(exhaustion or shown, ran_out)
