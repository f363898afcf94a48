"""Chooses among the attached optimizers, steps several as one, and notices one that never steps."""

import weakref
from collections.abc import Sequence
from typing import cast

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from paceline._torch import disable_dynamo, version_of
from paceline.errors import PacelineError
from paceline.records.findings import Findings
from paceline.state import State
from paceline.tensors import parameters_of

Choice = Optimizer | Sequence[Optimizer] | None

_ARGUMENTS = {"step": "loss_fn, batch, ", "backward": "loss, "}
# No script accumulates gradients for as many steps on purpose.
_STEPS_OF_PATIENCE = 200


def choose(choice: Choice, attached: Sequence[Optimizer], method: str) -> list[Optimizer]:
    """Return the optimizers that the script has named in a call of `run.METHOD`."""
    if choice is None and len(attached) > 1:
        call = f"run.{method}({_ARGUMENTS.get(method, '')}"
        raise PacelineError(
            f"{len(attached)} optimizers are attached. Say which one: {call}optimizer). For one loss that "
            f"trains them all, give a list: {call}[first, second])."
        )
    chosen = list(attached if choice is None else choice if isinstance(choice, Sequence) else [choice])
    if not chosen or any(each not in attached for each in chosen):
        raise PacelineError(
            f"run.{method} needs an attached optimizer. Give each to run.attach(model, optimizer). "
            "To train more parameters later, call add_param_group on an attached one."
        )
    if len(chosen) > 1:
        held = [{id(parameter) for parameter in parameters_of(each)} for each in chosen]
        if len(set().union(*held)) < sum(map(len, held)):
            raise PacelineError(
                f"The optimizers given to run.{method} share a parameter, which one loss would then move "
                "twice. Put each parameter in one of them."
            )
    return chosen


class _Joint:
    """Looks like one optimizer to the gradient scaler, so that an overflow in any skips them all."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._optimizers = optimizers
        self.param_groups = [group for each in optimizers for group in each.param_groups]

    def step(self) -> None:
        for each in self._optimizers:
            each.step()


def as_one(optimizers: list[Optimizer]) -> Optimizer:
    return optimizers[0] if len(optimizers) == 1 else cast(Optimizer, _Joint(optimizers))


class SpentGradients:
    """Tells which gradients an own loop has used and will clear, so that a checkpoint can leave them out.

    It follows one gradient of each optimizer. A script that has replaced it between two steps clears them.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        # That gradient at the optimizer's last step, its version, and whether it was a new tensor.
        self._used: dict[Optimizer, tuple[weakref.ref[Tensor], int, bool]] = {}

    def register_hooks(self) -> list[RemovableHandle]:
        return [each.register_step_post_hook(self._note_step) for each in self._optimizers]

    def optimizers(self) -> list[Optimizer]:
        return [
            optimizer
            for optimizer, (used, version, is_cleared) in self._used.items()
            if is_cleared and (gradient := _a_gradient_of(optimizer)) is not None
            if used() is gradient and version_of(gradient) == version
        ]

    @disable_dynamo
    def _note_step(self, optimizer: Optimizer, *_: object) -> None:
        earlier = self._used.pop(optimizer, None)
        if (gradient := _a_gradient_of(optimizer)) is not None:
            is_cleared = earlier is not None and earlier[0]() is not gradient
            self._used[optimizer] = weakref.ref(gradient), version_of(gradient), is_cleared


def _a_gradient_of(optimizer: Optimizer) -> Tensor | None:
    gradients = (each.grad for group in optimizer.param_groups for each in reversed(group["params"]))
    return next((each for each in gradients if each is not None), None)


class IdleOptimizers:
    """Warns of an attached optimizer that never steps.

    One may be meant to begin late. So before the run's end, only gradients that pile up count as a sign.
    """

    def __init__(self, optimizers: Sequence[Optimizer], model: nn.Module, findings: Findings) -> None:
        self._optimizers, self._model, self._findings = optimizers, model, findings
        # Those that have not stepped yet, by their place among the attached ones.
        self._numbers = list(range(len(optimizers)))

    def register_hooks(self) -> list[RemovableHandle]:
        return [each.register_step_post_hook(self._note_step) for each in self._optimizers]

    def before_step(self, optimizers: list[Optimizer], steps: int) -> None:
        """Note a `run.step` that has cleared the gradients of these optimizers."""
        for each in optimizers:
            self._note_step(each)
        for number in self._numbers if steps and steps % _STEPS_OF_PATIENCE == 0 else ():
            if piling := [each for each in self._untrained_by_others(number) if each.grad is not None]:
                self._warn(
                    number,
                    piling[0],
                    f"has not stepped in {steps} steps, while its gradients pile up",
                    "If it is to begin later, freeze its parameters until then with requires_grad_(False).",
                )

    def state_dict(self) -> dict[str, list[int]]:
        return {"idle_optimizers": self._numbers}

    def load_state_dict(self, state: State) -> None:
        self._numbers = list(state.get("idle_optimizers", ()))

    def at_end(self, was_stopped: bool) -> None:
        """Warn at the end of a run that has trained, unless a stop may have come before their turn."""
        have_others_stepped = len(self._numbers) < len(self._optimizers)
        for number in self._numbers:
            optimizer = self._optimizers[number]
            trainable = [each for each in parameters_of(optimizer) if each.requires_grad]
            unused = [each for each in self._untrained_by_others(number) if each.grad is not None]
            # A lone optimizer with state is a wrapper such as SAM, which steps the one inside it.
            is_missed = unused or not was_stopped if have_others_stepped else unused and not optimizer.state
            if trainable and is_missed:
                self._warn(number, (unused or trainable)[0], "never stepped", "Otherwise, do not attach it.")

    def _note_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._numbers:
            self._numbers = [number for number in self._numbers if self._optimizers[number] is not optimizer]

    def _untrained_by_others(self, number: int) -> list[Tensor]:
        others = [each for place, each in enumerate(self._optimizers) if place not in self._numbers]
        trained = {id(parameter) for each in others for parameter in parameters_of(each)}
        return [each for each in parameters_of(self._optimizers[number]) if id(each) not in trained]

    def _warn(self, number: int, parameter: Tensor, problem: str, otherwise: str) -> None:
        name = next((name for name, each in self._model.named_parameters() if each is parameter), "a tensor")
        fix = (
            "run.step(loss_fn, batch, [first, second])"
            if self._optimizers[1:]
            else "run.step(loss_fn, batch)"
        )
        self._findings.warn(
            "idle_optimizer",
            f"Optimizer {number} of run.attach ({type(self._optimizers[number]).__name__}, which holds "
            f"{name}) {problem}. Call its step(), or {fix}. {otherwise}",
            subject=str(number),
            on_all_ranks=True,
        )
