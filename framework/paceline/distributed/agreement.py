"""Checks that the ranks hold the same, and agrees on a step at which they halt."""

import hashlib
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from paceline.distributed.heartbeat import AwakeClock, Heartbeat, lost_error
from paceline.distributed.launch import name_ranks
from paceline.errors import PacelineError, PeerError

# A preempted job has seconds left, so it gives up on a silent rank this soon.
_URGENT_SILENCE_S = 10.0


def require_same(descriptions: Sequence[Mapping[str, object]], what: str, fix: str) -> None:
    """Raise an error that names the first difference between the ranks' descriptions of `what`."""
    first = descriptions[0]
    for rank, other in enumerate(descriptions):
        for key in {**first, **other}:
            ours, theirs = first.get(key, "missing"), other.get(key, "missing")
            if repr(ours) != repr(theirs):
                raise PacelineError(
                    f"The ranks have different {what}: {key} is {ours} on rank 0, "
                    f"but {theirs} on rank {rank}. {fix}"
                )
        if list(first) != list(other):
            raise PacelineError(f"The ranks have different {what}: rank {rank} has another order. {fix}")


def digest(value: object) -> bytes:
    """Return eight bytes that stand for a value, which then has to travel only when digests differ."""
    return hashlib.blake2b(repr(value).encode(), digest_size=8).digest()


class StepVote:
    """Agrees on the step at which all ranks stop or save, whichever of them has asked.

    Each rank votes for the furthest step that it may already have begun, and all train up to the largest
    vote. A busy rank's heartbeat thread votes for it. So no rank halts short of a collective in which
    another is already waiting.
    """

    def __init__(self, heartbeat: Heartbeat, topic: str) -> None:
        self._heartbeat, self._topic = heartbeat, topic
        self._voting = threading.Lock()
        self._round = self._own_vote = 0
        self.begin_round()

    def begin_round(self) -> None:
        """Forget the last vote. All ranks call it together."""
        with self._voting:
            self._round += 1
            self.has_voted = False
            self._result: int | None = None

    @property
    def is_called(self) -> bool:
        return self._heartbeat.flags.get(self._topic) == self._round

    def call(self) -> None:
        """Ask every rank to vote."""
        self._heartbeat.post(self._topic, self._round)

    def vote(self, furthest_step: Callable[[], int]) -> None:
        """Cast this rank's vote, unless it has. Any thread may call it."""
        with self._voting:
            if not self.has_voted:
                # From here on, this rank begins no step without the result. Only then is its step read.
                self.has_voted = True
                self._own_vote = furthest_step()
                self._heartbeat.post(f"{self._topic}/{self._heartbeat.rank}", (self._round, self._own_vote))

    def result(self, is_urgent: bool = False) -> int:
        """Wait for every rank's vote, and return the largest."""
        if self._result is None:
            self._result = self._count(is_urgent) if self._heartbeat.is_running else self._own_vote
        return self._result

    def _count(self, is_urgent: bool) -> int:
        heartbeat, clock = self._heartbeat, AwakeClock()
        timeout_s = min(heartbeat.timeout_s, _URGENT_SILENCE_S) if is_urgent else heartbeat.timeout_s
        while True:
            heartbeat.check()
            votes = heartbeat.read_all(self._topic)
            if not (absent := [rank for rank, vote in enumerate(votes) if vote[0] != self._round]):
                return int(max(step for _, step in votes))
            if dead := [rank for rank in absent if heartbeat.is_dead(rank)]:
                raise lost_error(dead)
            if clock.now() > timeout_s:
                raise PeerError(
                    f"Waited {timeout_s:g} s for {name_ranks(absent)} to answer a request to {self._topic}. "
                    "Look at its log."
                )
            time.sleep(0.005)
