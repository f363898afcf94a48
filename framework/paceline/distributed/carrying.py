"""Pickling a user's values for other ranks."""

import io
import pickle
from typing import Any

import torch
from torch import Tensor


def pack(value: object) -> bytes:
    """A GPU tensor arrives on the receiver's own GPU. Plain pickling would open a context on the sender's."""
    file = io.BytesIO()
    _Packer(file).dump(value)
    return file.getvalue()


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        # A copy leaves behind the graph, and the rest of a larger storage.
        return _unpack_tensor, (pickle.dumps(value.detach().to("cpu", copy=True)), value.is_cuda)


def _unpack_tensor(data: bytes, was_on_gpu: bool) -> Tensor:
    tensor: Tensor = pickle.loads(data)
    return tensor.to(torch.device("cuda")) if was_on_gpu else tensor
