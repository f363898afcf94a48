"""Warns of training loops whose optimizer steps do not fit the steps that the run counts."""

import contextlib
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from paceline._torch import nodes_made
from paceline.data.batch import tensors_of
from paceline.records.findings import INEXACT, Findings
from paceline.state import State
from paceline.sync.clock import Clock
from paceline.sync.engine import SyncEngine
from paceline.sync.rules import SyncRule
from paceline.tensors import parameters_of
from paceline.train.step.state import StepState

_UNCOUNTED = (
    "optimizer.step() ran outside any step, where Paceline cannot count it, so no periodic sync, "
    "checkpoint or stop follows it, and the report leaves it out. Call run.end_step() after each step, or "
    "loop with `for batch in run.batches(source):`, which takes any iterable."
)
# So many optimizer steps may come before a loop's first `run.end_step`, as a GAN's critic takes them.
_MOST_UNCOUNTED_STEPS = 32
_READ_AHEAD = (
    "The script trains on batches after run.batches has moved past them, as with list(run.batches(...)) or "
    "a wrapper that reads ahead. Syncs and checkpoints then fall at the wrong steps, and some steps count "
    "twice. Put the wrapper inside: `for batch in run.batches(wrapper(loader)):`."
)
_RECOUNTED = (
    "After the resume, the script accumulated gradients over {} steps, which is more than before. Its "
    "counter has started again. Count with run.steps, or keep the counter in a dict given to run.attach."
)
_RATES_AGAIN = (
    "After the resume, the script has set the learning rate of the run's first step again. If a counter of "
    "its own has started afresh, count with run.steps, or attach the counter or the scheduler."
)


class RateCheck:
    """Warns if a resumed script sets the run's first learning rates again, as a restarted counter would."""

    def __init__(self, optimizer: Optimizer, findings: Findings) -> None:
        self._optimizer, self._findings = optimizer, findings
        # The rates of the run's first step, and of its latest.
        self._rates: tuple[list[float] | None, list[float] | None] = None, None
        self._restored: list[float] | None = None
        self._has_just_resumed = False

    def register_hooks(self) -> RemovableHandle:
        return self._optimizer.register_step_post_hook(self._after_optimizer_step)

    def note_restored(self) -> None:
        """Allow the present rates. A schedule that is stepped between epochs may come back to its first."""
        self._restored = _rates_of(self._optimizer)

    def state_dict(self) -> dict[str, Any]:
        return {"rates": self._rates}

    def load_state_dict(self, state: State) -> None:
        self._rates, self._has_just_resumed = state["rates"], True
        self.note_restored()

    def _after_optimizer_step(self, *_: object) -> None:
        now, (first, latest) = _rates_of(self._optimizer), self._rates
        if self._has_just_resumed and now == first not in (latest, self._restored):
            self._findings.warn(INEXACT, _RATES_AGAIN, "rates", on_all_ranks=True)
        self._rates, self._has_just_resumed = (first or now, now), False


class LoopChecks:
    """Follows the optimizers' steps among the run's, on the host and with no word to another rank."""

    _first_tensor: weakref.ref[Any] | None

    def __init__(
        self, findings: Findings, clock: Clock, step: StepState, sync: SyncEngine, rule: SyncRule, ranks: int
    ) -> None:
        self._findings, self._clock, self._step, self._sync, self._rule = findings, clock, step, sync, rule
        self._syncs_move_weights = ranks > 1 or bool(rule.state)
        self._has_seen_uncounted_step = self.is_evaluating = False
        # The steps since an optimizer last stepped or was skipped, and the length of the stretch before.
        self._accumulated = self._accumulated_before = 0
        self._has_synced_within = self._had_synced_within = False
        # The steps that had been accumulated at the checkpoint, until an optimizer steps after a resume.
        self._accumulated_at_resume = 0
        self._rates: RateCheck | None = None
        # The optimizer steps outside any step that a `run.end_step` may yet count, and whether the script had
        # set the weights before the first.
        self._uncounted, self._had_set_weights = 0, False
        # Autograd's count of nodes when the latest epoch ended.
        self._nodes = -1
        self._begin_epoch()

    def register_hooks(self, optimizers: Sequence[Optimizer]) -> list[RemovableHandle]:
        hooks = [optimizer.register_step_post_hook(self._after_optimizer_step) for optimizer in optimizers]
        hooks += [optimizer.register_step_pre_hook(self._before_optimizer_step) for optimizer in optimizers]
        if optimizers:
            self._rates = RateCheck(optimizers[0], self._findings)
            hooks.append(self._rates.register_hooks())
        return hooks

    def note_first_batch(self, batch: Any) -> None:
        """Note the first batch of a `run.batches`, as the script gets it."""
        self._begin_epoch()
        if self._rates:
            self._rates.note_restored()
        first = next(iter(tensors_of(batch)), None)
        self._first_tensor, self._is_first = None if first is None else weakref.ref(first), True

    def end_step(self, has_synced: bool) -> None:
        """Note a finished step, and whether the weights were synced after it."""
        has_updated = self._step.has_trained or self._step.has_updated_scaler
        self._began_untrained |= self._is_first and not has_updated
        self._has_trained |= has_updated
        self._is_first = False
        self._accumulated += 1
        if not has_updated:
            self._has_synced_within |= has_synced and self._syncs_move_weights
            return
        carried, self._accumulated_at_resume = self._accumulated_at_resume, 0
        if carried and self._accumulated - carried == self._accumulated_before > carried:
            self._findings.warn(
                INEXACT, _RECOUNTED.format(self._accumulated), "accumulation", on_all_ranks=True
            )
        if min(self._accumulated, self._accumulated_before) > 1 and (
            self._has_synced_within or self._had_synced_within
        ):
            self._warn_of_period(self._accumulated, self._accumulated == self._accumulated_before)
        self._accumulated_before, self._had_synced_within = self._accumulated, self._has_synced_within
        self._accumulated, self._has_synced_within = 0, False

    def end_epoch(self) -> None:
        self._nodes, self._accumulated_at_resume = nodes_made(), 0

    def state_dict(self) -> dict[str, Any]:
        rates = self._rates.state_dict() if self._rates else {"rates": (None, None)}
        return {"accumulated": (self._accumulated, self._accumulated_before), **rates}

    def load_state_dict(self, state: State) -> None:
        self._accumulated, self._accumulated_before = state["accumulated"]
        self._accumulated_at_resume = self._accumulated
        if self._rates:
            self._rates.load_state_dict(state)

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        """Surround an evaluation. An optimizer that adapts the model there takes no training step."""
        self.is_evaluating, nodes = True, nodes_made()
        try:
            yield
        finally:
            self.is_evaluating = False
            self._nodes += (nodes_made() - nodes) * (self._nodes >= 0)

    def may_have_trained_unseen(self) -> bool:
        """Say whether a graph was built since the last loop, though no attached optimizer has stepped."""
        return not self._has_seen_uncounted_step and nodes_made() != self._nodes

    def before_lone_steps(self, has_trained: bool) -> bool:
        """Note the start of a series, and say whether the script had set the weights before it."""
        if self._has_read_ahead():
            self._findings.warn("read_ahead", _READ_AHEAD, on_all_ranks=True)
        self._begin_epoch()
        return self._had_set_weights if has_trained else self._sync.has_set_weights()

    def take_uncounted_steps(self) -> bool:
        """Say whether an optimizer has stepped outside any step. A `run.end_step` counts that now."""
        count, self._uncounted = self._uncounted, 0
        return count > 0

    def warn_of_uncounted_steps(self) -> None:
        """Warn of optimizer steps that no `run.end_step` has followed."""
        if self.take_uncounted_steps():
            self._has_seen_uncounted_step = True
            self._findings.warn("uncounted_step", _UNCOUNTED)

    def _begin_epoch(self) -> None:
        self._is_first = self._began_untrained = self._has_trained = False
        self._first_tensor = None

    def _has_read_ahead(self) -> bool:
        """Say whether the latest epoch's first batch was put aside, and not just used for statistics."""
        is_kept = self._first_tensor is None or self._first_tensor() is not None
        return self._began_untrained and (self._accumulated_before == 1 if self._has_trained else is_kept)

    def _before_optimizer_step(self, *_: object) -> None:
        if not (self._clock.in_step or self._uncounted or self._has_seen_uncounted_step):
            self._had_set_weights = self._sync.has_set_weights()
        if not (self._clock.in_step or self.is_evaluating):
            self._sync.loaded.watch.before_update()

    def _after_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._clock.in_step or self.is_evaluating:
            return
        if all(parameter.grad is None for parameter in parameters_of(optimizer)):
            return
        self._sync.note_uncounted_step()
        if nodes_made() == self._nodes:
            # It applies the gradients that the epoch's last steps have accumulated.
            self._accumulated, self._has_synced_within, self._has_seen_uncounted_step = 0, False, True
        elif self._has_read_ahead():
            self._has_seen_uncounted_step = True
            self._findings.warn("read_ahead", _READ_AHEAD, on_all_ranks=True)
        else:
            self._uncounted += 1
            if self._uncounted > _MOST_UNCOUNTED_STEPS:
                self.warn_of_uncounted_steps()

    def _warn_of_period(self, steps: int, is_regular: bool) -> None:
        every, overlap = self._sync.period.steps, math.ceil(self._rule.overlap_steps / steps) * steps
        unit = overlap or steps
        better = max(math.ceil(every / unit), 2 if overlap else 1) * unit
        if self._step.weighs_ranks_equally:
            fix = "Call run.end_step() once, after optimizer.step()."
        elif not is_regular:
            fix = "Accumulate a fixed number of steps that divides it, or use data.micro_batch_size."
        elif (better, overlap) == (every, self._rule.overlap_steps):
            fix = f"Step the optimizer `if (run.steps + 1) % {steps} == 0`, which counts across epochs."
        else:
            fix = f"Set sync.every={better}" + (f" sync.overlap_steps={overlap}." if overlap else ".")
        self._findings.warn(
            "accumulation",
            f"The script accumulates gradients over {steps} steps, and sync.every={every} counts each of "
            f"them, so a sync moves the weights in the middle of an accumulation. {fix}",
        )


def _rates_of(optimizer: Optimizer) -> list[float]:
    """Return the groups' learning rates, except those in tensors, which may be on the GPU."""
    return [rate for group in optimizer.param_groups if isinstance(rate := group.get("lr"), float)]
