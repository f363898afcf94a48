"""The transport of a world of one, which lets every rule run unchanged on a single device."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from paceline.settings import MiB
from paceline.sync.layout import Chunk
from paceline.sync.transports.base import NotFinite, Plan, Transport, Update, all_finite


class Local(Transport):
    name = "none"
    chunk_bytes = 2 * MiB

    def __init__(self, device: torch.device) -> None:
        super().__init__(rank=0, ranks=1)
        self._device = device

    @cached_property
    def staging(self) -> Tensor:  # type: ignore[override]
        return torch.empty(self.chunk_bytes, dtype=torch.uint8, device=self._device)

    def bytes_on(self, device: torch.device) -> int:
        return super().bytes_on(device) if "staging" in vars(self) else 0

    def mix(
        self,
        plan: Plan,
        weights: Sequence[float],
        update: Update | None = None,
        pull: float = 1.0,
        check_finite: bool = False,
    ) -> None:
        if check_finite and plan.views and not all_finite(plan.views):
            raise NotFinite
        if update:
            super().mix(plan, weights, update, pull)

    def _reduce(self, chunk: Chunk, packed: Tensor, shares: list[float]) -> Tensor:
        return packed.to(chunk.summed_as)

    def _share(self, chunk: Chunk, answer: Tensor) -> Tensor:
        return self._staging_for(chunk).copy_(answer)
