"""Memory shared by the ranks of one host, and a barrier inside it."""

import ctypes
import mmap
import os
import secrets
import sys
import time

import torch

from paceline.distributed.link import SLOT_BYTES
from paceline.distributed.watch import Patience
from paceline.distributed.world import World
from paceline.errors import PeerError

_DIRECTORY = "/dev/shm"
_TOKEN_BYTES = 64
# Each rank has a semaphore and, after it, a count of its arrivals, on cache lines of their own.
_RANK_BYTES, _COUNT_OFFSET = 128, 64
_SPINS = 400
_GLANCE_NS = 50_000_000


class Unavailable(Exception):
    """Why these ranks cannot share memory. All ranks raise it together."""


class Segment:
    """The file never has a name: peers open it through /proc, which only its user may do.

    So nothing is left in /dev/shm however the ranks end.
    """

    def __init__(self, world: World, data_bytes: int) -> None:
        self._world = world
        barrier_bytes = _RANK_BYTES * world.size
        self._board = _TOKEN_BYTES + 2 * barrier_bytes
        header_bytes = -(-(self._board + 2 * SLOT_BYTES * world.size) // mmap.PAGESIZE) * mmap.PAGESIZE
        self._map = _map_on_all_ranks(world, header_bytes + data_bytes)
        self.data = torch.frombuffer(self._map, dtype=torch.uint8, offset=header_bytes)
        # Ranks may meet while a thread moves data, so each has a barrier of its own.
        self.data_barrier = Barrier(world, self._map, _TOKEN_BYTES)
        self._board_barrier = Barrier(world, self._map, _TOKEN_BYTES + barrier_bytes)

    def exchange(self, slot: bytearray) -> bytes:
        """Every rank's slot. Two boards take turns, so that a quick rank overwrites nothing unread."""
        world = self._world
        board_bytes = SLOT_BYTES * world.size
        board = self._board + self._board_barrier.passes % 2 * board_bytes
        self._map[board + SLOT_BYTES * world.rank : board + SLOT_BYTES * (world.rank + 1)] = slot
        self._board_barrier.wait()
        return self._map[board : board + board_bytes]


class Barrier:
    """Semaphores, unlike flags, also order the ranks' writes to the segment on every processor."""

    def __init__(self, world: World, memory: mmap.mmap, start: int) -> None:
        self._world, self._libc = world, ctypes.CDLL(None)
        offsets = [start + _RANK_BYTES * rank for rank in range(world.size)]
        self._arrivals = [ctypes.c_int64.from_buffer(memory, at + _COUNT_OFFSET) for at in offsets]
        self._others = [ctypes.byref(ctypes.c_char.from_buffer(memory, at)) for at in offsets]
        self._own = self._others.pop(world.rank)
        # With more ranks than cores, a rank that spins keeps the one that it waits for from running.
        self._spins = _SPINS if world.size <= (os.cpu_count() or 1) else 1
        working = self._libc.sem_init(self._own, 1, 0) == 0
        if not all(world.gather(working)):
            raise Unavailable("this system has no semaphores between processes")

    @property
    def passes(self) -> int:
        return self._arrivals[self._world.rank].value

    def wait(self) -> None:
        self._arrivals[self._world.rank].value += 1
        for semaphore in self._others:
            self._libc.sem_post(semaphore)
        try_wait, own = self._libc.sem_trywait, self._own
        for _ in self._others:
            # Peers are usually microseconds away, and waking from sleep takes far longer.
            for _ in range(self._spins):
                if try_wait(own) == 0:
                    break
            else:
                self._sleep_until_posted()

    def _sleep_until_posted(self) -> None:
        world = self._world
        patience = Patience(world.watch, world.timeout_s)
        while True:
            until = (ctypes.c_long * 2)(*divmod(time.time_ns() + _GLANCE_NS, 10**9))
            if self._libc.sem_timedwait(self._own, until) == 0:
                return
            world.check()
            late = [rank for rank, count in enumerate(self._arrivals) if count.value < self.passes]
            if any(world.watch.is_dead(rank) for rank in late):
                raise world.watch.explain(PeerError("a rank's process has ended"))
            patience.check(late)


def _map_on_all_ranks(world: World, nbytes: int) -> mmap.mmap:
    descriptor, offer, problem = -1, None, None
    try:
        if world.rank == 0:
            try:
                if sys.platform != "linux":
                    raise OSError("it needs Linux")
                descriptor = os.open(_DIRECTORY, os.O_TMPFILE | os.O_RDWR, 0o600)
                # Without this, a full /dev/shm would show only later, as SIGBUS.
                os.posix_fallocate(descriptor, 0, nbytes)
                token = secrets.token_bytes(_TOKEN_BYTES)
                os.pwrite(descriptor, token, 0)
                offer = (f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino, token)
            except OSError as error:
                problem = f"rank 0 cannot have {nbytes} bytes of {_DIRECTORY} ({error})"
        offer = world.gather(offer)[0]
        if offer is not None:
            try:
                mapping = _open(*offer, nbytes)
            except OSError as error:
                problem = f"rank {world.rank} cannot open rank 0's memory ({error})"
        for reported in world.gather(problem):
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
