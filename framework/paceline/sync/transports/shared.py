"""Slices through shared memory, for CPU ranks on one host."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.distributed.world import World
from paceline.settings import KiB, MiB
from paceline.sync.layout import Chunk
from paceline.sync.transports.base import Wait
from paceline.sync.transports.host import HostTransport, Rows, Slots
from paceline.sync.transports.segment import Segment

_MOST_TOUCHED_BYTES = 6 * MiB
_PAGE_BYTES = 4 * KiB


class Shared(HostTransport):
    """Each owner has an inbox with a slot for every other rank, and answers in the first of them.

    Overwriting an offer, which is in the owner's cache by then, is a sixth quicker than filling a new slot.
    One barrier per chunk is enough: what was written before it is read before the next.
    """

    name = "shared memory"

    def __init__(self, world: World) -> None:
        super().__init__(world.rank, world.size)
        others = self.ranks - 1
        # An answer is read until the next barrier. Of two ranks, its one reader is also its next writer.
        lanes = 2 if self.ranks == 2 else 3
        touched_slots = lanes * (3 * others - 1) + 1
        slot_bytes = min(MiB, max(_MOST_TOUCHED_BYTES // touched_slots // _PAGE_BYTES, 1) * _PAGE_BYTES)
        self.chunk_bytes, self._touched_bytes = slot_bytes * self.ranks, slot_bytes * touched_slots
        self._segment = Segment(world, lanes * others * self.chunk_bytes)
        world.link.shortcut = self._segment.exchange
        inboxes = self._segment.data.view(lanes, self.ranks, others, slot_bytes)
        self._first_lane = inboxes[0]
        self._inbox = Slots([list(lane[self.rank]) for lane in inboxes], [self.rank] * others)
        self._outbox = Slots(
            [[lane[peer, (self.rank - peer - 1) % self.ranks] for peer in self.peers] for lane in inboxes],
            self.peers,
        )
        self._answers = Slots([[lane[peer, 0] for peer in self.peers] for lane in inboxes], self.peers)
        self._own = Slots([[torch.zeros(slot_bytes, dtype=torch.uint8, device="cpu")]], [self.rank])

    def bytes_on(self, device: torch.device) -> int:
        """The pages that this rank touches, which its resident size counts though they are shared."""
        return self._touched_bytes

    def _offer(self, index: int, chunk: Chunk, weights: Sequence[float]) -> None:
        if weights[self.rank]:
            for peer, slot in zip(self.peers, self._outbox.of(index, chunk), strict=True):
                chunk.slices[peer].pack(slot)

    def _swap(self, outgoing: Rows, incoming: Rows) -> Wait:
        for peer, row in outgoing:
            self._first_lane[peer, (self.rank - peer - 1) % self.ranks, : len(row)].copy_(row)
        self._advance()
        for slot, (_, row) in zip(self._first_lane[self.rank], incoming, strict=True):
            row.copy_(slot[: len(row)])
        self._advance()
        return lambda: None

    def _advance(self) -> None:
        self._segment.data_barrier.wait()

    def _offers(self, index: int, chunk: Chunk, weights: Sequence[float]) -> Rows:
        rows = zip(self.peers, self._inbox.of(index, chunk), strict=True)
        return [(peer, row) for peer, row in rows if weights[peer]]

    def _desk(self, index: int, chunk: Chunk) -> tuple[Tensor, Tensor]:
        return self._own.of(index, chunk)[0], self._inbox.of(index, chunk)[0]

    def _collect(self, index: int, chunk: Chunk, pull: float) -> None:
        for peer, answer in zip(self.peers, self._answers.of(index, chunk), strict=True):
            chunk.slices[peer].unpack(answer, pull)
