"""The ops whose replay gave another result from the same inputs, and which are therefore not replayed."""

import logging
from typing import Any

import torch
from torch import Tensor

from paceline.recompute.ops import Kind
from paceline.recompute.values import Recipe, View

log = logging.getLogger(__name__)

# An op is told from others of its name by this many arguments, such as a convolution's input and weight.
_TELLING_ARGUMENTS = 2


class Distrust:
    """Remembers such ops for the whole run.

    cuDNN picks an algorithm for each shape, so at first only calls of the same shapes are distrusted. An op
    that differs again in a later pass is distrusted at every shape, or the run might never settle on a plan.
    """

    def __init__(self) -> None:
        # By the op's name. None stands for every shape.
        self.shapes: dict[str, set[tuple[torch.Size, ...]] | None] = {}
        self._new_names: set[str] = set()

    def covers(self, kind: Kind, args: Any) -> bool:
        if kind.name not in self.shapes:
            return False
        shapes = self.shapes[kind.name]
        given = tuple(each.shape for each in args[:_TELLING_ARGUMENTS] if isinstance(each, Tensor))
        return shapes is None or given in shapes

    def add(self, recipe: Recipe) -> None:
        name = recipe.kind.name
        given = tuple(each.geometry[1] for each in recipe.args[:_TELLING_ARGUMENTS] if type(each) is View)
        if name not in self.shapes:
            self.shapes[name] = set()
            _warn(recipe, given)
        elif name not in self._new_names:
            self.shapes[name] = None
        if (shapes := self.shapes[name]) is not None:
            shapes.add(given)
        self._new_names.add(name)

    def end_pass(self) -> bool:
        """Returns whether the pass has found any, which makes its trace and every plan out of date."""
        found, self._new_names = self._new_names, set()
        return bool(found)


def _warn(recipe: Recipe, shapes: tuple[torch.Size, ...]) -> None:
    advice = (
        " cuDNN changes its algorithm when memory is short, and some of its algorithms vary from call to "
        "call. To avoid that, leave more of the GPU free, or set torch.backends.cudnn.deterministic = True."
    )
    log.warning(
        "memory.budget recomputed %s on shapes %s, and got another result from the same inputs. This step's "
        "gradients use that result, so they may differ from those without a budget. Training goes on. Such "
        "calls are no longer recomputed, and keeping their outputs may exceed the budget.%s",
        recipe.op,
        [list(each) for each in shapes],
        advice if recipe.kind.is_convolution else "",
    )
