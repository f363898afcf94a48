"""The transport over gloo. It uses sends and receives, since gloo's reduce-scatter copies its whole input."""

import contextlib
import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paceline.distributed.group import Group
from paceline.settings import KiB, MiB
from paceline.sync.layout import Chunk
from paceline.sync.transports.base import Wait
from paceline.sync.transports.host import HostTransport, Rows, Slots

_SCATTER_TAG, _GATHER_TAG, _ALL_TO_ALL_TAG = 1, 2, 3


class GlooTransport(HostTransport):
    """Sends slices over gloo. A slice that is one piece is sent and received where it lies.

    Staging is on the host, for GPUs too, so ranks that share a GPU spend none of it on syncs.
    """

    name = "gloo"
    depth = 1
    frees_processor = _reduces_in_place = True

    def __init__(self, group: Group, transport_count: int = 1) -> None:
        super().__init__(group.rank, group.size)
        self._host = group.host
        # The process groups that carry data to lower ranks and to higher ones.
        self._hosts = (group.host, group.host)
        self.lacks_cores = group.is_on_one_node and all(
            group.all_gather(_has_no_spare_core(group.worker.launch.local_size))
        )
        if self.lacks_cores:
            # gloo's thread spins while a connection is being written to. It must not take the writer's core,
            # and with a connection for each direction it seldom has to wait at all.
            with _threads_that_never_preempt():
                self._hosts = (group.new_host_group(), group.new_host_group())
        slot_bytes = 6 * MiB // transport_count // (5 * self.ranks - 2) // KiB * KiB
        self.chunk_bytes = slot_bytes * self.ranks
        own = torch.zeros(3, self.ranks, slot_bytes, dtype=torch.uint8, device="cpu")
        inbox = torch.zeros(2, self.ranks - 1, slot_bytes, dtype=torch.uint8, device="cpu")
        self._staging_bytes = own.nbytes + inbox.nbytes
        self._by_owner = Slots([list(lane) for lane in own], list(range(self.ranks)))
        self._inbox = Slots([list(lane) for lane in inbox], [self.rank] * len(self.peers))
        self._scattering: deque[tuple[list[Any], Rows]] = deque()
        self._gathering: deque[tuple[list[Any], Rows]] = deque()

    def bytes_on(self, device: torch.device) -> int:
        return super().bytes_on(device) + (self._staging_bytes if device.type == "cpu" else 0)

    def _start_scatter(self, index: int, chunk: Chunk, rank_weights: Sequence[float]) -> None:
        inbox, slots = self._inbox.of(index, chunk), self._by_owner.of(index, chunk)
        rows = [(peer, row) for peer, row in zip(self.peers, inbox, strict=True) if rank_weights[peer]]
        transfers = self._receive(rows, _SCATTER_TAG)
        for peer in self.peers if rank_weights[self.rank] else ():
            if (sent := chunk.slices[peer].in_place) is None:
                chunk.slices[peer].pack(sent := slots[peer])
            transfers += self._send([(peer, sent)], _SCATTER_TAG)
        self._scattering.append((transfers, rows))

    def _finish_scatter(self, index: int, chunk: Chunk, rank_weights: Sequence[float]) -> Rows:
        transfers, rows = self._scattering.popleft()
        self._host.wait(transfers)
        return rows

    def _buffers(self, index: int, chunk: Chunk) -> tuple[Tensor, Tensor]:
        slot = self._by_owner.of(index, chunk)[self.rank]
        return slot, slot

    def _start_gather(self, index: int, chunk: Chunk, result: Tensor, pull: float) -> None:
        slots = self._by_owner.of(index, chunk)
        direct: Rows = []
        staged: Rows = []
        for peer in self.peers:
            if (target := chunk.slices[peer].inbox(pull)) is not None:
                direct.append((peer, target))
            else:
                staged.append((peer, slots[peer]))
        transfers = self._receive(direct + staged, _GATHER_TAG)
        transfers += self._send([(peer, result) for peer in self.peers], _GATHER_TAG)
        self._gathering.append((transfers, staged))

    def _finish_gather(self, index: int, chunk: Chunk, pull: float) -> None:
        transfers, staged = self._gathering.popleft()
        self._host.wait(transfers)
        for peer, result in staged:
            chunk.slices[peer].unpack(result, pull)

    def _all_to_all(self, outgoing: Rows, incoming: Rows, timeout: timedelta | None) -> Wait:
        transfers = self._receive(incoming, _ALL_TO_ALL_TAG) + self._send(outgoing, _ALL_TO_ALL_TAG)
        return partial(self._host.wait, transfers, timeout)

    def _send(self, rows: Rows, tag: int) -> list[Any]:
        return [self._hosts[self.rank < peer].send(row, peer, tag) for peer, row in rows if row.numel()]

    def _receive(self, rows: Rows, tag: int) -> list[Any]:
        return [self._hosts[peer < self.rank].receive(row, peer, tag) for peer, row in rows if row.numel()]


def _has_no_spare_core(ranks: int) -> bool:
    return sys.platform == "linux" and len(os.sched_getaffinity(0)) <= ranks * torch.get_num_threads()


@contextlib.contextmanager
def _threads_that_never_preempt() -> Iterator[None]:
    """Make threads that start in this context wait their turn for a core, though they keep their share."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
