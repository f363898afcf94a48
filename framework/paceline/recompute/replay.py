"""Running recipes again, exactly as they first ran."""

import contextlib
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from paceline.errors import PacelineError
from paceline.recompute.ops import draws_numbers, swap_backend_settings, updates_statistics
from paceline.recompute.steering import Steering
from paceline.recompute.storages import digest_of, digest_of_elements, is_unshared, whole
from paceline.recompute.values import Ledger, Recipe, Value, View, recipes_behind

_OTHER_RESULT = "it gave another result than in the forward pass"


def make_again(value: Value, ledger: Ledger, steering: Steering) -> None:
    """Bring back an absent value, and on the way every other absent one that it is made from."""
    recipes = recipes_behind(value, lambda each: each.storage is not None)
    if recipes is None:
        raise PacelineError(
            "This graph belongs to a step that failed, and memory.budget has let go of its tensors. "
            "Run the forward pass again."
        )
    # A guard may evict meanwhile, but nothing that a later recipe of these is about to read.
    locked = [each for recipe in reversed(recipes) for each in recipe.inputs]
    for each in locked:
        each.locks += 1
    try:
        # As in the forward pass: below autocast and autograd, but with gradients on, by which some ops choose
        # their kernel.
        with (
            torch.set_grad_enabled(True),
            torch._C._DisableAutocast(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            torch._C.DisableTorchFunction(),
        ):
            for recipe in recipes:
                _replay(recipe, ledger, steering)
                for _ in recipe.inputs:
                    locked.pop().locks -= 1
    finally:
        for each in locked:
            each.locks -= 1


def works_in_place(recipe: Recipe) -> bool:
    """Whether a replay may overwrite its first input, which nothing else needs."""
    if not recipe.reads_target:
        return False
    target = recipe.inputs[0]
    return target.uses == 1 and target.storage is not None and is_unshared(target.storage)


def _replay(recipe: Recipe, ledger: Ledger, steering: Steering) -> None:
    for each in recipe.inputs:
        if each.was_written_unseen() or each.storage is None or each.storage.nbytes() != each.nbytes:
            raise _differs(recipe, "one of its inputs has since been changed in place")
    outputs = outputs_in(steering.replay(recipe, lambda: _call(recipe)))
    is_explained = False
    for value, tensor in zip(recipe.outputs, outputs, strict=True):
        if value is not None and value.uses and value.storage is None:
            storage = tensor.untyped_storage()
            if storage.nbytes() != value.nbytes:
                raise _differs(recipe, _OTHER_RESULT)
            if value.digest is not None and value.digest != (digest := digest_of(storage, value.device)):
                if not is_explained:
                    _explain_difference(recipe, outputs[0], steering)
                is_explained, value.has_varied, value.digest = True, True, digest
            ledger.restore(value, storage)


def _explain_difference(recipe: Recipe, result: Tensor, steering: Steering) -> None:
    """Finds why an output of a replay has other bits, and raises PacelineError if backward cannot use it."""
    # The replay may have overwritten its target, which only the tape could reach before.
    for each in recipe.inputs[recipe.reads_target :]:
        if each.storage is None or each.digest != digest_of(each.storage, each.device):
            raise _differs(recipe, _OTHER_RESULT)
    if any(each.has_varied for each in recipe.inputs):
        return
    # The same inputs gave the same result, so the difference is in bytes that the kernel leaves
    # uninitialised: a seed without dropout, padding, or cuDNN's reserve space.
    if recipe.result_digest == digest_of_elements(result):
        return
    if draws_numbers(recipe.kind, recipe.args):
        raise PacelineError(
            f"memory.budget cannot recompute {recipe.op}: {_OTHER_RESULT}, from the same inputs and the "
            "same state of its generator. If another thread draws from that generator, give the thread its "
            "own torch.Generator. Otherwise unset memory.budget."
        )
    steering.varied(recipe)


def outputs_in(result: Any) -> Any:
    return result if isinstance(result, tuple | list) else (result,)


def _call(recipe: Recipe) -> Any:
    kind, args = recipe.kind, recipe.args
    if kind.written:
        args = [_tensor_on(args[0], _target_of(recipe)), *args[1:]]
    args = [_filled(each) for each in args]
    if updates_statistics(kind, args):
        # What it computes in training does not depend on them.
        args[3:5] = [each and args[0].new_ones(each.shape, dtype=each.dtype) for each in args[3:5]]
    kwargs = {name: _filled(each) for name, each in recipe.kwargs.items()}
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
    """Where an op that writes in place may write. The whole storage is copied, since it may write a slice."""
    value = recipe.args[0].value
    if not recipe.reads_target:
        return torch.empty(value.nbytes, dtype=torch.uint8, device=value.device).untyped_storage()
    storage: UntypedStorage = value.storage
    if not works_in_place(recipe):
        return whole(storage, value.device).clone().untyped_storage()
    value.origin = None
    return storage


def _filled(argument: Any) -> Any:
    if type(argument) is View:
        return _tensor_on(argument, argument.value.storage)
    return [_filled(each) for each in argument] if type(argument) is list else argument


def _tensor_on(view: View, storage: Any) -> Tensor:
    tensor = view.on(storage)
    return tensor.requires_grad_() if view.requires_grad else tensor


def _differs(recipe: Recipe, cause: str) -> PacelineError:
    return PacelineError(
        f"memory.budget cannot recompute {recipe.op}: {cause}. Something writes to tensors without going "
        "through torch's ops, such as a raw kernel, NumPy or another thread. Let it write to a clone, or "
        "unset memory.budget."
    )
