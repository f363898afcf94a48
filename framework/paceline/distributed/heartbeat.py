"""Heartbeats and flags in the rendezvous store, so that no rank waits blindly for another."""

import contextlib
import json
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol

import psutil
import torch.distributed as dist

from paceline.distributed.launch import name_ranks, tell_torchrun
from paceline.errors import PeerError, Preempted

# The last pulse of a rank whose run has ended.
FAREWELL = 0
# Compiling or unpickling holds the GIL, and so stops a sound rank's pulse for some seconds.
LEAST_SILENCE_S = 10.0
_LONGEST_TICK_S = 2.0
_POLL_S = 0.5
_PERIOD_S = 0.1
_SILENCE_S = 1.0
_BEATS_TO_ABORT = 30
_FLAGS = ("failure", "stop", "break", "save", "preempt", "waiting", "tracked")
_PREEMPTED = f"{Preempted.__name__}: "
_STORE_IS_GONE = "The store is gone, so torchrun or rank 0 has ended. Look at its log."


class AwakeClock:
    """A clock that skips the time for which the process was suspended. It must be read every second or so."""

    def __init__(self) -> None:
        self._seconds, self._read_s = 0.0, time.monotonic()

    def now(self) -> float:
        before_s, self._read_s = self._read_s, time.monotonic()
        self._seconds += min(self._read_s - before_s, _LONGEST_TICK_S)
        return self._seconds


class PeerMonitor:
    """Finds the ranks whose pulse has stopped for good.

    It follows only `nearest` until one of those falls silent, so a sound job's load on the store grows with
    the number of ranks, and not with its square.
    """

    def __init__(
        self,
        nearest: Collection[int],
        others: Collection[int],
        timeout_s: float,
        read_pulses: Callable[[Collection[int]], list[int]],
        has_ended: Callable[[int], bool],
    ) -> None:
        self._nearest, self._others, self._timeout_s = nearest, others, max(timeout_s, LEAST_SILENCE_S)
        self._read_pulses, self._has_ended = read_pulses, has_ended
        self._clock = AwakeClock()
        self._next_poll_s = 0.0
        # Each rank's latest pulse and this rank's progress, with the time at which they were first seen.
        self._pulses: dict[int, tuple[int, float]] = {}
        self._progress = (0, 0.0)
        self._silent: list[int] = []

    def find_lost(self, own_progress: int) -> list[int]:
        """Return the silent ranks whose process has ended, or that have held this one up for the timeout."""
        now_s = self._clock.now()
        if now_s < self._next_poll_s:
            return []
        self._next_poll_s = now_s + _POLL_S
        if own_progress != self._progress[0]:
            self._progress = (own_progress, now_s)
        # This comes before the pulses are read, so that the farewell of a rank that has exited is seen.
        ended = [rank for rank in self._silent if self._has_ended(rank)]
        self._poll(self._others if self._silent else self._nearest, now_s)
        if dead := [rank for rank in self._silent if rank in ended]:
            return dead
        silences_s = {rank: now_s - max(self._pulses[rank][1], self._progress[1]) for rank in self._silent}
        if max(silences_s.values(), default=0.0) <= self._timeout_s:
            return []
        # The ranks of a lost node fall silent together, but the nearest is noticed first.
        return [rank for rank, seconds in silences_s.items() if seconds > self._timeout_s / 2]

    def _poll(self, ranks: Collection[int], now_s: float) -> None:
        self._silent = []
        for rank, pulse in zip(ranks, self._read_pulses(ranks), strict=True):
            if pulse == FAREWELL or rank not in self._pulses or self._pulses[rank][0] != pulse:
                self._pulses[rank] = (pulse, now_s)
            else:
                self._silent.append(rank)


class Beat(NamedTuple):
    """What a rank posts ten times a second. All counts only grow."""

    pulse: int
    gathers: dict[str, int]
    progress: int


class BeatListener(Protocol):
    """Something that must act at each beat, on the heartbeat's thread, whatever the rank is busy with."""

    def on_beat(self) -> None: ...


class Connection(Protocol):
    """A process group on the host, in which a rank may be blocked."""

    def abort(self) -> None: ...

    def is_disconnected(self, rank: int) -> bool: ...


class Heartbeat:
    """Posts this rank's beat and reads the job's flags on a thread, so that a step only touches attributes.

    The thread also notices a lost rank or store. After any failure it aborts this rank's collectives, in
    case the rank is blocked in one. A lone rank never calls `start`, and so has no thread and no flags.
    """

    store: dist.Store

    def __init__(self, rank: int, size: int, timeout_s: float) -> None:
        self.rank, self.size, self.timeout_s = rank, size, timeout_s
        self.is_running = False
        self._flag_names = list(_FLAGS)
        # The latest value of each of those that any rank has posted.
        self.flags: dict[str, Any] = {}
        # The host all-gathers that this rank has entered, by the group's name.
        self.gathers: Counter[str] = Counter()
        # A count that grows while this rank is not stuck.
        self.progress = 0
        self.island_size = 1
        # The groups to abort after a failure. The first connection spans all ranks.
        self.connections: list[Connection] = []
        self.nccl_groups: list[Any] = []
        # From then on, a collective on the GPU may have given garbage without an error.
        self.has_aborted = False
        # The other ranks on this host, whose deaths show at once.
        self.neighbours: dict[int, psutil.Process] = {}
        self._listeners: list[BeatListener] = []
        self._monitor: PeerMonitor | None = None
        self._pulse = 0
        self._closed = threading.Event()

    def start(self, store: dist.Store) -> None:
        self.store, self.is_running = store, True
        for name in _FLAGS:
            store.compare_set(name, "", "null")
            store.set(f"{name}/{self.rank}", "[null]")
        self._beat()
        self._thread = threading.Thread(target=self._keep_beating, name="paceline-heartbeat", daemon=True)
        self._thread.start()

    def add_flag(self, name: str) -> None:
        """Read one more flag at each beat."""
        if self.is_running:
            self.store.compare_set(name, "", "null")
            self._flag_names = [*self._flag_names, name]

    def subscribe(self, listener: BeatListener) -> None:
        self._listeners.append(listener)

    def monitor_peers(self) -> None:
        """Start to look for lost ranks. Every rank must have started its heartbeat by now."""
        self._monitor = PeerMonitor(
            sorted({*self.neighbours, (self.rank + 1) % self.size}),
            [rank for rank in range(self.size) if rank != self.rank],
            self.timeout_s,
            lambda ranks: [beat.pulse for beat in self._beats_of(ranks)],
            lambda rank: self.is_dead(rank) or any(c.is_disconnected(rank) for c in self.connections[:1]),
        )

    def end_if_store_is_silent(self, seconds: float) -> None:
        """End this process if the store stops answering, since a call to it cannot be interrupted."""

        def guard() -> None:
            # Polls are counted, since the clock runs on while this process is suspended.
            pulse, polls = self._pulse, 0
            while not self._closed.wait(_SILENCE_S) and self._thread.is_alive():
                pulse, polls = self._pulse, polls + 1 if pulse == self._pulse else 0
                if polls * _SILENCE_S >= seconds:
                    error = PeerError(
                        f"The store has been silent for {seconds:g} s. Look at the node that holds it, which "
                        "is HEAD or rank 0's, and at the network."
                    )
                    tell_torchrun(error)
                    print(error, file=sys.stderr, flush=True)
                    os._exit(1)

        threading.Thread(target=guard, name="paceline-store", daemon=True).start()

    def post(self, key: str, value: object) -> None:
        """Put a value in the store, for the other ranks to read."""
        if self.is_running:
            self.store.set(key, json.dumps(value))

    def read_all(self, key: str, ranks: Collection[int] | None = None) -> list[Any]:
        """Return what each rank, or each of these, has posted under `key/RANK`."""
        keys = [f"{key}/{rank}" for rank in ranks or range(self.size)]
        return [json.loads(text) for text in self.store.multi_get(keys)]

    def post_failure(self, cause: str) -> bool:
        """Tell the other ranks of a failure, and return whether it is the run's first."""
        flag = json.dumps([self.rank, cause])
        try:
            return self.store.compare_set("failure", "null", flag).decode() == flag
        except RuntimeError:
            return "failure" not in self.flags

    def post_common_failure(self, cause: str) -> None:
        """Tell all ranks, this one included, of a failure that the heartbeat's thread has found."""
        self.store.compare_set("failure", "null", json.dumps([None, cause]))

    def read_flags(self) -> None:
        names = self._flag_names
        flags = zip(names, self.store.multi_get(names), strict=True)
        self.flags = {name: json.loads(text) for name, text in flags if text != b"null"}

    def another_failed_first(self) -> bool:
        """Ask the store whether another rank has failed, and so reports the cause. A lost rank cannot."""
        if not self.is_running:
            return False
        try:
            flag = json.loads(self.store.get("failure"))
        except RuntimeError:
            flag = self.flags.get("failure")
        return flag is not None and flag[0] not in (None, self.rank)

    def check(self) -> None:
        """Raise if any rank has posted a failure."""
        if "failure" in self.flags:
            rank, cause = self.flags["failure"]
            if cause.startswith(_PREEMPTED):
                raise Preempted(cause.removeprefix(_PREEMPTED))
            raise PeerError(cause if rank is None else f"Rank {rank} failed first, with {cause}")

    def check_aborted(self) -> None:
        """Raise the run's failure if this rank's collectives have been aborted for it."""
        if self.has_aborted:
            self.check()

    def is_dead(self, rank: int) -> bool:
        """Say whether that rank's process has ended. That can be seen only on its own host."""
        try:
            return rank in self.neighbours and self.neighbours[rank].status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def beats(self) -> list[Beat]:
        """Return every rank's beat. Its progress is its island's, since it may be waiting for the others."""
        beats, size = self._beats_of(range(self.size)), self.island_size
        sums = [sum(each.progress for each in beats[at : at + size]) for at in range(0, self.size, size)]
        return [beat._replace(progress=sums[rank // size]) for rank, beat in enumerate(beats)]

    def explain(self, error: Exception) -> PeerError:
        """Find out whose fault a broken connection is, and return an error that names that rank."""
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
            return lost_error(silent)
        return PeerError(f"The connection between ranks broke. Check the network and timeout_s. ({error})")

    def abort_connections(self) -> None:
        """End every pending operation on the host, here and on the other ranks."""
        for connection in list(self.connections):
            connection.abort()

    def abort_nccl(self) -> None:
        for group in self.nccl_groups:
            group.abort()

    def close(self) -> None:
        if self.is_running:
            self._closed.set()
            self._thread.join(_SILENCE_S)
            self.is_running, self.flags, self.connections = False, {}, []

    def await_farewells(self, seconds: float) -> None:
        """Wait until every rank has closed its heartbeat, and so needs the store no more."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(RuntimeError):
            while time.monotonic() < deadline and any(beat.pulse != FAREWELL for beat in self.beats()):
                time.sleep(0.005)

    def _beats_of(self, ranks: Collection[int]) -> list[Beat]:
        return [Beat(*json.loads(text)) for text in self.store.multi_get([f"beat/{rank}" for rank in ranks])]

    def _beat(self, is_last: bool = False) -> None:
        self._pulse = FAREWELL if is_last else self._pulse + 1
        self.store.set(f"beat/{self.rank}", json.dumps([self._pulse, dict(self.gathers), self.progress]))
        # After the last farewell, the rank that holds the store may exit.
        if not is_last:
            self.read_flags()

    def _keep_beating(self) -> None:
        beats_since_failure, has_store = 0, True
        while not self._closed.wait(_PERIOD_S):
            has_store = has_store and self._beat_and_listen()
            beats_since_failure += "failure" in self.flags
            # A rank that has still not noticed may be waiting for a peer that has gone.
            if beats_since_failure == _BEATS_TO_ABORT:
                self.has_aborted = True
                self.abort_connections()
                self.abort_nccl()
        if has_store:
            with contextlib.suppress(RuntimeError):
                self._beat(is_last=True)

    def _beat_and_listen(self) -> bool:
        """Beat once, and return False if the store is gone."""
        try:
            self._beat()
            for listener in self._listeners:
                listener.on_beat()
            monitor = None if "failure" in self.flags else self._monitor
            if monitor and (lost := monitor.find_lost(self.progress)):
                self.post_common_failure(str(lost_error(lost)))
        except RuntimeError:
            self.flags = {"failure": [None, _STORE_IS_GONE]} | self.flags
            return False
        return True


class Watchdog:
    """Ends one wait for other ranks, once a late rank has finished no batch for `timeout_s`.

    A rank that is still training is never timed out, however long its stream or the sync period is.
    """

    def __init__(self, heartbeat: Heartbeat, while_waiting: Callable[[], None] | None = None) -> None:
        self._heartbeat, self._timeout_s, self._while_waiting = heartbeat, heartbeat.timeout_s, while_waiting
        self._clock = AwakeClock()
        self._next_poll_s = min(1.0, self._timeout_s / 4)
        self._last_seen: dict[int, tuple[int, float]] = {}

    def check(self, group: str, late: list[int] | None = None) -> None:
        """Raise if the wait is in vain.

        By default, the late ranks are those that have gathered less often in the group of that name.
        """
        heartbeat = self._heartbeat
        heartbeat.check()
        if self._while_waiting:
            self._while_waiting()
        now = self._clock.now()
        if now < self._next_poll_s:
            return
        self._next_poll_s = now + min(1.0, self._timeout_s / 4)
        try:
            beats = heartbeat.beats()
        except RuntimeError as error:
            raise heartbeat.explain(error) from None
        own = heartbeat.gathers[group]
        late = late or [rank for rank, beat in enumerate(beats) if beat.gathers.get(group, own) < own]
        # With no rank late, the collective itself is stuck, and any rank may be the cause.
        for rank in late or range(len(beats)):
            if rank not in self._last_seen or self._last_seen[rank][0] != beats[rank].progress:
                self._last_seen[rank] = (beats[rank].progress, now)
        if stuck := [rank for rank in late if now - self._last_seen[rank][1] > self._timeout_s]:
            raise stuck_error(stuck, self._timeout_s)
        if not late and now - max(seen for _, seen in self._last_seen.values()) > self._timeout_s:
            raise heartbeat.explain(TimeoutError("no answer within timeout_s"))


def lost_error(ranks: list[int]) -> PeerError:
    return PeerError(
        f"Lost {name_ranks(ranks)}: the process died or froze. "
        "Look at its log, and at whether the machine ran out of memory."
    )


def stuck_error(ranks: list[int], timeout_s: float) -> PeerError:
    return PeerError(
        f"Waited timeout_s={timeout_s:g} for {name_ranks(ranks)}, with no sign of progress. "
        "Look at that rank's log, or raise timeout_s if it is only slow."
    )
