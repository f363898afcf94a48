"""Notices and heartbeats in the rendezvous store, so that no rank waits blindly for another."""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import psutil
import torch.distributed as dist

from paceline.distributed.launch import tell_torchrun
from paceline.distributed.pulses import FAREWELL, AwakeClock, PulseMonitor
from paceline.errors import PeerError, Preempted

_PERIOD_S = 0.1
_SILENCE_S = 1.0
_BEATS_TO_NOTICE = 30
# A preempted job has seconds left, so it gives up on a silent rank this soon.
_URGENT_SILENCE_S = 10.0
_NOTICES = ("failure", "stop", "break", "save", "preempt", "waiting")
_PREEMPTED = f"{Preempted.__name__}: "
_STORE_IS_GONE = "The store is gone, so torchrun or rank 0 has ended. Look at its log."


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
    """A thread talks to the store, so that a training step only reads and writes attributes.

    The thread also notices a lost rank or store, and frees this rank if it is blocked after any failure.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout_s: float) -> None:
        self.notices: dict[str, Any] = {}
        self.meetings = 0
        self.progress = 0
        self._store, self._rank, self._size, self._timeout_s = store, rank, size, timeout_s
        self._pulse = 0
        # These two end a blocked rank's waits: on the host, and in NCCL.
        self.hang_up: Callable[[], None] = lambda: None
        self.release: Callable[[], None] | None = None
        # From then on, a collective on the GPU may have given garbage without an error.
        self.has_aborted = False
        self._monitor: PulseMonitor | None = None
        # What this thread does at each beat, whatever the rank is busy with.
        self.listeners: list[Callable[[], None]] = []
        # What the rank itself does now and then, while it waits for another.
        self.while_waiting: list[Callable[[], None]] = []
        # The other ranks on this host, whose deaths show at once.
        self.neighbours: dict[int, psutil.Process] = {}
        self._closed = threading.Event()
        for kind in _NOTICES:
            store.compare_set(kind, "", "null")
            store.set(f"{kind}/{rank}", "[null]")
        self._beat()
        self._thread = threading.Thread(target=self._keep_beating, name="paceline-watch", daemon=True)
        self._thread.start()

    def monitor_pulses(self, is_disconnected: Callable[[int], bool]) -> None:
        """Start to look for lost ranks. Every rank must have made its watch by now."""
        self._monitor = PulseMonitor(
            sorted({*self.neighbours, (self._rank + 1) % self._size}),
            [rank for rank in range(self._size) if rank != self._rank],
            self._timeout_s,
            lambda ranks: [beat.pulse for beat in self._beats_of(ranks)],
            lambda rank: self.is_dead(rank) or is_disconnected(rank),
        )

    def end_if_store_is_silent(self, seconds: float) -> None:
        """A call to a store whose node has vanished cannot be interrupted, so the process must end itself."""

        def guard() -> None:
            # Looks are counted, since the clock runs on while this process is suspended.
            pulse, looks = self._pulse, 0
            while not self._closed.wait(_SILENCE_S) and self._thread.is_alive():
                pulse, looks = self._pulse, looks + 1 if pulse == self._pulse else 0
                if looks * _SILENCE_S >= seconds:
                    error = PeerError(
                        f"The store has been silent for {seconds:g} s. Look at the node that holds it, which "
                        "is HEAD or rank 0's, and at the network."
                    )
                    tell_torchrun(error)
                    print(error, file=sys.stderr, flush=True)
                    os._exit(1)

        threading.Thread(target=guard, name="paceline-store", daemon=True).start()

    def post(self, kind: str, notice: object) -> None:
        self._store.set(kind, json.dumps(notice))

    def post_failure(self, cause: str) -> bool:
        """True if this is the first failure of the run."""
        notice = json.dumps([self._rank, cause])
        try:
            return self._store.compare_set("failure", "null", notice).decode() == notice
        except RuntimeError:
            return "failure" not in self.notices

    def another_failed_first(self) -> bool:
        """Ask the store whether another rank has failed, and so reports the cause. A lost rank cannot."""
        try:
            notice = json.loads(self._store.get("failure"))
        except RuntimeError:
            notice = self.notices.get("failure")
        return notice is not None and notice[0] not in (None, self._rank)

    def check(self) -> None:
        if "failure" in self.notices:
            rank, cause = self.notices["failure"]
            if cause.startswith(_PREEMPTED):
                raise Preempted(cause.removeprefix(_PREEMPTED))
            raise PeerError(cause if rank is None else f"Rank {rank} failed first, with {cause}")

    def check_aborted(self) -> None:
        """Raise the run's failure if this rank's collectives have been aborted for it."""
        if self.has_aborted:
            self.check()

    def answers(self, kind: str, turn: int, is_urgent: bool) -> list[Any]:
        """What each rank has posted under `kind/RANK` for that turn. Its heartbeat's thread does so."""
        timeout_s = min(self._timeout_s, _URGENT_SILENCE_S) if is_urgent else self._timeout_s
        clock = AwakeClock()
        keys = [f"{kind}/{rank}" for rank in range(self._size)]
        while True:
            self.check()
            posted = [json.loads(text) for text in self._store.multi_get(keys)]
            if not (absent := [rank for rank, answer in enumerate(posted) if answer[0] != turn]):
                return [answer[1] for answer in posted]
            if dead := [rank for rank in absent if self.is_dead(rank)]:
                raise _lost(dead)
            if clock.now() > timeout_s:
                raise PeerError(
                    f"Waited {timeout_s:g} s for {name_ranks(absent)} to answer a request to {kind}. "
                    "Look at its log."
                )
            time.sleep(0.005)

    def is_dead(self, rank: int) -> bool:
        """False where that cannot be seen from here."""
        try:
            return rank in self.neighbours and self.neighbours[rank].status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def beats(self) -> list[Beat]:
        return self._beats_of(range(self._size))

    def explain(self, error: Exception) -> PeerError:
        """Find out whose fault a broken connection is."""
        try:
            self.check()
            before = self.beats()
            deadline = time.monotonic() + _SILENCE_S
            while time.monotonic() < deadline:
                self.check()
                time.sleep(0.01)
            silent = [rank for rank, beat in enumerate(self.beats()) if beat.pulse == before[rank].pulse]
        except PeerError as cause:
            return cause
        except RuntimeError:
            return PeerError(f"{_STORE_IS_GONE} ({error})")
        if silent:
            return _lost(silent)
        return PeerError(f"The connection between ranks broke. Check the network and timeout_s. ({error})")

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_SILENCE_S)

    def _beats_of(self, ranks: Collection[int]) -> list[Beat]:
        return [Beat(*json.loads(text)) for text in self._store.multi_get([f"beat/{rank}" for rank in ranks])]

    def _beat(self, is_last: bool = False) -> None:
        self._pulse = FAREWELL if is_last else self._pulse + 1
        self._store.set(f"beat/{self._rank}", json.dumps([self._pulse, self.meetings, self.progress]))
        notices = zip(_NOTICES, self._store.multi_get(list(_NOTICES)), strict=True)
        self.notices = {kind: json.loads(text) for kind, text in notices if text != b"null"}

    def _keep_beating(self) -> None:
        beats_since_failure, has_store = 0, True
        while not self._closed.wait(_PERIOD_S):
            has_store = has_store and self._beat_and_listen()
            beats_since_failure += "failure" in self.notices
            # A rank that has still not noticed may be waiting for a peer that has gone.
            if beats_since_failure == _BEATS_TO_NOTICE:
                self.has_aborted = True
                self.hang_up()
                if self.release:
                    self.release()
        if has_store:
            with contextlib.suppress(RuntimeError):
                self._beat(is_last=True)

    def _beat_and_listen(self) -> bool:
        """Return False if the store is gone."""
        try:
            self._beat()
            for listener in self.listeners:
                listener()
            monitor = None if "failure" in self.notices else self._monitor
            if monitor and (lost := monitor.find_lost(self.progress)):
                self._store.compare_set("failure", "null", json.dumps([None, str(_lost(lost))]))
        except RuntimeError:
            self.notices = {"failure": [None, _STORE_IS_GONE]} | self.notices
            return False
        return True


def _lost(ranks: list[int]) -> PeerError:
    return PeerError(
        f"Lost {name_ranks(ranks)}: the process died or froze. "
        "Look at its log, and at whether the machine ran out of memory."
    )


class Patience:
    """Ends a wait once a late rank has finished no batch for `timeout_s`.

    A rank that is still training is never timed out, however long its stream or the sync period is.
    """

    def __init__(self, watch: Watch, timeout_s: float) -> None:
        self._watch, self._timeout_s = watch, timeout_s
        self._clock = AwakeClock()
        self._next_look = min(1.0, timeout_s / 4)
        self._last_seen: dict[int, tuple[int, float]] = {}

    def check(self, late: list[int] | None = None) -> None:
        """Unless the caller knows better, the late ranks are those that have been to fewer meetings."""
        self._watch.check()
        for listener in self._watch.while_waiting:
            listener()
        now = self._clock.now()
        if now < self._next_look:
            return
        self._next_look = now + min(1.0, self._timeout_s / 4)
        try:
            beats = self._watch.beats()
        except RuntimeError as error:
            raise self._watch.explain(error) from None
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
