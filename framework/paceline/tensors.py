"""The one place that turns a parameter into this rank's local tensor, its flat view and its identity."""

import ctypes
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline._torch import sparse_parts


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """Yield the dense tensors in nested lists, tuples and dicts. A sparse tensor gives its parts."""
    if isinstance(value, torch.Tensor):
        if value.layout == torch.sparse_coo:
            yield from sparse_parts(value)
        elif value.layout == torch.strided and not torch.nn.parameter.is_lazy(value):
            yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def in_memory_order(tensor: Tensor) -> Tensor:
    """Return a real view of each local element once, which is 1-D unless the tensor has gaps."""
    tensor = local_tensor(tensor)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    if tensor.is_contiguous():
        return tensor if tensor.stride() == (1,) else tensor.view(-1)
    axes = [(stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if stride]
    axes.sort(reverse=True)
    tensor = tensor.as_strided([size for _, size in axes], [stride for stride, _ in axes])
    return tensor.view(-1) if tensor.is_contiguous() else tensor


def bytes_of(tensor: Tensor) -> memoryview:
    """Return the bytes of a contiguous host tensor, which are valid while it lives.

    Tensor.numpy would make its storage unresizable.
    """
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def local_tensor(parameter: Tensor) -> Tensor:
    """Return the part of a parameter that this rank holds, outside autograd.

    Every sync reads and writes that.
    """
    return parameter.data


def address_of(parameter: Tensor) -> int:
    """Return where this rank's part of a parameter begins in memory."""
    return parameter.data_ptr()


def addresses_of(parameters: Iterable[Tensor]) -> list[int]:
    """Return `address_of` each parameter, quickly enough for every step."""
    return list(map(Tensor.data_ptr, parameters))


def identity_of(parameter: Tensor) -> tuple[int, int, torch.dtype]:
    """Return a key that is equal for parameters that hold the same elements, as tied weights do."""
    return address_of(parameter), parameter.numel(), parameter.dtype


def view_identity_of(tensor: Tensor) -> tuple[object, ...]:
    """Return a key that is equal for tensors that hold the same elements in the same arrangement."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.device, tensor.is_conj()
