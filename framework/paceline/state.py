"""How the parts of a run are saved in a checkpoint and restored from it."""

from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

State = Mapping[str, Any]


class Stateful(Protocol):
    """A part of a run that checkpoints hold. Its keys are the format on disk, so they never change."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: State) -> None: ...


class SavedTensor(Protocol):
    """A tensor that is still in a checkpoint's file. There its dimensions lie in `order`."""

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def order(self) -> list[int]: ...

    def read_part_into(self, target: Tensor, first: int) -> None:
        """Fill a contiguous tensor with the saved elements from number `first` on."""
