"""Follows the phase that a run is in, and samples its memory as each phase ends.

Two hooks see a backward pass or an evaluation that the script does not announce. They are process-wide so
that nothing is left on the model, which can still be copied, pickled and scripted.
"""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from paceline._torch import has_compiled, nodes_made
from paceline.memory.meter import ErrorTrap, Meter
from paceline.memory.oom import OomSite, locate
from paceline.memory.tensors import ModuleProfiler
from paceline.memory.timeline import MemoryTimeline
from paceline.records.memory import ModuleMemory
from paceline.tensors import parameters_of, tensors_in

_MAX_UNUSED_GRAPHS = 16

# Sampling takes this share of the time, after a first allowance that covers the whole of a short run.
_SAMPLING_SHARE, _FIRST_ALLOWANCE_S = 0.005, 0.04
# Arming the eval hook costs about 10 microseconds, which a step that is longer than this can spare.
_SLOW_STEP_S = 0.001


class BackwardDetector:
    """Runs each backward pass inside `around(roots)`, and wraps `torch.autograd.backward` only if it must.

    `run.step` and `run.backward` report their passes. A script's own `loss.backward()` is seen only through
    the wrapper, because torch has no hook for the start of a backward pass. The wrapper is in place:

    - from the start of the first step until the first reported pass;
    - from `run.forward()` until the next reported pass, in the first step that uses `run.forward()`;
    - for good, once it has seen a pass, or once `check_for_missed_pass` has found signs of one.
    """

    def __init__(self, around: Callable[[Any], AbstractContextManager[None]]) -> None:
        self._around = around
        self._optimizers: Sequence[Optimizer] = ()
        self._wrapper: Callable[..., None] | None = None
        self._is_running = self._has_own_passes = self._has_reported_passes = False
        self._uses_own_forward = self._knows_own_forward = False
        self._ran_in_step = self._ran_since_optimizer_step = False
        # Autograd's count of nodes after the latest pass, or at the latest boundary of a step.
        self._nodes = 0
        # The optimizers to which the first reported pass gave no gradient.
        self._unreached: list[Optimizer] = []

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers, self._nodes = optimizers, nodes_made()

    def begin_step(self) -> None:
        self._ran_in_step, self._nodes = False, nodes_made()
        if not self._has_reported_passes:
            self._wrap()

    def begin_own_forward(self) -> None:
        if not self._knows_own_forward and torch.is_grad_enabled():
            self._uses_own_forward = True
            self._wrap()

    @contextmanager
    def reported(self, loss: Tensor) -> Iterator[None]:
        """Surround a backward pass that the run makes itself."""
        if not self._has_own_passes:
            self._unwrap()
        with self._running(loss):
            yield
        is_first, self._has_reported_passes = not self._has_reported_passes, True
        self._unreached = [each for each in self._optimizers if not _has_gradient(each)] if is_first else []

    def check_for_missed_pass(self) -> bool:
        """At an optimizer step, return whether an unseen backward pass led to it, and wrap if so."""
        return self._wrap_if_missed(self._ran_since_optimizer_step)

    def end_optimizer_step(self) -> None:
        self.check_for_missed_pass()  # A closure runs backward inside the optimizer step.
        self._ran_since_optimizer_step = False

    def end_step(self) -> None:
        self._wrap_if_missed(self._ran_in_step)
        self._knows_own_forward, self._nodes, self._unreached = self._uses_own_forward, nodes_made(), []

    def close(self) -> None:
        self._unwrap()
        self._optimizers = self._unreached = []

    def _wrap_if_missed(self, has_seen_a_pass: bool) -> bool:
        """Look for a graph that no known pass has followed, or for gradients that no known pass has made."""
        if self._wrapper is not None:
            return False
        has_new_graph = not has_seen_a_pass and nodes_made() != self._nodes
        if is_missed := has_new_graph or any(map(_has_gradient, self._unreached)):
            self._has_own_passes = True
            self._wrap()
        return is_missed

    @contextmanager
    def _running(self, roots: Any) -> Iterator[None]:
        self._is_running = True
        try:
            with self._around(roots):
                yield
        finally:
            self._is_running, self._nodes = False, nodes_made()
            self._ran_in_step = self._ran_since_optimizer_step = True

    def _wrap(self) -> None:
        if self._wrapper is not None:
            return
        original = torch.autograd.backward

        @functools.wraps(original)
        def backward(*args: Any, **kwargs: Any) -> None:
            # Reentrant checkpointing runs backward inside backward.
            if torch.compiler.is_compiling() or self._is_running or self._wrapper is not backward:
                return original(*args, **kwargs)
            self._has_own_passes = True
            with self._running(args[:1]):
                return original(*args, **kwargs)

        torch.autograd.backward = self._wrapper = backward

    def _unwrap(self) -> None:
        """Remove the wrapper. If another library has wrapped it in turn, it stays, and only forwards."""
        if torch.autograd.backward is self._wrapper:
            torch.autograd.backward = self._wrapper.__wrapped__  # type: ignore[attr-defined]
        self._wrapper = None


def _has_gradient(optimizer: Optimizer) -> bool:
    return any(each.grad is not None for each in parameters_of(optimizer))


class EvalDetector:
    """Sees the model being called in eval mode, and notices if that builds a graph which nothing uses.

    Once armed, its hook calls `on_forward(is_evaluation)` for each call of the model. The first call in
    training mode disarms it, so a training step pays for one hook call only.
    """

    def __init__(self, on_forward: Callable[[bool], None], errors: ErrorTrap) -> None:
        self.in_run_evaluate = False
        self._on_forward, self._errors = on_forward, errors
        self._model: nn.Module | None = None
        self._trained: set[int] = set()
        self._pre_hook: RemovableHandle | None = None
        self._post_hook: RemovableHandle | None = None
        self._evaluations = 0
        # The evaluations, by number, that built a graph through which no gradient has flowed.
        self._unused_graphs: set[int] = set()

    @property
    def has_unused_graph(self) -> bool:
        return bool(self._unused_graphs)

    def attach(self, model: nn.Module) -> None:
        self._model = model
        self.note_modes()

    def note_modes(self) -> None:
        """Note which of the model and its children are in training mode, while it is being trained."""
        networks = [self._model, *self._model.children()] if self._model is not None else []
        self._trained = {id(module) for module in networks if module.training}

    def begin_evaluation(self) -> None:
        self._evaluations += 1

    def note_unused_graph(self) -> None:
        self._unused_graphs.add(self._evaluations)

    def is_evaluating(self, module: nn.Module) -> bool:
        """Return whether a call is an evaluation. Training in eval mode is not, nor is a frozen part."""
        if module.training or id(module) not in self._trained or self._model is None:
            return False
        return not self._model.training or isinstance(self._model, nn.ModuleDict | nn.ModuleList)

    def arm(self) -> None:
        # A hook would make compiled code recompile.
        if self._pre_hook is None and self._model is not None and not has_compiled():
            self._pre_hook = register_module_forward_pre_hook(self._before_forward)

    def disarm(self) -> None:
        for hook in filter(None, (self._pre_hook, self._post_hook)):
            hook.remove()
        self._pre_hook = self._post_hook = None

    def close(self) -> None:
        self.disarm()
        self._model = None

    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        if torch.compiler.is_compiling() or id(module) not in self._trained:
            return
        with self._errors:
            if self.is_evaluating(module):
                self._on_forward(True)
                if self._post_hook is None and torch.is_grad_enabled():
                    self._post_hook = register_module_forward_hook(self._after_forward)
            elif not self.in_run_evaluate:
                self._on_forward(False)
                self.disarm()

    def _after_forward(self, module: nn.Module, inputs: Any, output: Any) -> None:
        """Count the output's graph as unused until a gradient flows through it, as for a saliency map."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or not self.is_evaluating(module):  # type: ignore[attr-defined, no-untyped-call]
            return
        with self._errors:
            number = self._evaluations
            for tensor in tensors_in(output) if len(self._unused_graphs) < _MAX_UNUSED_GRAPHS else ():
                if tensor.grad_fn is not None:
                    self._unused_graphs.add(number)
                    tensor.grad_fn.register_prehook(lambda _: self._unused_graphs.discard(number))


class BackwardHook(Protocol):
    """Something that has to surround every backward pass, as a memory budget does."""

    def around_backward(self) -> AbstractContextManager[Any]: ...


class PhaseTracker:
    """Fills the timeline. `phase` is one of `records.summary.PHASES`, and is "forward" between the others.

    Sampling has a small share of the run's time. While that lasts, a step is *sampled*: it takes a sample at
    the end of each phase. The early steps and all evaluations are sampled in any case.
    """

    def __init__(self, meter: Meter, errors: ErrorTrap) -> None:
        self.phase = "setup"
        self.timeline = MemoryTimeline()
        self.modules: list[ModuleMemory] = []
        self.backward_hooks: list[BackwardHook] = []
        self.backwards = BackwardDetector(self._backward)
        self.evals = EvalDetector(self._on_forward, errors)
        self._meter, self._errors = meter, errors
        self._model: nn.Module | None = None
        self._optimizer_hooks = ExitStack()
        self._profiler: ModuleProfiler | None = None
        self._step, self._step_began_s = 0, 0.0
        self._in_epoch = self._has_trained = self._steps_are_slow = False
        self._is_sampled = True
        self._next_sample_s = time.perf_counter() - _FIRST_ALLOWANCE_S / _SAMPLING_SHARE
        # The id of an error that left a sync or an evaluation, and which of the two it was.
        self._raised_in: tuple[int, str] | None = None

    def attach(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.close()
        self._model = model
        self.evals.attach(model)
        self.backwards.attach(optimizers)
        for each in dict.fromkeys(optimizers):
            self._optimizer_hooks.enter_context(each.register_step_pre_hook(self._before_optimizer_step))
            self._optimizer_hooks.enter_context(each.register_step_post_hook(self._after_optimizer_step))

    def begin_step(self, step: int, is_early: bool) -> None:
        if not self._in_epoch or self.phase == "evaluation":
            self._enter("forward", only_if_peak=self._has_trained)
        if not self._in_epoch:
            self.evals.note_modes()
        if self._model is not None:
            self.backwards.begin_step()
        now_s = time.perf_counter()
        self._steps_are_slow, self._step_began_s = now_s - self._step_began_s > _SLOW_STEP_S, now_s
        self._next_sample_s = max(self._next_sample_s, now_s - _FIRST_ALLOWANCE_S / _SAMPLING_SHARE)
        is_sampled = is_early or now_s >= self._next_sample_s
        if is_sampled and not self._is_sampled:
            self._sample("forward", only_if_peak=True)  # A peak in the steps between is not this one's.
        self.phase, self._is_sampled = "forward", is_sampled
        self._step, self._in_epoch = step, True

    def begin_own_forward(self) -> None:
        # In an optimizer's closure, the step has begun before its forward pass.
        self.phase = "forward" if self.phase == "optimizer" else self.phase
        self.backwards.begin_own_forward()

    def profile_modules(self, device: torch.device) -> None:
        """Measure what each module keeps, from now until the next backward pass, and put it in `modules`."""
        if self._model is not None and not has_compiled():
            self._profiler = ModuleProfiler(self._model, device, self._meter, self._errors)

    def end_step(self, logged_tensors: int) -> None:
        """End the step. The phase stays as it is, since an error may be on its way up."""
        started_s, is_evaluation = time.perf_counter(), self.phase == "evaluation"
        is_sampled = self._is_sampled or is_evaluation
        with self._errors:
            self._finish_profile()
            if sample := self._meter.end_step(self._step, logged_tensors, is_sampled):
                self.timeline.add(self._step, self.phase if is_sampled else None, sample, not is_evaluation)
            if self._model is not None:
                self.backwards.end_step()
        if is_sampled:
            self._next_sample_s += (time.perf_counter() - started_s) / _SAMPLING_SHARE

    def end_epoch(self, steps: int) -> None:
        self._enter("setup", only_if_peak=True)
        if not self._is_sampled:
            self._sample("setup", only_if_peak=True)
        self._step, self._in_epoch, self._has_trained, self._is_sampled = steps, False, True, True
        self._meter.leaks.end_epoch()
        self.evals.arm()

    def sample_between_epochs(self) -> None:
        if not self._in_epoch:
            self._sample(self.phase, only_if_peak=self._has_trained and self.phase == "setup")

    @contextmanager
    def syncing(self) -> Iterator[None]:
        before = self.phase
        self._enter("sync", only_if_peak=True)
        try:
            yield
        except BaseException as error:
            self._raised_in = (id(error), "sync")
            raise
        self._enter("forward" if self._in_epoch else before)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.evals.in_run_evaluate = True
        self._enter("evaluation", only_if_peak=True)
        self.evals.arm()
        try:
            yield
        except BaseException as error:
            self._raised_in = (id(error), "evaluation")
            raise
        finally:
            self.evals.in_run_evaluate = False
            self._enter("forward" if self._in_epoch else "setup", only_if_peak=True)

    def site_of(self, error: BaseException) -> OomSite:
        """Return where an out-of-memory error was raised."""
        phase = self._raised_in[1] if self._raised_in and self._raised_in[0] == id(error) else self.phase
        site = OomSite(self._step, phase, self._in_epoch, self._has_trained)
        return locate(error, site, self._model, self.evals.is_evaluating)

    def site_of_resident_peak(self) -> OomSite:
        self.sample_between_epochs()
        step, phase = self.timeline.resident_peak
        return OomSite(step, phase, phase != "setup", step > 0, self.evals.has_unused_graph)

    def move_peak_to(self, site: OomSite) -> None:
        """Record an allocation that failed as the run's peak, whatever was seen before."""
        self.timeline.peak_phase, self.timeline.peak_step = site.phase, site.step
        if site.phase == "evaluation" and site.has_graph:
            self.evals.note_unused_graph()
        self.phase = site.phase

    def close(self) -> None:
        self._finish_profile()
        self._optimizer_hooks.close()
        self.backwards.close()
        self.evals.close()
        self._model = None

    @contextmanager
    def _backward(self, roots: Any) -> Iterator[None]:
        self._finish_profile()
        if self._step in (1, 2) or self._meter.is_probing_for_leaks:
            with self._errors:
                self._meter.leaks.mark_graph(self._step, roots)
        if not self.evals.in_run_evaluate:
            self.phase = "forward"
            self._enter("backward")
        with ExitStack() as stack:
            for hook in self.backward_hooks:
                stack.enter_context(hook.around_backward())
            yield
        if not self.evals.in_run_evaluate:
            self._enter("forward")

    def _before_optimizer_step(self, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        if self.backwards.check_for_missed_pass():
            # This once, the pass and its forward pass share a sample.
            self.phase = "backward"
            self._enter("optimizer")
        self.phase = "optimizer"  # With no sample here, clipping counts as part of the optimizer step.

    def _after_optimizer_step(self, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        self.backwards.end_optimizer_step()
        self.phase = "optimizer"
        self._enter("forward")
        if self._is_sampled:
            self.evals.note_modes()
        if self._is_sampled or self._steps_are_slow:
            self.evals.arm()

    def _on_forward(self, is_evaluation: bool) -> None:
        if is_evaluation != (self.phase == "evaluation"):
            self._enter("evaluation" if is_evaluation else "forward", only_if_peak=True)

    def _enter(self, phase: str, only_if_peak: bool = False) -> None:
        """Change phase, and sample the one that ends. `only_if_peak` is for the gaps between real phases."""
        ended, self.phase = self.phase, phase
        if phase == "evaluation":
            self.evals.begin_evaluation()
        if self._is_sampled or "evaluation" in (ended, phase):
            self._sample(ended, only_if_peak and ended != "evaluation")

    def _sample(self, phase: str, only_if_peak: bool) -> None:
        """Take a sample. In a step that is not sampled, it spans several phases, and so is given none."""
        started_s, is_known = time.perf_counter(), self._is_sampled or phase == "evaluation"
        with self._errors:
            self.timeline.add(self._step, phase if is_known else None, self._meter.sample(), only_if_peak)
        self._next_sample_s += (time.perf_counter() - started_s) / _SAMPLING_SHARE

    def _finish_profile(self) -> None:
        if self._profiler is not None:
            profiler, self._profiler = self._profiler, None
            self.modules = profiler.finish()
