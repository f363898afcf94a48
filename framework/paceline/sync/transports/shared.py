"""The transport through shared memory, for CPU ranks on one host."""

import ctypes
import mmap
import os
import secrets
import sys
import time
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor

from paceline.distributed.group import Group
from paceline.distributed.heartbeat import Watchdog
from paceline.distributed.host_group import SLOT_BYTES, WhileWaiting
from paceline.errors import PeerError
from paceline.settings import KiB, MiB
from paceline.sync.layout import Chunk
from paceline.sync.transports.base import Wait
from paceline.sync.transports.host import HostTransport, Rows, Slots

_MOST_TOUCHED_BYTES = 6 * MiB
_PAGE_BYTES = 4 * KiB

_DIRECTORY = "/dev/shm"
_TOKEN_BYTES = 64
# Each rank has a semaphore and, after it, a count of its arrivals, on cache lines of their own.
_RANK_BYTES, _COUNT_OFFSET = 128, 64
_SPINS = 400
_POLL_NS = 50_000_000


class SharedMemoryTransport(HostTransport):
    """Moves slices between CPU ranks through memory that all of them map.

    Each owner has an inbox with a slot for every other rank, and its result goes into the first slot.
    Overwriting a copy that is in the owner's cache by then is a sixth quicker than filling a new slot. One
    barrier per chunk is enough: what was written before it is read before the next.
    """

    name = "shared memory"

    def __init__(self, group: Group, transport_count: int = 1) -> None:
        super().__init__(group.rank, group.size)
        others = self.ranks - 1
        # A result is read until the next barrier. Of two ranks, its one reader is also its next writer.
        lanes = 2 if self.ranks == 2 else 3
        touched_slots = lanes * (3 * others - 1) + 1
        pages = max(_MOST_TOUCHED_BYTES // transport_count // touched_slots // _PAGE_BYTES, 1)
        slot_bytes = min(MiB, pages * _PAGE_BYTES)
        self.chunk_bytes, self._touched_bytes = slot_bytes * self.ranks, slot_bytes * touched_slots
        self._segment = SharedSegment(group, lanes * others * self.chunk_bytes)
        group.host.route_through(self._segment)
        inboxes = self._segment.data.view(lanes, self.ranks, others, slot_bytes)
        self._first_lane = inboxes[0]
        self._inbox = Slots([list(lane[self.rank]) for lane in inboxes], [self.rank] * others)
        self._outbox = Slots(
            [[lane[peer, (self.rank - peer - 1) % self.ranks] for peer in self.peers] for lane in inboxes],
            self.peers,
        )
        self._results = Slots([[lane[peer, 0] for peer in self.peers] for lane in inboxes], self.peers)
        self._own = Slots([[torch.zeros(slot_bytes, dtype=torch.uint8, device="cpu")]], [self.rank])

    def bytes_on(self, device: torch.device) -> int:
        """Return the pages that this rank touches, which its resident size counts though they are shared."""
        return super().bytes_on(device) + self._touched_bytes

    def _start_scatter(self, index: int, chunk: Chunk, rank_weights: Sequence[float]) -> None:
        if rank_weights[self.rank]:
            for peer, slot in zip(self.peers, self._outbox.of(index, chunk), strict=True):
                chunk.slices[peer].pack(slot)

    def _all_to_all(self, outgoing: Rows, incoming: Rows, timeout: timedelta | None) -> Wait:
        """Copy through the first lane. Its barriers wait for as long as the peers make progress."""
        for peer, row in outgoing:
            self._first_lane[peer, (self.rank - peer - 1) % self.ranks, : len(row)].copy_(row)
        self._barrier()
        for slot, (_, row) in zip(self._first_lane[self.rank], incoming, strict=True):
            row.copy_(slot[: len(row)])
        self._barrier()
        return lambda: None

    def _barrier(self) -> None:
        self._segment.data_barrier.wait()

    def _finish_scatter(self, index: int, chunk: Chunk, rank_weights: Sequence[float]) -> Rows:
        rows = zip(self.peers, self._inbox.of(index, chunk), strict=True)
        return [(peer, row) for peer, row in rows if rank_weights[peer]]

    def _buffers(self, index: int, chunk: Chunk) -> tuple[Tensor, Tensor]:
        return self._own.of(index, chunk)[0], self._inbox.of(index, chunk)[0]

    def _start_gather(self, index: int, chunk: Chunk, result: Tensor, pull: float) -> None:
        """Do nothing, since the result already lies where the others read it."""

    def _finish_gather(self, index: int, chunk: Chunk, pull: float) -> None:
        for peer, result in zip(self.peers, self._results.of(index, chunk), strict=True):
            chunk.slices[peer].unpack(result, pull)


class Unavailable(Exception):
    """Why these ranks cannot share memory. All ranks raise it together."""


class SharedSegment:
    """Maps memory into all ranks of a group, with a barrier for data and a board for small values.

    The file never has a name: peers open it through /proc, which only its user may do. So nothing is left in
    /dev/shm however the ranks end.
    """

    def __init__(self, group: Group, data_bytes: int) -> None:
        self._group = group
        barrier_bytes = _RANK_BYTES * group.size
        self._board = _TOKEN_BYTES + 2 * barrier_bytes
        header_bytes = -(-(self._board + 2 * SLOT_BYTES * group.size) // mmap.PAGESIZE) * mmap.PAGESIZE
        self._map = _map_on_all_ranks(group, header_bytes + data_bytes)
        self.data = torch.frombuffer(self._map, dtype=torch.uint8, offset=header_bytes)
        # Ranks may check in while a thread moves data, so each has a barrier of its own.
        self.data_barrier = Barrier(group, self._map, _TOKEN_BYTES)
        self._board_barrier = Barrier(group, self._map, _TOKEN_BYTES + barrier_bytes)

    def exchange(self, slot: bytearray, while_waiting: WhileWaiting) -> bytes:
        """Return every rank's slot. Two boards take turns, so that a quick rank overwrites nothing unread."""
        group = self._group
        board_bytes = SLOT_BYTES * group.size
        board = self._board + self._board_barrier.crossings % 2 * board_bytes
        self._map[board + SLOT_BYTES * group.rank : board + SLOT_BYTES * (group.rank + 1)] = slot
        self._board_barrier.wait(while_waiting)
        return self._map[board : board + board_bytes]


class Barrier:
    """A barrier made of semaphores, which unlike flags also order the ranks' writes on every processor."""

    def __init__(self, group: Group, memory: mmap.mmap, start: int) -> None:
        self._group, self._libc = group, ctypes.CDLL(None)
        offsets = [start + _RANK_BYTES * rank for rank in range(group.size)]
        self._arrivals = [ctypes.c_int64.from_buffer(memory, at + _COUNT_OFFSET) for at in offsets]
        self._others = [ctypes.byref(ctypes.c_char.from_buffer(memory, at)) for at in offsets]
        self._own = self._others.pop(group.rank)
        # With more ranks than cores, a rank that spins keeps the one that it waits for from running.
        self._spins = _SPINS if group.worker.launch.local_size <= (os.cpu_count() or 1) else 1
        working = self._libc.sem_init(self._own, 1, 0) == 0
        if not all(group.all_gather(working)):
            raise Unavailable("this system has no semaphores between processes")

    @property
    def crossings(self) -> int:
        return self._arrivals[self._group.rank].value

    def wait(self, while_waiting: WhileWaiting = None) -> None:
        self._arrivals[self._group.rank].value += 1
        for semaphore in self._others:
            self._libc.sem_post(semaphore)
        try_wait, own = self._libc.sem_trywait, self._own
        for _ in self._others:
            # Peers are usually microseconds away, and waking from sleep takes far longer.
            for _ in range(self._spins):
                if try_wait(own) == 0:
                    break
            else:
                self._sleep_until_posted(while_waiting)

    def _sleep_until_posted(self, while_waiting: WhileWaiting) -> None:
        worker = self._group.worker
        watchdog = Watchdog(worker.heartbeat, while_waiting)
        while True:
            until = (ctypes.c_long * 2)(*divmod(time.time_ns() + _POLL_NS, 10**9))
            if self._libc.sem_timedwait(self._own, until) == 0:
                return
            worker.check()
            arrivals = zip(self._group.global_ranks, self._arrivals, strict=True)
            late = [rank for rank, count in arrivals if count.value < self.crossings]
            if any(map(worker.heartbeat.is_dead, late)):
                raise worker.heartbeat.explain(PeerError("a rank's process has ended"))
            watchdog.check(self._group.name, late)


def _map_on_all_ranks(group: Group, nbytes: int) -> mmap.mmap:
    descriptor, address, problem = -1, None, None
    try:
        if group.rank == 0:
            try:
                if sys.platform != "linux":
                    raise OSError("it needs Linux")
                descriptor = os.open(_DIRECTORY, os.O_TMPFILE | os.O_RDWR, 0o600)
                # Without this, a full /dev/shm would show only later, as SIGBUS.
                os.posix_fallocate(descriptor, 0, nbytes)
                token = secrets.token_bytes(_TOKEN_BYTES)
                os.pwrite(descriptor, token, 0)
                address = (f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino, token)
            except OSError as error:
                problem = f"rank 0 cannot have {nbytes} bytes of {_DIRECTORY} ({error})"
        address = group.broadcast(address)
        if address is not None:
            try:
                mapping = _open(*address, nbytes)
            except OSError as error:
                problem = f"rank {group.rank} cannot open rank 0's memory ({error})"
        for reported in group.all_gather(problem):
            if reported:
                raise Unavailable(reported)
        return mapping
    finally:
        if descriptor >= 0:
            os.close(descriptor)


def _open(path: str, inode: int, token: bytes, nbytes: int) -> mmap.mmap:
    # On another host, or in another container, the path can lead to some other process's file.
    if os.stat(path).st_ino == inode:
        with open(path, "r+b", buffering=0) as file:
            if file.read(len(token)) == token:
                return mmap.mmap(file.fileno(), nbytes)
    raise OSError("it is on another host")
