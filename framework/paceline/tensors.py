"""The one place that turns a parameter into this rank's local tensor, its flat view and its identity."""

import ctypes
import math
from collections.abc import Collection, Iterable, Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline._torch import local_part_of, shard_of, sparse_parts


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """Yield the dense tensors in nested lists, tuples and dicts. A sparse one or a DTensor gives parts."""
    if isinstance(value, torch.Tensor):
        if value.layout == torch.sparse_coo:
            yield from sparse_parts(value)
        elif value.layout == torch.strided and not torch.nn.parameter.is_lazy(value):
            yield local_part_of(value)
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
    return local_part_of(parameter).data


def is_sharded(tensor: Tensor) -> bool:
    """Say whether it is a DTensor, of which this rank has only some rows."""
    return local_part_of(tensor) is not tensor


def local_start(tensor: Tensor) -> int:
    """Return how many elements come before this rank's, in a tensor that may be sharded by rows."""
    shard = shard_of(tensor) if is_sharded(tensor) else None
    return shard[1][0] * math.prod(tensor.shape[1:]) if shard else 0


def local_views(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return `in_memory_order` of each tensor of which this rank has any element."""
    return [in_memory_order(each) for each in tensors if local_part_of(each).numel()]


def address_of(parameter: Tensor) -> int:
    """Return where this rank's part of a parameter begins in memory."""
    return local_part_of(parameter).data_ptr()


def addresses_of(parameters: Collection[Tensor]) -> list[int]:
    """Return `address_of` each parameter, quickly enough for every step."""
    addresses = list(map(Tensor.data_ptr, parameters))
    return list(map(address_of, parameters)) if 0 in addresses else addresses  # A DTensor gives 0.


def identity_of(parameter: Tensor) -> tuple[int, int, torch.dtype]:
    """Return a key that is equal for parameters that hold the same elements, as tied weights do."""
    return (
        id(parameter) if is_sharded(parameter) else address_of(parameter),
        parameter.numel(),
        parameter.dtype,
    )


def view_identity_of(tensor: Tensor) -> tuple[object, ...]:
    """Return a key that is equal for tensors that hold the same elements in the same arrangement."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.device, tensor.is_conj()
