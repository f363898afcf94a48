"""The transport among all ranks of a run with islands. Each island sends the model over the link once."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.sync.layout import slice_of, span_of
from paceline.sync.transports.base import (
    Averager,
    GatherPlan,
    NotFinite,
    TransferPlan,
    Transport,
    Update,
    Wait,
)
from paceline.tensors import is_sharded, local_views


@dataclass(kw_only=True)
class IslandPlan(TransferPlan):
    """A plan for each stage of a transfer. FSDP's shards have only the second."""

    inside: TransferPlan
    between: TransferPlan
    gather: GatherPlan


class IslandTransport(Transport):
    """Averages inside each island, averages each rank's slice between the islands, and all-gathers those.

    It only averages and broadcasts. A rule's arithmetic runs on the transport between the islands.
    """

    has_reusable_plans = False

    def __init__(self, inside: Transport, between: Transport, averager: Averager | None = None) -> None:
        """`averager` takes the place of `between` in a mean."""
        self.inside, self.between, self._averager = inside, between, averager or between
        main = between if inside.is_local else inside
        self.rank, self.ranks = between.rank * inside.ranks + inside.rank, between.ranks * inside.ranks
        self.device, self.chunk_bytes = main.device, main.chunk_bytes
        self.name, self.is_local = f"{inside.name} and {between.name}", inside.is_local and between.is_local
        self.frees_processor = inside.frees_processor or between.frees_processor
        self.lacks_cores = between.lacks_cores

    @property
    def sent_bytes(self) -> int:
        """The bytes that this rank has sent to other islands."""
        return self.between.sent_bytes

    @sent_bytes.setter
    def sent_bytes(self, nbytes: int) -> None:
        self.between.sent_bytes = nbytes

    def plan(
        self,
        tensors: Sequence[Tensor],
        exact: bool = False,
        divide_first: bool = False,
        fragments: int = 1,
        has_state: bool = False,
    ) -> IslandPlan:
        inside, size = self.inside, self.inside.ranks
        whole = local_views(each for each in tensors if not is_sharded(each))
        shards = local_views(filter(is_sharded, tensors))
        slices = [
            [
                slice_of(view, span)
                for key, view in enumerate(whole)
                if (span := span_of(view, key, owner, size))
            ]
            for owner in range(size)
        ]
        return IslandPlan(
            whole + shards,
            self.chunk_bytes,
            self.ranks,
            exact,
            inside=inside.plan(whole, exact, divide_first),
            between=self.between.plan(slices[inside.rank] + shards, exact, divide_first),
            gather=GatherPlan(slices, inside.chunk_bytes),
        )

    def reduce_update_gather(
        self,
        plan: TransferPlan,
        rank_weights: Sequence[float],
        update: Update | None = None,
        pull: float = 1.0,
        check_finite: bool = False,
    ) -> None:
        assert isinstance(plan, IslandPlan) and update is None and pull == 1.0
        size = self.inside.ranks
        first = self.rank - self.inside.rank
        if any(own := rank_weights[first : first + size]):
            with _numbered(range(first, first + size)):
                self.inside.reduce_update_gather(plan.inside, own, check_finite=check_finite)
        with _numbered(range(self.inside.rank, self.ranks, size)):
            totals = island_totals(rank_weights, size)
            self._averager.reduce_update_gather(plan.between, totals, check_finite=check_finite)
        self._all_gather_slices(plan)

    def broadcast(self, plan: TransferPlan, source: int) -> None:
        assert isinstance(plan, IslandPlan)
        island, place = divmod(source, self.inside.ranks)
        if island == self.between.rank:
            self.inside.broadcast(plan.inside, place)
        self.between.broadcast(plan.between, island)
        if island != self.between.rank:
            self._all_gather_slices(plan)

    def all_to_all(self, outgoing: Tensor, incoming: Tensor) -> Wait:
        raise NotImplementedError("Only the transports inside and between islands have an all-to-all.")

    def compressed_by(self, compressor: Averager) -> Averager:
        return IslandTransport(self.inside, self.between, compressor)

    def bytes_on(self, device: torch.device) -> int:
        return self.inside.bytes_on(device) + self.between.bytes_on(device)

    @contextlib.contextmanager
    def staging_in(self, buffer: Tensor | None) -> Iterator[None]:
        with self.inside.staging_in(buffer), self.between.staging_in(buffer):
            yield

    def _all_gather_slices(self, plan: IslandPlan) -> None:
        if not (self.inside.is_local or self.between.is_local):
            self.inside.all_gather_owned(plan.gather)


def island_totals(rank_weights: Sequence[float], size: int) -> list[float]:
    """Return the sum of the weights in each island of `size` ranks."""
    return [sum(rank_weights[first : first + size]) for first in range(0, len(rank_weights), size)]


@contextlib.contextmanager
def _numbered(ranks: Sequence[int]) -> Iterator[None]:
    """Give the rank that has sent NaN its number among all ranks."""
    try:
        yield
    except NotFinite as fault:
        raise NotFinite(ranks[fault.rank], fault.view) from None
