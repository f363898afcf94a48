"""Reads small results from a GPU without stalling it."""

from typing import Any

import torch
from torch import Tensor


class HostCopy:
    """Copies a tensor to the host behind the work that is queued, and tells when it has arrived."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True, copy=True)
        self._event: Any = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def has_arrived(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> Tensor:
        if not self.has_arrived():
            self._event.synchronize()
        return self._copy
