"""Notices and heartbeats in the rendezvous store, so that no rank waits blindly for another."""

import json
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch.distributed as dist

from paceline.errors import PeerError

_PERIOD_S = 0.1
_SILENCE_S = 1.0
_BEATS_TO_NOTICE = 30
_NOTICES = ("failure", "stop", "break")


class Beat(NamedTuple):
    pulse: int
    meetings: int
    progress: int


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    if len(numbers) > 8:
        numbers[7:] = [f"{len(numbers) - 7} more"]
    return f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {', '.join(numbers[:-1])} and {numbers[-1]}"


class Watch:
    """A thread talks to the store, so that a training step only reads and writes attributes."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout_s: float) -> None:
        self.notices: dict[str, Any] = {}
        self.meetings = 0
        self.progress = 0
        self._store, self._rank, self._size, self._timeout_s = store, rank, size, timeout_s
        self._pulse = 0
        self.release: Callable[[], None] | None = None
        # What this thread does on seeing a notice of each kind, whatever the rank is busy with.
        self.listeners: dict[str, Callable[[], None]] = {}
        self._closed = threading.Event()
        for kind in _NOTICES:
            store.compare_set(kind, "", "null")
        self._beat()
        self._thread = threading.Thread(target=self._keep_beating, name="paceline-watch", daemon=True)
        self._thread.start()

    def post(self, kind: str, notice: object) -> None:
        self._store.set(kind, json.dumps(notice))

    def post_failure(self, cause: str) -> bool:
        """True if this is the first failure of the run."""
        notice = json.dumps([self._rank, cause])
        try:
            return self._store.compare_set("failure", "null", notice).decode() == notice
        except RuntimeError:
            return "failure" not in self.notices

    def has_failure(self) -> bool:
        """As the store has it now, and not as of the last heartbeat."""
        try:
            return self._store.get("failure") != b"null"
        except RuntimeError:
            return "failure" in self.notices

    def check(self) -> None:
        if "failure" in self.notices:
            rank, cause = self.notices["failure"]
            raise PeerError(f"Rank {rank} failed first, with {cause}")

    def await_ranks(self, timeout_s: float) -> None:
        self._await_keys("beat", timeout_s, "start the run. Every rank must enter it")

    def answers(self, kind: str) -> list[Any]:
        """What each rank has posted under `kind/RANK`."""
        keys = self._await_keys(kind, self._timeout_s, f"answer a request to {kind}. Look at its log")
        return [json.loads(text) for text in self._store.multi_get(keys)]

    def _await_keys(self, kind: str, timeout_s: float, purpose: str) -> list[str]:
        deadline = time.monotonic() + timeout_s
        keys = [f"{kind}/{rank}" for rank in range(self._size)]
        while not self._store.check(keys):
            self.check()
            if time.monotonic() > deadline:
                absent = name_ranks(rank for rank, key in enumerate(keys) if not self._store.check([key]))
                raise PeerError(
                    f"Waited {timeout_s:g} s for {absent} to {purpose}; raise timeout_s if one is only slow."
                )
            time.sleep(0.005)
        return keys

    def beats(self) -> list[Beat]:
        texts = self._store.multi_get([f"beat/{rank}" for rank in range(self._size)])
        return [Beat(*json.loads(text)) for text in texts]

    def explain(self, error: Exception) -> PeerError:
        """Find out whose fault a broken connection is."""
        try:
            before = self.beats()
            deadline = time.monotonic() + _SILENCE_S
            while time.monotonic() < deadline:
                self.check()
                time.sleep(0.01)
            silent = [rank for rank, beat in enumerate(self.beats()) if beat.pulse == before[rank].pulse]
        except PeerError as cause:
            return cause
        except RuntimeError:
            return PeerError(
                f"The store is gone, so torchrun or rank 0 has ended. Look at its log. ({error})"
            )
        if silent:
            return PeerError(
                f"Lost {name_ranks(silent)}: the process died or froze. "
                "Look at its log, and at whether the machine ran out of memory."
            )
        return PeerError(f"The connection between ranks broke. Check the network and timeout_s. ({error})")

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_SILENCE_S)

    def _beat(self) -> None:
        self._pulse += 1
        self._store.set(f"beat/{self._rank}", json.dumps([self._pulse, self.meetings, self.progress]))
        notices = zip(_NOTICES, self._store.multi_get(list(_NOTICES)), strict=True)
        self.notices = {kind: json.loads(text) for kind, text in notices if text != b"null"}

    def _keep_beating(self) -> None:
        beats_since_failure = 0
        while not self._closed.wait(_PERIOD_S):
            try:
                self._beat()
                for kind in self.notices.keys() & self.listeners.keys():
                    self.listeners[kind]()
            except RuntimeError:
                return  # The store is gone; the next wait for a rank says so.
            beats_since_failure += "failure" in self.notices
            # A rank that has still not noticed may be waiting for a GPU whose peer has gone.
            if beats_since_failure == _BEATS_TO_NOTICE and self.release:
                self.release()


class Patience:
    """Ends a wait once a late rank has finished no batch for `timeout_s`.

    A rank that is still training is never timed out, however long its stream or the sync period is.
    """

    def __init__(self, watch: Watch, timeout_s: float) -> None:
        self._watch, self._timeout_s = watch, timeout_s
        self._started = time.monotonic()
        self._next_look = self._started + min(1.0, timeout_s / 4)
        self._last_seen: dict[int, tuple[int, float]] = {}

    def check(self, late: list[int] | None = None) -> None:
        """Unless the caller knows better, the late ranks are those that have been to fewer meetings."""
        self._watch.check()
        now = time.monotonic()
        if now < self._next_look:
            return
        self._next_look = now + min(1.0, self._timeout_s / 4)
        beats = self._watch.beats()
        late = late or [rank for rank, beat in enumerate(beats) if beat.meetings < self._watch.meetings]
        # With no rank late, the meeting itself is stuck, and any rank may be the cause.
        for rank in late or range(len(beats)):
            if rank not in self._last_seen or self._last_seen[rank][0] != beats[rank].progress:
                self._last_seen[rank] = (beats[rank].progress, now)
        stuck = [rank for rank in late if now - self._last_seen[rank][1] > self._timeout_s]
        if stuck:
            raise PeerError(
                f"Waited timeout_s={self._timeout_s:g} for {name_ranks(stuck)}, with no sign of progress. "
                "Look at that rank's log, or raise timeout_s if it is only slow."
            )
        if not late and now - max(seen for _, seen in self._last_seen.values()) > self._timeout_s:
            raise self._watch.explain(TimeoutError("no answer within timeout_s"))
