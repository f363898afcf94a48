"""Running a user's own step on fake tensors, which have shapes and take no memory."""

from collections.abc import Iterable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily


class Faking(FakeTensorMode):
    """The model stays real, and is only read. It is left with fake gradients."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.has_invented_a_value = False

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten._local_scalar_dense.default:
            return super().dispatch(func, types, args, kwargs or {})
        tensor = args[0]
        # Optimizers count their steps in real tensors on the host. Any other value is a zero, since an
        # error would end the user's loop, and the calibration with it.
        with unset_fake_temporarily():
            if isinstance(tensor, FakeTensor):
                self.has_invented_a_value, tensor = True, torch.zeros((), dtype=tensor.dtype, device="cpu")
            return tensor.item()


def drop_fake_gradients(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        if tensor.is_leaf and isinstance(tensor.grad, FakeTensor):
            tensor.grad = None
