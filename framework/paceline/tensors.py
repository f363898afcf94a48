"""Views of tensors, and what makes two of them the same."""

import ctypes
from collections.abc import Iterator

import torch
from torch import Tensor

from paceline._torch import sparse_parts


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """The dense tensors in nested lists, tuples and dicts. A sparse tensor gives its parts."""
    if isinstance(value, torch.Tensor):
        if value.layout == torch.sparse_coo:
            yield from sparse_parts(value)
        elif value.layout == torch.strided and not torch.nn.parameter.is_lazy(value):
            yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def in_memory_order(tensor: Tensor) -> Tensor:
    """A real view of each element once, which is 1-D unless the tensor has gaps."""
    tensor = tensor.data
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if tensor.is_contiguous():
        return tensor if tensor.stride() == (1,) else tensor.view(-1)
    axes = [(stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if stride]
    axes.sort(reverse=True)
    tensor = tensor.as_strided([size for _, size in axes], [stride for stride, _ in axes])
    return tensor.view(-1) if tensor.is_contiguous() else tensor


def bytes_of(tensor: Tensor) -> memoryview:
    """Of a contiguous host tensor, while it lives. Tensor.numpy would make its storage unresizable."""
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")
