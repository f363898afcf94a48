"""Slices over gloo's sends and receives. Its own reduce-scatter takes a temporary of the input's size."""

import contextlib
import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paceline.distributed.link import FOREVER
from paceline.distributed.world import World
from paceline.settings import KiB, MiB
from paceline.sync.layout import Chunk
from paceline.sync.transports.base import Wait
from paceline.sync.transports.host import HostTransport, Rows, Slots

_OFFER_TAG, _ANSWER_TAG, _SWAP_TAG = 1, 2, 3


class Gloo(HostTransport):
    """A slice that is one piece is sent and received where it lies.

    Staging is on the host, for GPUs too, so ranks that share a GPU spend none of it on syncs.
    """

    name = "gloo"
    lead = 1
    waits_for_wire = _answers_in_place = True

    def __init__(self, world: World) -> None:
        super().__init__(world.rank, world.size)
        self._link = world.link
        # The links that carry data to lower ranks and to higher ones.
        self._links = (world.link, world.link)
        self.lacks_cores = all(world.gather(world.launch.has_one_agent and _has_no_spare_core(world.size)))
        if self.lacks_cores:
            # gloo's thread spins while a connection is being written to. It must not take the writer's core,
            # and with a connection for each direction it seldom has to wait at all.
            with _threads_that_never_preempt():
                self._links = (world.new_link(), world.new_link())
        slot_bytes = 6 * MiB // (5 * self.ranks - 2) // KiB * KiB
        self.chunk_bytes = slot_bytes * self.ranks
        own = torch.zeros(3, self.ranks, slot_bytes, dtype=torch.uint8, device="cpu")
        inbox = torch.zeros(2, self.ranks - 1, slot_bytes, dtype=torch.uint8, device="cpu")
        self._staging_bytes = own.nbytes + inbox.nbytes
        self._by_owner = Slots([list(lane) for lane in own], list(range(self.ranks)))
        self._inbox = Slots([list(lane) for lane in inbox], [self.rank] * len(self.peers))
        self._offering: deque[tuple[list[Any], Rows]] = deque()
        self._answering: deque[tuple[list[Any], Rows]] = deque()

    def bytes_on(self, device: torch.device) -> int:
        return self._staging_bytes if device.type == "cpu" else 0

    def _offer(self, index: int, chunk: Chunk, weights: Sequence[float]) -> None:
        inbox, slots = self._inbox.of(index, chunk), self._by_owner.of(index, chunk)
        rows = [(peer, row) for peer, row in zip(self.peers, inbox, strict=True) if weights[peer]]
        transfers = self._receive(rows, _OFFER_TAG)
        for peer in self.peers if weights[self.rank] else ():
            if (offer := chunk.slices[peer].in_place) is None:
                chunk.slices[peer].pack(offer := slots[peer])
            transfers += self._send([(peer, offer)], _OFFER_TAG)
        self._offering.append((transfers, rows))

    def _offers(self, index: int, chunk: Chunk, weights: Sequence[float]) -> Rows:
        transfers, rows = self._offering.popleft()
        self._link.wait(transfers)
        return rows

    def _desk(self, index: int, chunk: Chunk) -> tuple[Tensor, Tensor]:
        slot = self._by_owner.of(index, chunk)[self.rank]
        return slot, slot

    def _publish(self, index: int, chunk: Chunk, answer: Tensor, pull: float) -> None:
        slots = self._by_owner.of(index, chunk)
        direct: Rows = []
        staged: Rows = []
        for peer in self.peers:
            if (target := chunk.slices[peer].inbox(pull)) is not None:
                direct.append((peer, target))
            else:
                staged.append((peer, slots[peer]))
        transfers = self._receive(direct + staged, _ANSWER_TAG)
        transfers += self._send([(peer, answer) for peer in self.peers], _ANSWER_TAG)
        self._answering.append((transfers, staged))

    def _collect(self, index: int, chunk: Chunk, pull: float) -> None:
        transfers, staged = self._answering.popleft()
        self._link.wait(transfers)
        for peer, answer in staged:
            chunk.slices[peer].unpack(answer, pull)

    def _swap(self, outgoing: Rows, incoming: Rows) -> Wait:
        return partial(self._link.wait, self._receive(incoming, _SWAP_TAG) + self._send(outgoing, _SWAP_TAG))

    def spread_patiently(self, rows: Tensor) -> Wait:
        transfers = self._receive([(peer, rows[peer]) for peer in self.peers], _SWAP_TAG)
        transfers += self._send([(peer, rows[self.rank]) for peer in self.peers], _SWAP_TAG)
        return partial(self._link.wait, transfers, FOREVER)  # The watch ends a wait for a rank that is stuck.

    def _send(self, rows: Rows, tag: int) -> list[Any]:
        return [self._links[self.rank < peer].send(row, peer, tag) for peer, row in rows if row.numel()]

    def _receive(self, rows: Rows, tag: int) -> list[Any]:
        return [self._links[peer < self.rank].receive(row, peer, tag) for peer, row in rows if row.numel()]


def _has_no_spare_core(ranks: int) -> bool:
    return sys.platform == "linux" and len(os.sched_getaffinity(0)) <= ranks * torch.get_num_threads()


@contextlib.contextmanager
def _threads_that_never_preempt() -> Iterator[None]:
    """Threads that start in this context keep their share of the processor, but wait their turn for it."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
