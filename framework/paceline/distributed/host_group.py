"""A gloo group of Paceline's own, for values and tensors on the host."""

import contextlib
import itertools
import mmap
import pickle
import struct
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist

from paceline.distributed.heartbeat import Heartbeat, Watchdog
from paceline.errors import PacelineError
from paceline.settings import KiB, MiB

T = TypeVar("T")
# What a rank does every 50 ms while it waits for the others.
WhileWaiting = Callable[[], None] | None

FOREVER = timedelta(days=365)
_POLL = timedelta(milliseconds=50)
_UNUSED_TAG = 2**20
_LENGTH = struct.Struct("<q")
# A rank's slot in a shortcut.
SLOT_BYTES = 4 * KiB
# All ranks' slots for gloo. This is address space: only the pages that a message reaches take memory.
_INBOX_BYTES = 64 * MiB
# The memory of a gather above this size is given back.
_KEPT_BYTES = 256 * KiB


class SlotExchange(Protocol):
    """A quicker way than gloo to give every rank the others' slots of `SLOT_BYTES`."""

    def exchange(self, slot: bytearray, while_waiting: WhileWaiting) -> bytes: ...


class HostGroup:
    """A gloo process group for Python values and host tensors, whose waits end in errors that name a rank.

    It is outside torch.distributed's registry, so a user's own collectives never interleave with it.
    """

    def __init__(self, store: dist.Store, name: str, rank: int, size: int, heartbeat: Heartbeat) -> None:
        self._name, self._rank, self._size, self._heartbeat = name, rank, size, heartbeat
        heartbeat.gathers.setdefault(name, 0)
        self._timeout = timedelta(seconds=heartbeat.timeout_s)
        self.gloo: Any = dist.ProcessGroupGloo(store, rank, size, max(self._timeout, timedelta(seconds=60)))
        # Paceline times its waits itself, to name the rank that is late.
        self.gloo.set_timeout(FOREVER)
        self._shortcut: SlotExchange | None = None
        self._own_slot = bytearray(SLOT_BYTES)
        self._open_inbox(max(_INBOX_BYTES // size, SLOT_BYTES))
        heartbeat.connections.append(self)

    def route_through(self, shortcut: SlotExchange) -> None:
        """Gather through shared memory from now on. All ranks call it together."""
        self._shortcut = shortcut

    def all_gather(self, value: T, while_waiting: WhileWaiting = None) -> list[T]:
        """Return every rank's value. Each call starts with the same collective, so calls cannot mismatch.

        A slot holds a pickle's length, and the pickle if it fits. Those that do not follow in one collective.
        """
        self._heartbeat.check_aborted()
        payload = pickle.dumps(value)
        slot_bytes = SLOT_BYTES if self._shortcut else self._slot_bytes
        room = slot_bytes - _LENGTH.size
        message = _LENGTH.pack(len(payload)) + (payload if len(payload) <= room else b"")
        self._heartbeat.gathers[self._name] += 1
        slots = self._exchange(message, while_waiting)
        lengths = [_LENGTH.unpack_from(slot)[0] for slot in slots]
        late = self._exchange_large(payload, [length * (length > room) for length in lengths])
        # Unpickling ignores what follows a pickle in its slot.
        values = [pickle.loads(late.get(rank, slot[_LENGTH.size :])) for rank, slot in enumerate(slots)]
        if not self._shortcut and (late or sum(lengths) > _KEPT_BYTES):
            # A lone large value is better broadcast, so only several make the slots grow.
            self._open_inbox(2 * max(lengths) if len(late) > 1 else slot_bytes)
        self._heartbeat.check_aborted()
        return values

    def _open_inbox(self, slot_bytes: int) -> None:
        """Map a fresh inbox, which gives back the pages that were written in the last one."""
        memory = mmap.mmap(-1, slot_bytes * self._size, access=mmap.ACCESS_COPY)
        # With huge pages, a message of a few bytes would take 2 MiB. Only Linux has them, and not always.
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_NOHUGEPAGE)
        self._slot_bytes, self._inbox = slot_bytes, memoryview(memory)

    def _exchange(self, message: bytes, while_waiting: WhileWaiting) -> list[memoryview]:
        """Return all ranks' slots, each with that rank's message at its start."""
        if self._shortcut:
            self._own_slot[: len(message)] = message
            slots = self._shortcut.exchange(self._own_slot, while_waiting)
            return _split(memoryview(slots), [SLOT_BYTES] * self._size)
        rooms = [len(message) if rank == self._rank else self._slot_bytes for rank in range(self._size)]
        self._send_to_all(message, self._inbox[: sum(rooms)], rooms, while_waiting)
        return _split(self._inbox, rooms)

    def _exchange_large(self, payload: bytes, lengths: list[int]) -> dict[int, memoryview]:
        """Return the payloads of the ranks whose length is not zero."""
        senders = [rank for rank, length in enumerate(lengths) if length]
        if not senders:
            return {}
        own, inbox = payload[: lengths[self._rank]], memoryview(bytearray(sum(lengths)))
        if len(senders) == 1:
            inbox[: len(own)] = own
            self.wait_for_collective(self.gloo.broadcast(_as_tensor(inbox), senders[0]))
        else:
            self._send_to_all(own, inbox, lengths)
        return {rank: part for rank, part in enumerate(_split(inbox, lengths)) if part}

    def _send_to_all(
        self, message: bytes, inbox: memoryview, rooms: list[int], while_waiting: WhileWaiting = None
    ) -> None:
        """Gather in one hop, where gloo's all-gather takes one for each other rank.

        gloo accepts a message that is shorter than the room for it, so no rank need know another's length.
        """
        outbox, sizes = _as_tensor(bytearray(message) * self._size), [len(message)] * self._size
        collective = self.gloo.alltoall_base(_as_tensor(inbox), outbox, rooms, sizes)
        # Otherwise gloo's thread may free the tensors, which needs the GIL and aborts a process that exits.
        self._latest = collective if outbox.nbytes <= _KEPT_BYTES else None
        self.wait_for_collective(collective, while_waiting)

    def wait_for_collective(self, collective: Any, while_waiting: WhileWaiting = None) -> None:
        """Wait for a collective for as long as the ranks that are late make progress."""
        watchdog = None
        try:
            while not _finishes_soon(collective):
                watchdog = watchdog or Watchdog(self._heartbeat, while_waiting)
                watchdog.check(self._name)
        except PacelineError:
            raise
        except RuntimeError as error:
            raise self._heartbeat.explain(error) from None

    def send(self, tensor: torch.Tensor, rank: int, tag: int = 0) -> Any:
        return self._start(self.gloo.send, tensor, rank, tag)

    def receive(self, tensor: torch.Tensor, rank: int, tag: int = 0) -> Any:
        return self._start(self.gloo.recv, tensor, rank, tag)

    def await_any(self, tensor: torch.Tensor, tag: int) -> None:
        """Wait for a message from any rank, for as long as it takes. `abort` does not end the wait."""
        self.gloo.recv_anysource([tensor], tag).wait(FOREVER)

    def _start(self, operation: Any, tensor: torch.Tensor, rank: int, tag: int) -> Any:
        try:
            return operation([tensor], rank, tag)
        except RuntimeError as error:
            raise self._heartbeat.explain(error) from None

    def wait(self, transfers: Iterable[Any], timeout: timedelta | None = None) -> None:
        """Wait for sends and receives, for at most `timeout_s`."""
        try:
            for transfer in transfers:
                transfer.wait(timeout or self._timeout)
        except RuntimeError as error:
            raise self._heartbeat.explain(error) from None

    def is_disconnected(self, rank: int) -> bool:
        """Tell whether the connection has closed, as it does when that rank's process ends on any host."""
        try:
            _expect_nothing(self.gloo, rank)
        except RuntimeError:
            return True
        return False

    def abort(self) -> None:
        """End every pending operation, here and on the other ranks."""
        close_connections(self.gloo)


def close_connections(gloo: Any) -> None:
    """Abort a gloo group. gloo has no call for that, but closes all connections when a receive times out."""
    for rank in range(gloo.size()):
        if rank != gloo.rank():
            with contextlib.suppress(RuntimeError):
                _expect_nothing(gloo, rank).wait(timedelta(milliseconds=1))


def _expect_nothing(gloo: Any, rank: int) -> Any:
    return gloo.recv([_as_tensor(bytearray(1))], rank, _UNUSED_TAG)


def _split(buffer: memoryview, lengths: list[int]) -> list[memoryview]:
    return [buffer[start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(lengths)])]


def _as_tensor(buffer: bytearray | memoryview) -> torch.Tensor:
    if not buffer:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _finishes_soon(collective: Any) -> bool:
    try:
        collective.wait(_POLL)
    except RuntimeError:
        if not collective.is_completed():
            return False
        collective.wait()  # Raises if it ended in an error, and not just after the poll.
    return True
