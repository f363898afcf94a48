"""Connects `memory.budget` to a run: opens and closes each pass, and has the budget reviewed.

A pass that no plan covers runs under the online evictor, and leaves a trace from which the next one is
planned. So the script's code never runs an extra time.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline._torch import disable_dynamo, edit_mode_stack, is_in_backward
from paceline.errors import PacelineError
from paceline.memory.monitor import MemoryMonitor
from paceline.memory.tensor_meter import is_watcher
from paceline.memory.tensors import owning
from paceline.recompute.executor import PlanExecutor
from paceline.recompute.gauge import Gauge, ReservedCap
from paceline.recompute.plan_cache import PlanCache
from paceline.recompute.replay import DistrustedOps
from paceline.recompute.review import ProjectedPass, estimate_optimizer_memory, review
from paceline.recompute.trace import PassTrace
from paceline.records.memory import Start
from paceline.tensors import tensors_in

STEP_SITE = "run.step"
# A pass has ended once its graph holds no more than this share of the budget, as in a head that no loss uses.
_LEFTOVER_GRAPH_SHARE = 0.02
# Planning waits for the optimizer's state, but for no more than this many passes.
_MAX_PASSES_BEFORE_PLANNING = 256
_PASSES_BETWEEN_WALKS = 50


@dataclass(frozen=True)
class TrainingState:
    """The model, optimizers and sync state whose memory counts against the budget."""

    model: nn.Module
    optimizers: Sequence[Optimizer]
    # Returns the bytes that syncing will hold, less those that the device's count already shows.
    sync_bytes: Callable[[], int]


class _OpenPass(NamedTuple):
    """A pass that has begun, and whose tape is still installed."""

    executor: PlanExecutor
    site: str
    examples: int
    start: Start
    # Whether the budget may still be refused for it.
    is_early: bool


class _SingleThreadedBackward:
    """Makes backward run on the calling thread, until `remove`.

    cuDNN caches its choice of algorithm for each thread, so on autograd's own thread a replay could choose
    another. This lasts for the whole run, since that thread would bring cuBLAS workspaces that no plan
    counts.
    """

    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(torch.autograd.set_multithreading_enabled(False))

    def remove(self) -> None:
        self._undo.close()


class Budget:
    """Keeps a run's passes under `memory.budget`. The rest of Paceline recomputes only through this class.

    The run calls `begin_step` and `end_step` round each step, and enters `forward` for each forward pass. A
    pass stays open until backward has released its graph, or until the step ends. `setting` is the budget as
    the user wrote it, for messages.
    """

    def __init__(
        self,
        setting: str,
        size_bytes: int,
        device: torch.device,
        training: TrainingState,
        memory: MemoryMonitor,
        plans: PlanCache,
        is_idle: bool = False,
    ) -> None:
        self.plans = plans
        self._setting, self._bytes, self._training, self._memory = setting, size_bytes, training, memory
        self._gauge, self._correction_bytes = Gauge(device), 0
        self._cap = ReservedCap(size_bytes, device, memory.cap_reserved) if device.type == "cuda" else None
        self._distrusted_ops = DistrustedOps()
        self._pass: _OpenPass | None = None
        self._batch_bytes, self._examples, self._passes = 0, 1, 0
        # The dispatch modes that were active when the step began. None between steps.
        self._outer_modes: list[Any] | None = None
        self._optimizer_steps = Counter[Optimizer]()
        # The traces that await a review, each with the size of the optimizers' state when its pass began.
        self._unreviewed: list[tuple[PassTrace, int]] = []
        self._reviewed: set[str] = set()
        self._state_bytes = 0
        self._parameters: list[nn.Parameter] = []
        self._states = -1
        self._has_failed = False
        # A calibration's budget is idle: it does nothing outside `tracing`.
        self._is_idle = is_idle
        self._requested: list[PassTrace] | None = None

    def around_backward(self) -> AbstractContextManager[Any]:
        """Return the context in which a backward pass follows the plan of its forward pass."""
        return self._pass.executor.backward() if self._pass else contextlib.nullcontext()

    def register_hooks(self) -> list[Any]:
        """Register the budget's hooks. Return handles, each of which has `remove()`."""
        self._memory.add_backward_hook(self)
        hooks = [
            each.register_step_pre_hook(self._before_optimizer_step) for each in self._training.optimizers
        ]
        # A calibration for a run with no budget has to measure what that run will hold.
        return [*hooks, _SingleThreadedBackward()] if self._memory.budget_bytes else hooks

    def begin_step(self, batch: Iterable[Tensor], examples: int) -> None:
        """Note a step's batch, and the dispatch modes that will outlast its passes."""
        self.note_batch(batch, examples)
        self._outer_modes = edit_mode_stack(lambda modes: modes)

    def end_step(self, has_failed: bool = False) -> None:
        """Close the open pass, and review the budget if a trace is waiting for that."""
        self._outer_modes = None
        self._end_pass(has_failed)
        if (
            not has_failed
            and (self._optimizer_steps or not self._training.optimizers)
            and self._needs_review()
        ):
            self._review(None)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Surround the forward and backward passes of `run.step`, and close the pass after them."""
        try:
            yield
        except BaseException:
            self._end_pass(has_failed=True)
            raise
        self._end_pass_if_done()

    @contextlib.contextmanager
    def forward(self, site: str, autocast: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
        """Record a forward pass on the tape, under `autocast`. `site` names the call, and keys its plans."""
        with contextlib.ExitStack() as recording:
            executor = self._record(site, recording)
            try:
                with autocast:
                    yield
            except BaseException as error:
                if executor is not None:
                    executor.discard_trace()  # Half a pass is nothing to plan from.
                    _explain_if_transformed(error)
                raise

    @contextlib.contextmanager
    def tracing(self) -> Iterator[list[PassTrace]]:
        """Trace the passes of an idle budget into the yielded list, for a calibration. None is planned."""
        self._requested, self._is_idle = [], False
        try:
            yield self._requested
        finally:
            self._requested, self._is_idle = None, True

    def note_batch(self, batch: Iterable[Tensor], examples: int) -> None:
        """Note the size of the batch, or micro-batch, that the next pass gets."""
        tensors = list(tensors_in(list(batch)))
        self._batch_bytes, self._examples = sum(tensor.nbytes for tensor in tensors), examples
        self._gauge.include(lambda: owning(tensors))

    @disable_dynamo
    def _record(self, site: str, recording: contextlib.ExitStack) -> PlanExecutor | None:
        """Start recording in the open pass or in a new one. Return its executor, or None."""
        self._memory.begin_budgeted_forward()
        if self._is_idle or not torch.is_grad_enabled():
            return None
        self._end_pass_if_done()
        self._pass = self._pass or self._begin_pass(site)
        if self._pass is None:
            return None
        recording.enter_context(self._pass.executor.tape.recording())
        return self._pass.executor

    def _begin_pass(self, site: str) -> _OpenPass | None:
        """Install an executor with a plan or a tracer. Return None if the pass is known to fit as it is."""
        start, plans = self._measure_start(), self.plans
        self._passes += 1
        may_plan = bool(
            self._optimizer_steps
            or not self._training.optimizers
            or self._passes > _MAX_PASSES_BEFORE_PLANNING
        )
        compiled = plans.plan_for(site, start, may_plan) if self._requested is None else None
        plans.sites[site].exceeds_budget |= self._gauge.peak_bytes() > self._bytes
        if compiled is not None and not plans.sites[site].exceeds_budget:
            return None
        cap = self._cap if self._requested is None else None
        executor = PlanExecutor(self._gauge, self._bytes, cap, self._distrusted_ops)
        if compiled is None:
            self._state_bytes = self._optimizer_bytes(self._training.optimizers)
            executor.explore()
        else:
            executor.follow(compiled, plans.slack_bytes(compiled))
        outer = self._outer_modes
        # A meter has to have counted an op's outputs by the time that the tape reads it.
        executor.begin(above=lambda mode: outer is None or mode in outer or is_watcher(mode))
        is_early = (
            max(self._optimizer_steps.values(), default=0) < 2 and self._passes <= _MAX_PASSES_BEFORE_PLANNING
        )
        return _OpenPass(executor, site, self._examples, start, is_early)

    def _end_pass_if_done(self) -> None:
        """Close the open pass, unless its graph is still needed, as a GAN generator's may be."""
        # Inside backward the tape could not be taken off, since autograd puts the modes back.
        if self._pass is not None and not is_in_backward():
            tape, is_in_step = self._pass.executor.tape, self._outer_modes is not None
            allowed_bytes = _LEFTOVER_GRAPH_SHARE * self._bytes if is_in_step else math.inf
            if tape.saved_bytes() <= (allowed_bytes if tape.has_gone_backward else 0):
                self._end_pass(has_failed=False)

    def _end_pass(self, has_failed: bool) -> None:
        """Close the open pass, and give its trace to the plan cache or to the calibration that asked."""
        if self._pass is None or (self._pass.executor.tape.is_recording and not has_failed):
            return
        (executor, site, examples, start, is_early), self._pass = self._pass, None
        tracer, model = None if has_failed else executor.tracer, self._training.model
        try:
            trace = (
                tracer.trace(site, examples, start, [*model.parameters(), *model.buffers()])
                if tracer
                else None
            )
        finally:
            executor.close(has_failed)
        self._has_failed |= executor.evictor.has_failed
        if self._distrusted_ops.end_pass():
            self.plans.forget()
        elif trace is None:
            self.plans.count_pass(site, executor.has_diverged)
        elif self._requested is not None:
            self._requested.append(trace)
        else:
            self.plans.add(trace)
            # A budget that only a distrusted op puts out of reach must not end the run.
            if is_early and not self._distrusted_ops.shapes:
                kept = set(map(id, self.plans.sites[site].traces))
                others = [each for each in self._unreviewed if each[0].site != site or id(each[0]) in kept]
                self._unreviewed = [*others, (trace, self._state_bytes)]

    def _before_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or self._is_idle:
            return
        self._end_pass_if_done()
        # An optimizer step inside a pass is part of its trace, which is reviewed in `end_step`.
        if self._requested is None and self._pass is None:
            if not self._optimizer_steps[optimizer] or self._needs_review():
                self._review(optimizer)
            self._unreviewed.clear()
        self._optimizer_steps[optimizer] += 1

    def _needs_review(self) -> bool:
        """Return whether a waiting trace is from a new call site, or the evictor has missed the budget.

        The first review rests on an estimate. The second step shows what a loop really carries over.
        """
        return any(self._has_failed or trace.site not in self._reviewed for trace, _ in self._unreviewed)

    def _review(self, optimizer: Optimizer | None) -> None:
        """Raise BudgetError if a waiting trace, or the coming optimizer step, cannot meet the budget."""
        now, unreviewed, self._unreviewed = self._measure_start(), self._unreviewed, []
        state_bytes, update_bytes = self._optimizer_bytes(self._training.optimizers), 0
        if optimizer is not None:
            estimate = estimate_optimizer_memory(optimizer)
            coming_bytes = max(0, estimate.state_bytes - self._optimizer_bytes([optimizer]))
            # The next batch arrives while the loop still holds this one.
            temporary_bytes = max(estimate.temporary_bytes, now.batch_bytes)
            update_bytes = now.other_bytes + now.gradient_bytes + coming_bytes + temporary_bytes
            now, state_bytes = (
                now._replace(other_bytes=now.other_bytes + coming_bytes),
                state_bytes + coming_bytes,
            )
        passes = []
        for trace, earlier_bytes in unreviewed:
            self._reviewed.add(trace.site)
            trace = trace.raised(state_bytes - earlier_bytes)
            retained_bytes = max(0, now.other_bytes - trace.start.other_bytes)
            if not (can_split := trace.site.startswith(STEP_SITE)) and not self._optimizer_steps:
                # A loop without run.step may clear its gradients only after the forward pass.
                retained_bytes += max(0, now.gradient_bytes - trace.start.gradient_bytes)
            passes.append(ProjectedPass(trace, retained_bytes, can_split))
        review(self._setting, self._bytes, passes, update_bytes)

    def _measure_start(self) -> Start:
        """Measure what is on the device now, after aligning the gauge with the memory monitor's count."""
        gauge, counted_bytes = self._gauge, self._memory.allocated_bytes()
        # Walking the model takes milliseconds, so it is done only while its state may be growing.
        states = sum(len(optimizer.state) for optimizer in self._training.optimizers)
        if self._memory.is_early or states != self._states or self._passes % _PASSES_BETWEEN_WALKS == 0:
            self._parameters, self._states = list(self._training.model.parameters()), states
            gauge.include(self._memory.existing_tensors)
        gradients = [gradient for each in self._parameters if (gradient := each.grad) is not None]
        gauge.include(lambda: gradients)
        gauge.unseen_bytes = 0
        if counted_bytes is not None:
            self._correction_bytes = counted_bytes - gauge.live_bytes()
        gauge.unseen_bytes = self._correction_bytes + self._training.sync_bytes()
        gradient_bytes = self._bytes_here(gradients)
        return Start(gauge.live_bytes() - gradient_bytes, gradient_bytes, self._batch_bytes)

    def _optimizer_bytes(self, optimizers: Sequence[Optimizer]) -> int:
        return self._bytes_here([optimizer.state for optimizer in optimizers])

    def _bytes_here(self, tensors: object) -> int:
        return sum(tensor.nbytes for tensor in tensors_in(tensors) if tensor.device == self._gauge.device)


def _explain_if_transformed(error: BaseException) -> None:
    """Replace torch.func's refusal of saved-tensor hooks by an error that gives the way out."""
    if isinstance(error, RuntimeError) and "support saved tensor hooks" in str(error):
        raise PacelineError(
            "memory.budget cannot be used with torch.func's grad, vjp, jacrev or hessian in the forward "
            "pass. Use torch.autograd.grad(..., create_graph=True), or unset memory.budget."
        ) from error
