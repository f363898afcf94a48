"""Steps learning-rate schedulers, and keeps them on course after a resume on other ranks."""

import contextlib
import copy
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from paceline.errors import PacelineError
from paceline.records.findings import Findings
from paceline.state import State
from paceline.sync.clock import Clock
from paceline.train.step.backup import ObjectBackup

# What torch's schedulers set in a parameter group.
_SCHEDULED = ("lr", "momentum", "betas")
_SAVED = ("by_run", "by_script", "is_scripts", "wrong_steps", "has_moved")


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


@dataclass(eq=False)
class _Schedule:
    """One attached scheduler, and how often `run.step` and the script have stepped it."""

    name: str
    scheduler: Any
    by_run: int = 0
    by_script: int = 0
    is_scripts: bool = False
    # The optimizer's steps at a rate that was not the first, which matter if the script turns out to own it.
    wrong_steps: int = 0
    has_moved: bool = False


class _Start:
    """An optimizer's rates and schedulers before `run.step` has stepped these."""

    def __init__(self, optimizer: Optimizer, schedules: Sequence[_Schedule]) -> None:
        self._optimizer = optimizer
        self._groups = [
            {key: copy.deepcopy(group[key]) for key in _SCHEDULED if key in group}
            for group in optimizer.param_groups
        ]
        self.by_script = {each: each.by_script for each in schedules}
        schedulers = [each.scheduler for each in schedules]
        self._schedulers = ObjectBackup(
            schedulers,
            lambda value: isinstance(value, LRScheduler) or any(value is each for each in schedulers),
        )

    def differs(self) -> bool:
        """Say whether the rates have moved. One in a tensor is not read, since it may be on the GPU."""
        return any(
            isinstance(value, Tensor) or value != group[key]
            for group, saved in zip(self._optimizer.param_groups, self._groups, strict=False)
            for key, value in saved.items()
        )

    def restore(self) -> None:
        self._schedulers.restore()
        for group, saved in zip(self._optimizer.param_groups, self._groups, strict=False):
            for key, value in saved.items():
                group[key] = group[key].copy_(value) if isinstance(group[key], Tensor) else value


class Schedulers:
    """Steps the learning-rate schedulers that were attached as `scheduler`, or as `NAME_scheduler`.

    If the script steps one on top of `run.step`, that one is the script's: `run.step` takes its own steps
    back, and leaves it alone from then on.
    """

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
        self._schedules = [schedule for own in self._by_optimizer.values() for schedule in own]
        self.all = [schedule.scheduler for schedule in self._schedules]
        # A resumed script has built its schedulers as at first, so checkpoints need not hold these.
        self._starts = {each: _Start(each, own) for each, own in self._by_optimizer.items() if own}
        # The optimizers that `run.step` was the last to step, each with `clock.steps` at the time.
        self._stepped_by_run: dict[Optimizer, int] = {}
        # The schedulers that the script has stepped in a step, before any `run.step` in it.
        self._stepped_early: dict[_Schedule, int] = {}
        self._is_stepping = False

    def register_hooks(self) -> list[Any]:
        """Follow the script's own calls of each scheduler's `step`. Return handles with `remove()`."""
        handles: list[Any] = [each.register_step_post_hook(self.note_own_loop) for each in self._starts]
        for optimizer, own in self._by_optimizer.items():
            handles += [
                _StepWrapper(each.scheduler, functools.partial(self._around_step, optimizer, each))
                for each in own
                if isinstance(getattr(type(each.scheduler), "step", None), FunctionType)
            ]
        return handles

    def note_own_loop(self, optimizer: Optimizer, *_: object) -> None:
        """Note that the script trains this optimizer itself, and so has to step its schedulers too."""
        self._stepped_by_run.pop(optimizer, None)

    def before_step(self, optimizer: Optimizer) -> None:
        """Note that `run.step` is about to use an optimizer's rates."""
        for schedule in self._by_optimizer[optimizer]:
            if self._stepped_early.pop(schedule, None) == self._clock.steps:
                self._hand_over(optimizer, schedule)
            schedule.wrong_steps += schedule.has_moved and not schedule.is_scripts
        self.warn_of_wrong_steps()

    def warn_of_wrong_steps(self) -> None:
        """Warn if the script has taken a scheduler over too late.

        This waits for the next step, since the calls of a resumed script on its way there prove nothing.
        """
        for schedule in self._schedules:
            if schedule.is_scripts and (steps := schedule.wrong_steps):
                schedule.wrong_steps = 0
                self._findings.warn(
                    "scheduler_stepped_twice",
                    f"The script steps {schedule.name} itself, and run.step had also stepped it after each "
                    f"batch, so {steps} steps were taken at a wrong learning rate. From here on, only the "
                    "script steps it. To have that from the start, attach it under a name that does not end "
                    f"in scheduler: run.attach(model, optimizer, schedule={schedule.name}).",
                    subject=schedule.name,
                    on_all_ranks=True,
                )

    def step(self, optimizer: Optimizer, may_have_skipped: bool) -> None:
        """Keep an optimizer's schedulers level with the global step, even after an overflow."""
        end, own = self._clock.global_step + 1, self._by_optimizer[optimizer]
        if own and not any(each.by_run or each.is_scripts for each in own):
            # The script may have loaded a state, or moved them on, since it attached them.
            self._starts[optimizer] = _Start(optimizer, own)
        self._stepped_by_run[optimizer] = self._clock.steps
        for schedule in own:
            if not schedule.is_scripts:
                steps = self.scale.steps_between(end - self._clock.scheduler_steps, end)
                self._advance(schedule.scheduler, steps, may_have_skipped)
                schedule.by_run += steps
                schedule.has_moved = schedule.has_moved or self._starts[optimizer].differs()

    def state_dict(self) -> dict[str, Any]:
        return {
            "counts": {each.name: {key: getattr(each, key) for key in _SAVED} for each in self._schedules},
            "stepped_by_run": [self._stepped_by_run.get(each) for each in self._by_optimizer],
        }

    def load_state_dict(self, state: State) -> None:
        for schedule in self._schedules:
            vars(schedule).update(state["counts"].get(schedule.name, {}))
        self._stepped_early.clear()
        saved = zip(self._by_optimizer, state["stepped_by_run"], strict=False)
        self._stepped_by_run = {optimizer: steps for optimizer, steps in saved if steps is not None}

    def _advance(self, scheduler: Any, steps: int, may_have_skipped: bool) -> None:
        with self._stepping():
            for _ in range(steps):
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

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        """Mark the calls that one scheduler makes to another, or that Paceline makes, as not the script's."""
        was_stepping, self._is_stepping = self._is_stepping, True
        try:
            yield
        finally:
            self._is_stepping = was_stepping

    def _around_step(self, optimizer: Optimizer, schedule: _Schedule, step: functools.partial[Any]) -> Any:
        if self._is_stepping:
            return step()
        if not schedule.is_scripts and optimizer in self._stepped_by_run:
            is_early = self._clock.in_step and self._stepped_by_run[optimizer] != self._clock.steps
            if is_early and len(step.args) == 1 and not step.keywords:
                # This may stand in for run.step, in a batch that the script skips.
                self._stepped_early[schedule] = self._clock.steps
            else:
                self._hand_over(optimizer, schedule)
        schedule.by_script += 1
        with self._stepping():
            return step()

    def _hand_over(self, optimizer: Optimizer, schedule: _Schedule) -> None:
        """Leave a scheduler to the script, as it would be had `run.step` never stepped it."""
        schedule.is_scripts, schedule.by_run = True, 0
        (start := self._starts[optimizer]).restore()
        for each in self._by_optimizer[optimizer]:
            steps = each.by_run + each.by_script - start.by_script[each]
            self._advance(each.scheduler, steps, may_have_skipped=True)


class _StepWrapper:
    """Passes one scheduler's calls of `step` through `around`, until `remove`.

    It wraps the method in the class, since an attribute of the scheduler would end up in its `state_dict`.
    """

    def __init__(self, scheduler: Any, around: Callable[[functools.partial[Any]], Any]) -> None:
        self._class = type(scheduler)
        self._own, inherited = vars(self._class).get("step"), self._class.step

        @functools.wraps(inherited)
        def step(this: Any, *args: Any, **kwargs: Any) -> Any:
            call = functools.partial(inherited, this, *args, **kwargs)
            return around(call) if this is scheduler else call()

        self._class.step = step

    def remove(self) -> None:
        if self._own is None:
            del self._class.step
        else:
            self._class.step = self._own


def _match_schedulers(
    optimizers: Sequence[Optimizer], stateful: Mapping[str, Any]
) -> dict[Optimizer, list[_Schedule]]:
    matched: dict[Optimizer, list[_Schedule]] = {optimizer: [] for optimizer in optimizers}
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
        matched[optimizer].append(_Schedule(name, scheduler))
    return matched
