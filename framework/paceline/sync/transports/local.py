"""The transport of a world of one, which lets every rule run unchanged on a single device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.settings import MiB
from paceline.sync.transports.base import Plan, Update, Wait
from paceline.sync.transports.staged import StagedTransport


class Local(StagedTransport):
    name = "none"
    chunk_bytes = 2 * MiB
    is_local = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(rank=0, ranks=1, device=device)

    def swap(self, outgoing: Tensor, incoming: Tensor) -> Wait:
        incoming.copy_(outgoing)
        return lambda: None

    def mix(
        self,
        plan: Plan,
        weights: Sequence[float],
        update: Update | None = None,
        pull: float = 1.0,
        check_finite: bool = False,
    ) -> None:
        if check_finite:
            self.require_finite(plan.views)
        if update is not None:
            self._mix_chunks(plan, [1.0], update, pull)

    def _reduce_scatter(self, own: Tensor, whole: Tensor) -> None:
        """The one slice is its own sum."""

    def _all_gather(self, whole: Tensor, own: Tensor) -> None:
        """The one slice is the whole chunk."""
