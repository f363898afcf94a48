"""A gloo group of Paceline's own, for values and tensors on the host."""

import contextlib
import pickle
import struct
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from paceline.errors import PeerError
from paceline.world.watch import Patience, Watch

T = TypeVar("T")

FOREVER = timedelta(days=365)
_GLANCE = timedelta(milliseconds=50)
_UNUSED_TAG = 2**20
_LENGTH = struct.Struct("<q")
SLOT_BYTES = 256
_INLINE_BYTES = SLOT_BYTES - _LENGTH.size


class Link:
    """It is outside torch.distributed's registry, so a user's own collectives never interleave with it."""

    def __init__(self, store: dist.Store, rank: int, size: int, watch: Watch, timeout_s: float) -> None:
        self._rank, self._size, self._watch, self._timeout_s = rank, size, watch, timeout_s
        self._timeout = timedelta(seconds=timeout_s)
        self.group: Any = dist.ProcessGroupGloo(store, rank, size, max(self._timeout, timedelta(seconds=60)))
        # Paceline times its waits itself, to name the rank that is late.
        self.group.set_timeout(FOREVER)
        self._mine, self._all = bytearray(SLOT_BYTES), bytearray(SLOT_BYTES * size)
        # A quicker way to give every rank the others' slots, where a transport has one.
        self.shortcut: Callable[[bytearray], bytes] | None = None
        self._outbox = [_as_tensor(self._mine)]
        self._inbox = [list(_as_tensor(self._all).split(SLOT_BYTES))]

    def gather(self, value: T) -> list[T]:
        """Every rank's value. Each call starts with the same collective, so calls cannot mismatch in gloo."""
        payload = pickle.dumps(value)
        _LENGTH.pack_into(self._mine, 0, len(payload))
        if len(payload) <= _INLINE_BYTES:
            self._mine[_LENGTH.size : _LENGTH.size + len(payload)] = payload
        self._watch.meetings += 1
        if self.shortcut:
            self._all[:] = self.shortcut(self._mine)
        else:
            self.wait_patiently(self.group.allgather(self._inbox, self._outbox))
        return [pickle.loads(self._payload_of(rank, payload)) for rank in range(self._size)]

    def _payload_of(self, rank: int, own: bytes) -> bytearray:
        (length,) = _LENGTH.unpack_from(self._all, rank * SLOT_BYTES)
        if length <= _INLINE_BYTES:
            return self._all[rank * SLOT_BYTES + _LENGTH.size :][:length]
        payload = bytearray(own) if rank == self._rank else bytearray(length)
        self.wait_patiently(self.group.broadcast(_as_tensor(payload), rank))
        return payload

    def wait_patiently(self, collective: Any) -> None:
        patience = None
        try:
            while not _finishes_soon(collective):
                patience = patience or Patience(self._watch, self._timeout_s)
                patience.check()
        except PeerError:
            raise
        except RuntimeError as error:
            raise self._watch.explain(error) from None

    def send(self, tensor: torch.Tensor, rank: int, tag: int = 0) -> Any:
        return self._start(self.group.send, tensor, rank, tag)

    def receive(self, tensor: torch.Tensor, rank: int, tag: int = 0) -> Any:
        return self._start(self.group.recv, tensor, rank, tag)

    def await_any(self, tensor: torch.Tensor, tag: int) -> None:
        """Wait for a message from any rank, for as long as it takes. `hang_up` does not end the wait."""
        self.group.recv_anysource([tensor], tag).wait(FOREVER)

    def _start(self, operation: Any, tensor: torch.Tensor, rank: int, tag: int) -> Any:
        try:
            return operation([tensor], rank, tag)
        except RuntimeError as error:
            raise self._watch.explain(error) from None

    def wait(self, transfers: Iterable[Any]) -> None:
        try:
            for transfer in transfers:
                transfer.wait(self._timeout)
        except RuntimeError as error:
            raise self._watch.explain(error) from None

    def hang_up(self) -> None:
        """End every pending operation, here and on the other ranks."""
        # gloo has no abort, but it closes all its connections when a receive times out.
        for rank in range(self._size):
            if rank != self._rank:
                with contextlib.suppress(RuntimeError):
                    self.group.recv([torch.empty(1, device="cpu")], rank, _UNUSED_TAG).wait(
                        timedelta(milliseconds=1)
                    )


def _as_tensor(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _finishes_soon(collective: Any) -> bool:
    try:
        collective.wait(_GLANCE)
    except RuntimeError:
        if not collective.is_completed():
            return False
        collective.wait()  # Raises if it ended in an error, and not just after the glance.
    return True
