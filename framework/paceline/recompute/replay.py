"""Recomputes an absent value by running its recipes again, exactly as they first ran.

Where the tape took checksums, each result is compared with the original. An op that gives another result from
the same inputs is *distrusted*: it is not replayed again.
"""

import contextlib
import logging
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from paceline._torch import below_autograd, is_unshared
from paceline.errors import PacelineError
from paceline.recompute.ops import OpKind, draws_numbers, swap_backend_settings, updates_statistics
from paceline.recompute.values import (
    Recipe,
    Value,
    ValueTable,
    View,
    checksum_of,
    checksum_of_elements,
    flat_view,
    recipes_needed,
)

log = logging.getLogger(__name__)

_OTHER_RESULT = "it gave another result than in the forward pass"
# An op is told from others of its name by this many arguments, such as a convolution's input and weight.
_KEY_ARGUMENTS = 2


class ReplayHooks(Protocol):
    """The part of a tape's policy that a replay calls."""

    def replay(self, recipe: Recipe, call: Callable[[], Any]) -> Any: ...

    def on_mismatch(self, recipe: Recipe) -> None: ...


def recompute(value: Value, table: ValueTable, hooks: ReplayHooks) -> None:
    """Bring back an absent value, and on the way every other absent one that it is made from."""
    recipes = recipes_needed(value, lambda each: each.storage is not None)
    if recipes is None:
        raise PacelineError(
            "This graph belongs to a step that failed, and memory.budget has let go of its tensors. "
            "Run the forward pass again."
        )
    # The evictor may run meanwhile, and must spare what these recipes have yet to read.
    locked = [each for recipe in reversed(recipes) for each in recipe.inputs]
    for each in locked:
        each.locks += 1
    try:
        # Gradients are on as in the forward pass, since some ops choose their kernel by that.
        with torch.set_grad_enabled(True), below_autograd():
            for recipe in recipes:
                _replay(recipe, table, hooks)
                for _ in recipe.inputs:
                    locked.pop().locks -= 1
    finally:
        for each in locked:
            each.locks -= 1


def works_in_place(recipe: Recipe) -> bool:
    """Return whether a replay may overwrite its first input, because nothing else needs that."""
    if not recipe.reads_target:
        return False
    target = recipe.inputs[0]
    return target.uses == 1 and target.storage is not None and is_unshared(target.storage)


def _replay(recipe: Recipe, table: ValueTable, hooks: ReplayHooks) -> None:
    """Run one recipe whose inputs are all held, and restore those of its outputs that are in use."""
    for each in recipe.inputs:
        if each.was_written_unseen() or each.storage is None or each.storage.nbytes() != each.nbytes:
            raise _untracked_write_error(recipe, "one of its inputs has since been changed in place")
    outputs = outputs_in(hooks.replay(recipe, lambda: _call(recipe)))
    is_explained = False
    for value, tensor in zip(recipe.outputs, outputs, strict=True):
        if value is not None and value.uses and value.storage is None:
            storage = tensor.untyped_storage()
            if storage.nbytes() != value.nbytes:
                raise _untracked_write_error(recipe, _OTHER_RESULT)
            if value.checksum is not None and value.checksum != (
                checksum := checksum_of(storage, value.device)
            ):
                if not is_explained:
                    _explain_difference(recipe, outputs[0], hooks)
                is_explained, value.has_varied, value.checksum = True, True, checksum
            table.restore(value, storage)


def _explain_difference(recipe: Recipe, result: Tensor, hooks: ReplayHooks) -> None:
    """Find why an output of a replay has other bits, and raise PacelineError if backward cannot use it."""
    # The replay may have overwritten its target, which only the tape could reach before.
    for each in recipe.inputs[recipe.reads_target :]:
        if each.storage is None or each.checksum != checksum_of(each.storage, each.device):
            raise _untracked_write_error(recipe, _OTHER_RESULT)
    if any(each.has_varied for each in recipe.inputs):
        return
    # The same inputs gave the same result, so the difference is in bytes that the kernel leaves
    # uninitialised: a seed without dropout, padding, or cuDNN's reserve space.
    if recipe.result_checksum == checksum_of_elements(result):
        return
    if draws_numbers(recipe.kind, recipe.args):
        raise PacelineError(
            f"memory.budget cannot recompute {recipe.op}: {_OTHER_RESULT}, from the same inputs and the "
            "same state of its generator. If another thread draws from that generator, give the thread its "
            "own torch.Generator. Otherwise unset memory.budget."
        )
    hooks.on_mismatch(recipe)


def outputs_in(result: Any) -> Any:
    """Return an op's result as a sequence, even if it is a single tensor."""
    return result if isinstance(result, tuple | list) else (result,)


def _call(recipe: Recipe) -> Any:
    """Call a recipe's op, with the generator state and the backend settings of its first run."""
    kind, args = recipe.kind, recipe.args
    if kind.written:
        args = [_tensor_on(args[0], _target_of(recipe)), *args[1:]]
    args = [_with_tensors(each) for each in args]
    if updates_statistics(kind, args):
        # What it computes in training does not depend on them.
        args[3:5] = [each and args[0].new_ones(each.shape, dtype=each.dtype) for each in args[3:5]]
    kwargs = {name: _with_tensors(each) for name, each in recipe.kwargs.items()}
    if recipe.generator is None and recipe.settings is None:
        return kind.call(*args, **kwargs)
    with contextlib.ExitStack() as undo:
        if recipe.generator is not None:
            generator, state = recipe.generator
            undo.callback(generator.set_state, generator.get_state())
            generator.set_state(state)
        if recipe.settings is not None:
            device = recipe.inputs[0].device
            undo.callback(swap_backend_settings, device, swap_backend_settings(device, recipe.settings))
        return kind.call(*args, **kwargs)


def _target_of(recipe: Recipe) -> UntypedStorage:
    """Return the storage for an in-place op to write to. A copy is whole, since it may write a slice."""
    value = recipe.args[0].value
    if not recipe.reads_target:
        return torch.empty(value.nbytes, dtype=torch.uint8, device=value.device).untyped_storage()
    storage: UntypedStorage = value.storage
    if not works_in_place(recipe):
        return flat_view(storage, value.device).clone().untyped_storage()
    value.origin = None
    return storage


def _with_tensors(argument: Any) -> Any:
    """Return a recipe's argument with a tensor in place of each view."""
    if type(argument) is View:
        return _tensor_on(argument, argument.value.storage)
    return [_with_tensors(each) for each in argument] if type(argument) is list else argument


def _tensor_on(view: View, storage: Any) -> Tensor:
    tensor = view.on(storage)
    return tensor.requires_grad_() if view.requires_grad else tensor


def _untracked_write_error(recipe: Recipe, cause: str) -> PacelineError:
    return PacelineError(
        f"memory.budget cannot recompute {recipe.op}: {cause}. Something writes to tensors without going "
        "through torch's ops, such as a raw kernel, NumPy or another thread. Let it write to a clone, or "
        "unset memory.budget."
    )


class DistrustedOps:
    """Remembers, for the whole run, the ops whose replay gave another result from the same inputs.

    cuDNN picks an algorithm for each shape, so at first only calls of the same shapes are distrusted. An op
    that differs again in a later pass is distrusted at every shape, or the run might never settle on a plan.
    """

    def __init__(self) -> None:
        # By the op's name. None stands for every shape.
        self.shapes: dict[str, set[tuple[torch.Size, ...]] | None] = {}
        self._new_names: set[str] = set()

    def covers(self, kind: OpKind, args: Any) -> bool:
        """Return whether this call is distrusted."""
        if kind.name not in self.shapes:
            return False
        shapes = self.shapes[kind.name]
        given = tuple(each.shape for each in args[:_KEY_ARGUMENTS] if isinstance(each, Tensor))
        return shapes is None or given in shapes

    def add(self, recipe: Recipe) -> None:
        """Distrust the calls that are like this recipe, and warn if its op is new here."""
        name = recipe.kind.name
        given = tuple(each.geometry[1] for each in recipe.args[:_KEY_ARGUMENTS] if type(each) is View)
        if name not in self.shapes:
            self.shapes[name] = set()
            _warn(recipe, given)
        elif name not in self._new_names:
            self.shapes[name] = None
        if (shapes := self.shapes[name]) is not None:
            shapes.add(given)
        self._new_names.add(name)

    def end_pass(self) -> bool:
        """Return whether the pass has added any op, which makes its trace and every plan out of date."""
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
