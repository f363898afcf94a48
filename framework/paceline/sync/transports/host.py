"""The pipeline that gloo and shared memory have in common."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.sync.layout import Chunk
from paceline.sync.transports.base import NotFinite, Plan, Transport, Update, Wait

Rows = list[tuple[int, Tensor]]


class Slots:
    """Staging memory as bytes, by lane. The n-th slot of a lane holds a slice that `owners[n]` owns."""

    def __init__(self, lanes: list[list[Tensor]], owners: list[int]) -> None:
        self._lanes, self._owners = lanes, owners
        self._views: dict[tuple[int, torch.dtype, int], list[Tensor]] = {}

    def of(self, index: int, chunk: Chunk) -> list[Tensor]:
        """The slots of a chunk's lane, cut to its slices. They are kept, since views are slow to make."""
        key = (index % len(self._lanes), chunk.dtype, chunk.numel)
        if key not in self._views:
            if len(self._views) > 256:
                self._views.clear()
            self._views[key] = [
                slot.view(chunk.dtype)[: chunk.slices[owner].numel]
                for slot, owner in zip(self._lanes[key[0]], self._owners, strict=True)
            ]
        return self._views[key]


class HostTransport(Transport):
    """Each chunk passes three stages: ranks offer their slices, owners answer, and ranks collect.

    Successive chunks are in different stages at once, each in its own lane of the staging memory.
    A chunk is small enough to stay in the cache from stage to stage.
    """

    # Whether an answer can be sent from anywhere.
    _answers_in_place = False

    def __init__(self, rank: int, ranks: int) -> None:
        super().__init__(rank, ranks, torch.device("cpu"))
        # Each rank starts with its neighbour, so that no rank gets everyone's data at once.
        self.peers = [(rank + offset) % ranks for offset in range(1, ranks)]

    def mix(
        self,
        plan: Plan,
        weights: Sequence[float],
        update: Update | None = None,
        pull: float = 1.0,
        check_finite: bool = False,
    ) -> None:
        chunks, lead = plan.chunks, self.lead
        for index in range(len(chunks) + lead + 1 if chunks else 0):
            if index < len(chunks):
                self._offer(index, chunks[index], weights)
            self._advance()
            if 0 <= (due := index - lead) < len(chunks):
                self._answer(due, plan, weights, update, pull, check_finite)
            if due >= 1:
                self._collect(due - 1, chunks[due - 1], pull)
        if chunks:
            self._advance()  # The next call starts at the first lane, which another rank may still read.

    def swap(self, outgoing: Tensor, incoming: Tensor) -> Wait:
        if (own := incoming[self.rank]).data_ptr() != outgoing[self.rank].data_ptr():
            own.copy_(outgoing[self.rank])
        self.sent_bytes += own.nbytes * len(self.peers)
        return self._swap(*([(peer, rows[peer]) for peer in self.peers] for rows in (outgoing, incoming)))

    @abstractmethod
    def _swap(self, outgoing: Rows, incoming: Rows) -> Wait: ...

    def _answer(
        self,
        index: int,
        plan: Plan,
        weights: Sequence[float],
        update: Update | None,
        pull: float,
        check: bool,
    ) -> None:
        chunk = plan.chunks[index]
        own, (scratch, answer) = chunk.slices[self.rank], self._desk(index, chunk)
        # No gradient need be kept from another rank's NaN, so their mean can be taken where they lie.
        if self._answers_in_place and plan.divide_first and own.in_place is not None:
            answer = own.in_place
        rows = self._offers(index, chunk, weights)
        if own.numel:
            if weights[self.rank]:
                if own.in_place is None:
                    own.pack(scratch)
                rows = [(self.rank, scratch if own.in_place is None else own.in_place), *rows]
            mean = _combine(rows, weights, chunk.summed_as, plan.divide_first, out=answer)
            # A dot product is the quickest pass, but large finite values can overflow it.
            if check and not math.isfinite(mean.dot(mean)):
                self._find_the_culprit(own, sorted(rows, key=lambda row: row[1] is answer))
            if (goal := update(chunk, mean) if update else mean) is not answer:
                answer.copy_(goal)
        self._publish(index, chunk, answer, pull)
        if answer is not own.in_place:
            own.unpack(answer, pull)
        self.sent_bytes += chunk.dtype.itemsize * own.numel * len(self.peers)
        if weights[self.rank]:
            self.sent_bytes += chunk.dtype.itemsize * (chunk.numel - own.numel)

    def _find_the_culprit(self, own: Chunk, rows: Rows) -> None:
        """A row that the mean has overwritten comes last, so it is blamed only if no other is at fault."""
        for rank, row in rows:
            values = own.pieces if rank == self.rank else row.split([piece.numel() for piece in own.pieces])
            for piece, value in zip(own.pieces, values, strict=True):
                if not value.isfinite().all():
                    raise NotFinite(rank, piece)

    @abstractmethod
    def _offer(self, index: int, chunk: Chunk, weights: Sequence[float]) -> None:
        """Start this rank's copy of each slice on its way to the owner."""

    def _advance(self) -> None:
        """Called on every rank between offering and answering, and at the end."""

    @abstractmethod
    def _offers(self, index: int, chunk: Chunk, weights: Sequence[float]) -> Rows:
        """The other ranks' copies of this rank's slice, but for those of weight zero."""

    @abstractmethod
    def _desk(self, index: int, chunk: Chunk) -> tuple[Tensor, Tensor]:
        """Where this rank packs its own slice, and where it answers: there, or over its neighbour's offer."""

    def _publish(self, index: int, chunk: Chunk, answer: Tensor, pull: float) -> None:
        """Start the answer on its way to the others."""

    @abstractmethod
    def _collect(self, index: int, chunk: Chunk, pull: float) -> None:
        """Apply the other owners' answers."""


def _combine(
    rows: Rows, weights: Sequence[float], dtype: torch.dtype, divide_first: bool, out: Tensor
) -> Tensor:
    """The rows' weighted mean. It goes into `out` if that has the dtype for it."""
    if dtype != out.dtype or divide_first:
        (first, mean), *others = sorted(rows, key=lambda row: row[1] is not out)
        total = sum(weights)
        share = weights[first] / total
        mean = torch.mul(mean, share, out=out) if dtype == out.dtype else mean.to(dtype).mul_(share)
        for rank, row in others:
            mean.add_(row, alpha=weights[rank] / total)
        return mean
    (first, mean), *others = rows
    if not others:
        return out.copy_(mean)
    # A running mean leaves values on which the ranks agree exactly as they are.
    so_far = weights[first]
    for rank, row in others:
        so_far += weights[rank]
        mean = torch.lerp(mean, row, weights[rank] / so_far, out=out)
    return out
