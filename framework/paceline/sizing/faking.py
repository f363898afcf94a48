"""Running a user's own step on fake tensors, which have shapes and take no memory."""

from collections.abc import Iterable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily


class Faking(FakeTensorMode):
    """The model stays real, and is only read. It is left with fake gradients."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Optimizers count their steps in tensors on the host, and read them.
        if func is torch.ops.aten._local_scalar_dense.default and not isinstance(args[0], FakeTensor):
            with unset_fake_temporarily():
                return args[0].item()
        return super().dispatch(func, types, args, kwargs or {})


def drop_fake_gradients(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        if tensor.is_leaf and isinstance(tensor.grad, FakeTensor):
            tensor.grad = None
