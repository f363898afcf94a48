"""Seeing where a user's own loop is: in backward, in an optimizer's step, or in an evaluation.

Nothing is left on the model, which can still be copied, pickled and scripted.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer

from paceline.tracing import tensors_in


class Phases:
    """`ended(phase, is_minor)` is called as each phase ends. Minor spans are those between the main ones."""

    def __init__(self, ended: Callable[[str, bool], None], on_error: Callable[[Exception], None]) -> None:
        self.now = "setup"
        self.is_probing = False
        self.evaluated_with_gradients = False
        self.before_backward: Callable[[], None] = lambda: None
        self._ended, self._on_error = ended, on_error
        self._model: nn.Module | None = None
        self._trained: set[int] = set()
        self._kept_a_graph = self._is_in_evaluate = False
        self._lookout: Any = None
        self._undo = contextlib.ExitStack()

    def attach(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._model = model
        self._note_modes()
        for optimizer in dict.fromkeys(optimizers):
            self._undo.callback(optimizer.register_step_pre_hook(self._before_step).remove)
            self._undo.callback(optimizer.register_step_post_hook(self._after_step).remove)
        self._undo.callback(_observe_backward(self._before_backward, self._after_backward))

    def enter(self, phase: str, is_minor: bool = True) -> None:
        if not (self.is_probing or "evaluation" in (self.now, phase)):
            self.now = phase
            return
        if self.now == "evaluation":
            self.evaluated_with_gradients |= self._kept_a_graph
            self._kept_a_graph = is_minor = False
        ended, self.now = self.now, phase
        self._ended(ended, is_minor)

    def has_evaluated_with_gradients(self) -> bool:
        return self.evaluated_with_gradients or self._kept_a_graph

    def begin_evaluate(self) -> None:
        self._is_in_evaluate = True
        self.enter("evaluation")
        self.look_out()

    def end_evaluate(self, phase: str) -> None:
        self._is_in_evaluate = False
        self.enter(phase)

    def is_evaluating(self, module: nn.Module) -> bool:
        """A model that is trained in eval mode is not evaluating."""
        return id(module) in self._trained and not module.training

    def look_out(self) -> None:
        """Watch module calls until one in training mode. A hook would make compiled code recompile."""
        if self._lookout is None and self._model is not None and not has_compiled():
            self._lookout = register_module_forward_pre_hook(self._before_forward)

    def close(self) -> None:
        self._stand_down()
        self._undo.close()
        self._model = None

    def _note_modes(self) -> None:
        networks = [self._model, *self._model.children()] if self._model is not None else []
        self._trained = {id(module) for module in networks if module.training}

    def _stand_down(self) -> None:
        if self._lookout is not None:
            self._lookout.remove()
            self._lookout = None

    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        if torch.compiler.is_compiling() or id(module) not in self._trained:
            return
        try:
            if self.is_evaluating(module):
                if self.now != "evaluation":
                    self.enter("evaluation")
                if torch.is_grad_enabled() and not self._kept_a_graph and not self._is_inner(module):
                    # An input that needs its gradient is a saliency map's, or an adversarial example's.
                    wanted = any(tensor.requires_grad for tensor in tensors_in(inputs))
                    self._kept_a_graph = not wanted and any(p.requires_grad for p in module.parameters())
            elif not self._is_in_evaluate:
                if self.now == "evaluation":
                    self.enter("forward")
                self._stand_down()
        except Exception as error:
            self._on_error(error)

    def _is_inner(self, module: nn.Module) -> bool:
        return module is not self._model and not isinstance(self._model, nn.ModuleDict | nn.ModuleList)

    def _before_backward(self) -> None:
        self.before_backward()
        if not self._is_in_evaluate:
            self.now, self._kept_a_graph = "forward", False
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
                self._note_modes()
                self.look_out()


def has_compiled() -> bool:
    """Whether torch.compile has traced anything in this process."""
    from torch._dynamo.utils import compilation_time_metrics

    return bool(compilation_time_metrics)


def _observe_backward(before: Callable[[], None], after: Callable[[], None]) -> Callable[[], None]:
    """torch has no hook for the start of a backward pass, so its entry is wrapped until `undo`."""
    original, depth, is_active = torch.autograd.backward, 0, True

    @functools.wraps(original)
    def backward(*args: Any, **kwargs: Any) -> None:
        nonlocal depth
        # Reentrant checkpointing runs backward inside backward.
        if torch.compiler.is_compiling() or depth or not is_active:
            return original(*args, **kwargs)
        before()
        depth += 1
        try:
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
