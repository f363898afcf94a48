"""What a transport does: bring each slice's mean to its owner, and the owner's answer to everyone."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from paceline.sync.layout import Chunk, cut, in_memory_order, largest_magnitudes

Update = Callable[[int, Tensor], Tensor]


class NotFinite(Exception):
    """This rank's values hold NaN or infinity, and were not sent."""


@dataclass
class Plan:
    """Tensors made ready for one transport. It stays valid as long as they keep their storage."""

    views: list[Tensor]
    chunk_bytes: int
    ranks: int
    exact: bool

    @cached_property
    def chunks(self) -> list[Chunk]:
        return cut(self.views, self.chunk_bytes, self.ranks, self.exact)

    @cached_property
    def dense_and_rest(self) -> tuple[list[Tensor], "Plan"]:
        """The large tensors that can be summed where they lie, and a plan for the others."""
        dense: list[Tensor] = []
        rest: list[Tensor] = []
        for view in self.views:
            in_place = view.dtype == torch.float32 and view.is_contiguous() and view.nbytes >= 64 * 2**10
            (dense if in_place and not self.exact else rest).append(view)
        return dense, Plan(rest, self.chunk_bytes, self.ranks, self.exact)


class Transport(ABC):
    """All ranks call `mix` and `broadcast` together, with the same arguments but for their own tensors."""

    name: str
    chunk_bytes: int
    staging: Tensor

    def __init__(self, rank: int, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks
        self.sent_bytes = 0

    def plan(self, tensors: Sequence[Tensor], exact: bool = False) -> Plan:
        views = [in_memory_order(tensor) for tensor in tensors if tensor.numel()]
        return Plan(views, self.chunk_bytes, self.ranks, exact)

    def mix(
        self,
        plan: Plan,
        weights: Sequence[float],
        update: Update | None = None,
        pull: float = 1.0,
        check_finite: bool = False,
    ) -> None:
        """Move the tensors the share `pull` of the way to their weighted mean over the ranks.

        With `update`, the goal is `update(chunk_index, mean)` instead, computed by each slice's owner.
        """
        total = sum(weights)
        shares = [weight / total for weight in weights]
        for index, chunk in enumerate(plan.chunks):
            packed = self._staging_for(chunk)
            if shares[self.rank]:
                chunk.pack(packed)
                if check_finite and not _is_finite(packed[: chunk.numel]):
                    raise NotFinite
            mean = self._reduce(chunk, packed, shares)
            goal = self._share(chunk, update(index, mean) if update else mean)
            chunk.unpack(goal, pull)

    def broadcast(self, plan: Plan, source: int) -> None:
        self.mix(plan, self.only(source))

    def only(self, source: int) -> list[float]:
        return [float(rank == source) for rank in range(self.ranks)]

    def bytes_on(self, device: torch.device) -> int:
        return self.staging.nbytes if self.staging.device == device else 0

    def _staging_for(self, chunk: Chunk) -> Tensor:
        return self.staging.view(chunk.dtype)[: chunk.numel]

    @abstractmethod
    def _reduce(self, chunk: Chunk, packed: Tensor, shares: list[float]) -> Tensor:
        """The mean of the slice that this rank owns, as `chunk.summed_as`."""

    @abstractmethod
    def _share(self, chunk: Chunk, answer: Tensor) -> Tensor:
        """The whole chunk, made of every owner's answer."""


def combine(rows: Sequence[Tensor], shares: Sequence[float], dtype: torch.dtype, out: Tensor) -> Tensor:
    """The weighted mean of each rank's row. It goes into `out` if that has the dtype for it."""
    (first, so_far), *others = [(row, share) for row, share in zip(rows, shares, strict=True) if share]
    if dtype != out.dtype:
        total = first.to(dtype).mul_(so_far)
        for row, share in others:
            total.add_(row, alpha=share)
        return total
    if not others:
        return out.copy_(first)
    if len(others) == 1 and so_far == 0.5:
        # Halving is exact, so this has the bits that DistributedDataParallel gives.
        return torch.add(first, others[0][0], out=out).mul_(0.5)
    # A running mean leaves values on which the ranks agree exactly as they are.
    for row, share in others:
        so_far += share
        first = torch.lerp(first, row, share / so_far, out=out)
    return out


def all_finite(views: list[Tensor]) -> Tensor:
    """A flag on the tensors' device."""
    return largest_magnitudes(views).isfinite().all()


def _is_finite(values: Tensor) -> bool:
    # A sum is the quickest pass, but large finite values can overflow it.
    return math.isfinite(values.sum()) or all(math.isfinite(bound) for bound in values.aminmax())
