"""Process-wide hooks that see what a script does without telling the run: a backward pass or an evaluation.

They are global so that nothing is left on the model, which can still be copied, pickled and scripted.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from paceline._torch import has_compiled, nodes_made
from paceline.memory.meter import ErrorTrap
from paceline.tensors import parameters_of, tensors_in

_MAX_UNUSED_GRAPHS = 16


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
