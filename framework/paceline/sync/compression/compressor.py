"""A transport's `reduce_update_gather`, with coded changes on the wire in place of values."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.state import State
from paceline.sync.compression.codecs import open_codec
from paceline.sync.layout import Chunk
from paceline.sync.transports.base import TransferPlan, Transport, Update, Wait

# Irrational, and unrelated to each other: a result that rounded up whenever a change did would be biased.
_SCATTER_STRIDE, _GATHER_STRIDE = (5**0.5 - 1) / 2, 2**0.5 - 1


class Compressor(ABC):
    """Reduce-scatters each rank's coded change from a base, and all-gathers the coded change of the goal.

    Every rank adds the same decoded result to the base, so all agree exactly on it, and it is the goal that
    they move towards. Gradients have no base.
    """

    def __init__(self, name: str, transport: Transport, lanes: int) -> None:
        self._turns = 0
        self._transport = transport
        self._codec, self._result_codec = (open_codec(name, transport.device) for _ in range(2))
        lane_bytes = self._lane_bytes(transport.chunk_bytes)
        self._lanes = torch.zeros(lanes, lane_bytes, dtype=torch.uint8, device=transport.device)
        transport.connect_all_to_all(*(lane.view(transport.ranks, -1) for lane in self._lanes[:2]))

    def state_dict(self) -> dict[str, int]:
        return {"turns": self._turns}

    def load_state_dict(self, state: State) -> None:
        self._turns = state["turns"]

    def bytes_on(self, device: torch.device) -> int:
        return self._lanes.nbytes if device == self._transport.device else 0

    def wire_share(self) -> float:
        """Return the size of a coded chunk, as a share of the chunk's."""
        return self._lanes.shape[1] / self._transport.chunk_bytes

    def reduce_update_gather(
        self,
        plan: TransferPlan,
        rank_weights: Sequence[float],
        update: Update | None = None,
        pull: float = 1.0,
        check_finite: bool = False,
        bases: Sequence[Tensor] = (),
    ) -> None:
        """Do what the transport's method does. `bases` has a flat, padded tensor for each partition."""
        transport = self._transport
        self._turns += 1
        # Ranks round at different thresholds, so that their errors cancel in the mean.
        self._codec.shift(self._turns * _SCATTER_STRIDE + transport.rank / transport.ranks)
        self._result_codec.shift(self._turns * _GATHER_STRIDE)
        self._reduce_update_gather(
            plan, rank_weights, update, pull, check_finite and bool(rank_weights[transport.rank]), bases
        )

    @abstractmethod
    def _reduce_update_gather(
        self,
        plan: TransferPlan,
        rank_weights: Sequence[float],
        update: Update | None,
        pull: float,
        check: bool,
        bases: Sequence[Tensor],
    ) -> None: ...

    def _update_slice(
        self, chunk: Chunk, change: Tensor, base: Tensor | None, update: Update | None, wire: Tensor
    ) -> Wait:
        """Turn the mean change of this rank's slice into the goal's, and start sending that to all."""
        rank = self._transport.rank
        if update is not None and base is not None:
            span = chunk.owned(rank)
            own = base[rank, : span.stop - span.start].to(change.device)
            mean = change[: len(own)].add_(own)
            torch.sub(update(chunk, mean).to(change.device), own, out=mean)
        self._result_codec.encode(change[None], wire[rank : rank + 1])
        return self._transport.all_gather(wire)

    def _lane_bytes(self, chunk_bytes: int) -> int:
        ranks = self._transport.ranks
        return ranks * self._codec.row_bytes(chunk_bytes // 4 // ranks)

    def _wire(self, lane: Tensor, chunk: Chunk) -> Tensor:
        return lane[: chunk.ranks * self._codec.row_bytes(chunk.slice_numel)].view(chunk.ranks, -1)


class GpuCompressor(Compressor):
    """Codes a whole chunk in each launch, in the transport's own staging or in what it has borrowed."""

    def __init__(self, name: str, transport: Transport) -> None:
        super().__init__(name, transport, lanes=2)

    def _reduce_update_gather(
        self,
        plan: TransferPlan,
        rank_weights: Sequence[float],
        update: Update | None,
        pull: float,
        check: bool,
        bases: Sequence[Tensor],
    ) -> None:
        transport, staging, lanes = self._transport, self._transport.staging, self._lanes
        if check:
            transport.require_finite(plan.views)
        if len(staging) != transport.chunk_bytes:
            lanes = lanes.new_empty(2, self._lane_bytes(len(staging)))
        shares = [weight / sum(rank_weights) for weight in rank_weights]
        for chunk in plan.chunks_for(len(staging), is_staged_twice=False):
            values, base = chunk.rows_in(staging, chunk.summed_as), _base_of(chunk, bases)
            wire, inbox = self._wire(lanes[0], chunk), self._wire(lanes[1], chunk)
            chunk.pack(flat := values.view(-1))
            if chunk.numel < len(flat):
                flat[chunk.numel :].zero_()
            if base is not None:
                values.sub_(base.to(values.device))
            self._codec.encode(values, wire)
            transport.all_to_all(wire, inbox)()
            self._update_slice(chunk, self._codec.decode_sum(inbox, shares, values), base, update, wire)()
            self._codec.decode(wire, values)
            if base is None:
                chunk.unpack(flat, pull)
            elif base.is_cuda:
                chunk.unpack_rows(base.add_(values), pull)
            else:
                goal = chunk.rows_in(staging, chunk.dtype)
                chunk.unpack(goal.copy_(base.add_(values.cpu())).view(-1), pull)


class HostCompressor(Compressor):
    """Codes a slice at a time, which stays in the processor's cache, while other chunks are on the wire.

    This rank's own slice is sent to no other, and so needs no coding.
    """

    def __init__(self, name: str, transport: Transport) -> None:
        super().__init__(name, transport, lanes=3 * transport.depth + 2)
        self._values = transport.staging
        # A chunk's results arrive where its changes left from.
        lanes, edge = list(self._lanes), 2 * transport.depth + 1
        self._by_owner, self._inbox = lanes[:edge], lanes[edge:]

    def _reduce_update_gather(
        self,
        plan: TransferPlan,
        rank_weights: Sequence[float],
        update: Update | None,
        pull: float,
        check: bool,
        bases: Sequence[Tensor],
    ) -> None:
        chunks, depth = plan.chunks, self._transport.depth
        scatters: deque[Wait] = deque()
        gathers: deque[Wait] = deque()
        for index in range(len(chunks) + 2 * depth):
            if index < len(chunks):
                scatters.append(
                    self._start_scatter(index, chunks[index], _base_of(chunks[index], bases), check)
                )
            if 0 <= (due := index - depth) < len(chunks):
                scatters.popleft()()
                chunk, base = chunks[due], _base_of(chunks[due], bases)
                change = self._mean_change(due, chunk, base, rank_weights, check)
                gathers.append(
                    self._update_slice(chunk, change, base, update, self._lane(self._by_owner, due, chunk))
                )
            if (due := index - 2 * depth) >= 0:
                gathers.popleft()()
                self._finish_gather(due, chunks[due], _base_of(chunks[due], bases), pull)

    def _start_scatter(self, index: int, chunk: Chunk, base: Tensor | None, check: bool) -> Wait:
        wire, rows = self._lane(self._by_owner, index, chunk), chunk.rows_in(self._values, chunk.summed_as)
        for owner in range(chunk.ranks):
            if owner != self._transport.rank:
                self._load(chunk.slices[owner], rows[owner], None if base is None else base[owner], check)
                self._codec.encode(rows[owner : owner + 1], wire[owner : owner + 1])
        return self._transport.all_to_all(wire, self._lane(self._inbox, index, chunk))

    def _mean_change(
        self, index: int, chunk: Chunk, base: Tensor | None, rank_weights: Sequence[float], check: bool
    ) -> Tensor:
        inbox, rows = self._lane(self._inbox, index, chunk), chunk.rows_in(self._values, chunk.summed_as)
        for source in range(chunk.ranks):
            if source == self._transport.rank:
                self._load(chunk.slices[source], rows[source], None if base is None else base[source], check)
            else:
                self._codec.decode(inbox[source : source + 1], rows[source : source + 1])
        first, *others = (source for source, weight in enumerate(rank_weights) if weight)
        change, so_far = rows[first], rank_weights[first]
        for source in others:
            so_far += rank_weights[source]
            change.lerp_(rows[source], rank_weights[source] / so_far)
        return change

    def _finish_gather(self, index: int, chunk: Chunk, base: Tensor | None, pull: float) -> None:
        wire, rows = self._lane(self._by_owner, index, chunk), chunk.rows_in(self._values, chunk.summed_as)
        for owner, part in enumerate(chunk.slices):
            self._codec.decode(wire[owner : owner + 1], rows[owner : owner + 1])
            change = rows[owner, : part.numel]
            part.unpack(change if base is None else base[owner, : part.numel].add_(change), pull)

    def _load(self, part: Chunk, row: Tensor, base: Tensor | None, check: bool) -> None:
        """Put this rank's change of one slice into `row`."""
        change, in_place = row[: part.numel], part.in_place
        if base is not None and in_place is not None and part.dtype == row.dtype:
            torch.sub(in_place, base[: part.numel], out=change)
        else:
            part.pack(row)
            if base is not None:
                change.sub_(base[: part.numel])
        if part.numel < len(row):
            row[part.numel :].zero_()
        # A dot product is the quickest pass, but large finite values can overflow it.
        if check and not math.isfinite(change.dot(change)):
            self._transport.require_finite(part.pieces)

    def _lane(self, lanes: list[Tensor], index: int, chunk: Chunk) -> Tensor:
        return self._wire(lanes[index % len(lanes)], chunk)


def open_compressor(name: str, transport: Transport) -> Compressor:
    return (GpuCompressor if transport.packs_whole_chunks else HostCompressor)(name, transport)


def _base_of(chunk: Chunk, bases: Sequence[Tensor]) -> Tensor | None:
    return chunk.columns_of(bases[chunk.partition]) if bases else None
