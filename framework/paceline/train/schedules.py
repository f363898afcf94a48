"""Stepping learning-rate schedulers, and keeping them on course after a resume on other ranks."""

import math
import warnings
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from paceline.errors import PacelineError
from paceline.records.findings import Findings
from paceline.sync.clock import Clock


class ScheduleScale:
    """Maps this run's steps to a schedule's, which always counts the first run's `run.steps_per_epoch`."""

    def __init__(self, first_answers: Sequence[int] = ()) -> None:
        """`first_answers` are given only if the first run had another number of ranks."""
        self.answers: list[int] = []
        # The schedule's steps in each of this run's.
        self.ratio = Fraction(1)
        self._first_answers = first_answers

    def answer(self, steps: int) -> int:
        """Return what `run.steps_per_epoch` says before `attach`, for an epoch that now has `steps`."""
        if len(self.answers) < len(self._first_answers) and steps:
            first = self._first_answers[len(self.answers)]
            if first > max(self.answers, default=0):
                self.ratio = Fraction(first, steps)
            steps = first
        self.answers.append(steps)
        return steps

    def steps_between(self, start: int, end: int) -> int:
        return (
            end - start if self.ratio == 1 else math.floor(end * self.ratio) - math.floor(start * self.ratio)
        )


class Schedulers:
    """Steps the learning-rate schedulers that were attached as `scheduler`, or as `NAME_scheduler`."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        stateful: Mapping[str, Any],
        scale: ScheduleScale,
        clock: Clock,
        findings: Findings,
    ) -> None:
        self.scale, self._clock, self._findings = scale, clock, findings
        self._by_optimizer = _match_schedulers(optimizers, stateful)
        self.all = [scheduler for own in self._by_optimizer.values() for scheduler in own]

    def step(self, optimizer: Optimizer, may_have_skipped: bool) -> None:
        """Keep an optimizer's schedulers level with the global step, even after an overflow."""
        end = self._clock.global_step + 1
        for scheduler in self._by_optimizer[optimizer]:
            for _ in range(self.scale.steps_between(end - self._clock.stride, end)):
                last_epoch = getattr(scheduler, "last_epoch", None)
                # Rounding may lead past the end of a OneCycleLR, which raises there.
                if self.scale.ratio != 1 and getattr(scheduler, "total_steps", math.inf) <= (last_epoch or 0):
                    break
                if may_have_skipped and last_epoch == 0:
                    with warnings.catch_warnings():
                        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                        scheduler.step()
                else:
                    scheduler.step()


def _match_schedulers(
    optimizers: Sequence[Optimizer], stateful: Mapping[str, Any]
) -> dict[Optimizer, list[Any]]:
    matched: dict[Optimizer, list[Any]] = {optimizer: [] for optimizer in optimizers}
    for name, scheduler in stateful.items():
        is_scheduler = name == "scheduler" or name.endswith("_scheduler")
        # ReduceLROnPlateau steps on a metric, which only the user has.
        if not is_scheduler or scheduler is None or isinstance(scheduler, ReduceLROnPlateau):
            continue
        optimizer = getattr(scheduler, "optimizer", optimizers[0] if len(optimizers) == 1 else None)
        if optimizer not in matched or not hasattr(scheduler, "step"):
            raise PacelineError(
                f"{name} does not schedule an attached optimizer. Pass its optimizer to run.attach too, or "
                "attach it under a name that does not end in scheduler."
            )
        matched[optimizer].append(scheduler)
    return matched
