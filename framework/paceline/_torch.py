"""Every use of a private torch API, each in one small function. tests/test_torch.py checks each of them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

F = TypeVar("F", bound=Callable[..., Any])


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def hidden_from_dynamo(function: F) -> F:
    """torch.compile leaves it and all that it calls alone. Unlike torch's decorator, this costs no time."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def edit_mode_stack(edit: Callable[[list[Any]], list[Any]]) -> list[Any]:
    """Replace this thread's dispatch modes, from the bottom up, with `edit` of them. Returns the old ones."""
    modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
    modes.reverse()
    for mode in edit(modes):
        torch._C._push_on_torch_dispatch_stack(mode)
    return modes


def remove_mode(unwanted: object) -> list[Any]:
    """Wherever it lies in the stack. Returns the modes as they were."""
    return edit_mode_stack(lambda modes: [mode for mode in modes if mode is not unwanted])


def has_own_storage(tensor: torch.Tensor) -> bool:
    """False for the wrappers of torch.func, and for subclasses that keep their data elsewhere."""
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return plain and torch._C._has_storage(tensor)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    # The public accessors refuse a tensor that is not coalesced, such as an embedding's gradient.
    return tensor._indices(), tensor._values()


def has_compiled() -> bool:
    """Whether torch.compile has traced anything in this process."""
    from torch._dynamo.utils import compilation_time_metrics

    return bool(compilation_time_metrics)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def add_each(targets: list[Tensor], sources: list[Tensor], factor: float) -> None:
    torch._foreach_add_(targets, sources, alpha=factor)


def lerp_each(targets: list[Tensor], goals: list[Tensor], share: float) -> None:
    torch._foreach_lerp_(targets, goals, share)


def scale_each(tensors: list[Tensor], factor: float | Tensor) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)


def max_norm_each(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, float("inf")))


def scale_and_check(tensors: list[Tensor], factor: Tensor, flag: Tensor) -> None:
    """Multiply the tensors by `factor`, and set `flag` to 1 if any was not finite."""
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, flag, factor)


def divide_each(tensors: list[Tensor], divisor: Tensor) -> None:
    torch._foreach_div_(tensors, divisor)


def shares_storage(tensor: Tensor) -> bool:
    """A storage that no other tensor uses has two owners: the tensor, and its own Python object."""
    return tensor.layout is torch.strided and torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def may_share_storage(tensors: list[Tensor]) -> bool:
    """Rule out `shares_storage` for dense tensors, without making a Python object of each storage."""
    addresses = map(torch._C._storage_address, tensors)  # type: ignore[attr-defined]
    return max(map(torch._C._storage_Use_Count, addresses), default=0) > 1


def nodes_made() -> int:
    """Return how many nodes this thread has added to autograd's graphs so far."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def backward_pass_id() -> int:
    """Return a number for the running backward pass. One that runs inside it has another."""
    return torch._C._current_graph_task_id()


def tables_of(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any], set[str]]:
    """The module's live tables. Watching them is ten times quicker than walking the model at each sync."""
    tables: Any = module._modules, module._parameters, module._buffers
    # TorchScript modules have proxies in place of dicts.
    children, parameters, buffers = (t if isinstance(t, dict) else dict(t.items()) for t in tables)
    return children, parameters, buffers, module._non_persistent_buffers_set


def version_of(tensor: Tensor) -> int:
    """Return how many times torch has written to the tensor in place."""
    return int(tensor._version)
