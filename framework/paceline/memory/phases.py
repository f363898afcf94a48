"""Seeing where a user's own loop is: in backward, in an optimizer's step, or in an evaluation.

Nothing is left on the model, which can still be copied, pickled and scripted.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer

from paceline._torch import has_compiled
from paceline.tensors import tensors_in

_MOST_FOLLOWED = 16


class Phases:
    """`ended(phase, is_minor)` is called as each phase ends. Minor spans are those between the main ones."""

    def __init__(self, ended: Callable[[str, bool], None], on_error: Callable[[Exception], None]) -> None:
        self.now = "setup"
        self.is_probing = self.has_time = False
        self.before_backward: Callable[[Any], None] = lambda roots: None
        self.around_backward: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
        self._ended, self._on_error = ended, on_error
        self._model: nn.Module | None = None
        self._trained: set[int] = set()
        self._is_in_evaluate = False
        self._lookout: Any = None
        self._follower: Any = None
        # The evaluations, by their number, that built a graph through which no gradient has flowed.
        self._evaluations = 0
        self._idle_graphs: set[int] = set()
        self._undo = contextlib.ExitStack()

    def attach(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._model = model
        self.note_modes()
        for optimizer in dict.fromkeys(optimizers):
            self._undo.callback(optimizer.register_step_pre_hook(self._before_step).remove)
            self._undo.callback(optimizer.register_step_post_hook(self._after_step).remove)
        self._undo.callback(
            _observe_backward(self._before_backward, lambda: self.around_backward(), self._after_backward)
        )

    def enter(self, phase: str, is_minor: bool = True) -> None:
        if not (self.is_probing or "evaluation" in (self.now, phase)):
            self.now = phase
            return
        self._evaluations += phase == "evaluation"
        ended, self.now = self.now, phase
        self._ended(ended, is_minor and ended != "evaluation")

    def has_evaluated_with_gradients(self) -> bool:
        return bool(self._idle_graphs)

    def note_idle_graph(self) -> None:
        self._idle_graphs.add(self._evaluations)

    def begin_evaluate(self) -> None:
        self._is_in_evaluate = True
        self.enter("evaluation")
        self.look_out()

    def end_evaluate(self, phase: str) -> None:
        self._is_in_evaluate = False
        self.enter(phase)

    def is_evaluating(self, module: nn.Module) -> bool:
        """Not a model that is trained in eval mode, nor a frozen part of one that is training."""
        if module.training or id(module) not in self._trained or self._model is None:
            return False
        return not self._model.training or isinstance(self._model, nn.ModuleDict | nn.ModuleList)

    def look_out(self) -> None:
        """Watch module calls until one in training mode. A hook would make compiled code recompile."""
        if self._lookout is None and self._model is not None and not has_compiled():
            self._lookout = register_module_forward_pre_hook(self._before_forward)

    def close(self) -> None:
        self._stand_down()
        self._undo.close()
        self._model = None

    def note_modes(self) -> None:
        networks = [self._model, *self._model.children()] if self._model is not None else []
        self._trained = {id(module) for module in networks if module.training}

    def _stand_down(self) -> None:
        for hook in filter(None, (self._lookout, self._follower)):
            hook.remove()
        self._lookout = self._follower = None

    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        if torch.compiler.is_compiling() or id(module) not in self._trained:
            return
        try:
            if self.is_evaluating(module):
                if self.now != "evaluation":
                    self.enter("evaluation")
                if self._follower is None and torch.is_grad_enabled():
                    self._follower = register_module_forward_hook(self._after_forward)
            elif not self._is_in_evaluate:
                if self.now == "evaluation":
                    self.enter("forward")
                self._stand_down()
        except Exception as error:
            self._on_error(error)

    def _after_forward(self, module: nn.Module, inputs: Any, output: Any) -> None:
        """A saliency map or an adversarial example needs its graph, and shows that by using it."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or not self.is_evaluating(module):  # type: ignore[attr-defined, no-untyped-call]
            return
        try:
            number = self._evaluations
            for tensor in tensors_in(output) if len(self._idle_graphs) < _MOST_FOLLOWED else ():
                if tensor.grad_fn is not None:
                    self._idle_graphs.add(number)
                    tensor.grad_fn.register_prehook(lambda _: self._idle_graphs.discard(number))
        except Exception as error:
            self._on_error(error)

    def _before_backward(self, roots: Any) -> None:
        self.before_backward(roots)
        if not self._is_in_evaluate:
            self.now = "forward"
            self.enter("backward", is_minor=False)

    def _after_backward(self) -> None:
        if not self._is_in_evaluate:
            self.enter("forward", is_minor=False)

    def _before_step(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self.now = "optimizer"  # So clipping counts as part of the step.

    def _after_step(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self.now = "optimizer"
            self.enter("forward", is_minor=False)
            if self.is_probing:
                self.note_modes()
            if self.is_probing or self.has_time:
                self.look_out()


def _observe_backward(
    before: Callable[[Any], None],
    around: Callable[[], AbstractContextManager[Any]],
    after: Callable[[], None],
) -> Callable[[], None]:
    """torch has no hook for the start of a backward pass, so its entry is wrapped until `undo`."""
    original, depth, is_active = torch.autograd.backward, 0, True

    @functools.wraps(original)
    def backward(*args: Any, **kwargs: Any) -> None:
        nonlocal depth
        # Reentrant checkpointing runs backward inside backward.
        if torch.compiler.is_compiling() or depth or not is_active:
            return original(*args, **kwargs)
        before(args[:1])
        depth += 1
        try:
            with around():
                original(*args, **kwargs)
        finally:
            depth -= 1
        return after()

    def undo() -> None:
        nonlocal is_active
        is_active = False
        if torch.autograd.backward is backward:
            torch.autograd.backward = original

    torch.autograd.backward = backward
    return undo
