"""Exchanging gradients with no meeting on the host, for as long as every rank does what it did before."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paceline.distributed.pulses import AwakeClock
from paceline.distributed.watch import name_ranks
from paceline.distributed.world import World
from paceline.errors import PacelineError


class Signature(NamedTuple):
    """What decides the collectives of an exchange of gradients."""

    optimizer: int
    nbytes: int
    in_buckets: bool
    trainable: bytes  # A digest of which parameters ask for gradients.
    is_scaled: bool


class Report(NamedTuple):
    """What a rank has done since the last meeting."""

    exchanges: int
    rates: int  # A hash of the learning rates in those.
    has_idled: bool
    is_irregular: bool


class Steady:
    """Holds what the ranks have agreed to do next, and counts the exchanges that they make unannounced.

    The agreement changes only at meetings, so all ranks have the same. A rank that wants anything else goes
    to a meeting. If another has gone on instead, the waiting rank sees that in its count, which the watch's
    thread posts.
    """

    def __init__(self, world: World) -> None:
        self.exchanges = 0
        # Whether this rank has had a step for which it is better to meet.
        self.is_irregular = False
        self._world = world
        self._agreed: dict[int, Signature] = {}
        # Which optimizer followed each one the last time, and the latest.
        self._successors: dict[int, int] = {}
        self._latest = -1
        self._rates, self._has_idled = 0, False
        self._count = (0, 0)
        self._posted: list[Any] = []
        self._clock = AwakeClock()
        self._changed_s = self._next_look_s = 0.0
        self._progress: dict[int, tuple[int, float]] = {}
        if world.size > 1:
            self._post()
            world.on_each_beat(self._on_beat)

    @property
    def expected(self) -> Signature | None:
        """The exchange that needs no meeting, if there is one."""
        return self._agreed.get(self._successors.get(self._latest, -1))

    def learn(self, signature: Signature, is_regular: bool) -> None:
        """Note an exchange for which all ranks have met."""
        which = signature.optimizer
        self._successors[self._latest], self._latest = which, which
        self._successors.setdefault(which, which)
        self._agreed.pop(which, None)
        if is_regular:
            self._agreed[which] = signature

    def forget(self) -> None:
        """Make the next exchanges meet. All ranks call it together."""
        self._agreed, self.is_irregular = {}, False

    def begin(self, rates: int | None) -> None:
        """Count the expected exchange. A rank whose batches have run out has no rates."""
        self._latest = self._successors[self._latest]
        self._rates = hash((self._rates, rates or 0))
        self._has_idled |= rates is None
        self.exchanges += 1
        if self._world.size > 1:
            self._count = (self.exchanges, self._world.watch.meetings)

    def report(self) -> Report:
        return Report(self.exchanges, self._rates, self._has_idled, self.is_irregular)

    def compare(self, reports: Sequence[Report]) -> set[int]:
        """Check the ranks' reports at a meeting, and return the ranks that have missed steps."""
        self._rates, self._has_idled = 0, False
        idle = {
            rank for rank, each in enumerate(reports) if each.has_idled or each.exchanges < self.exchanges
        }
        require_same_rates({rank: each.rates for rank, each in enumerate(reports) if rank not in idle})
        return idle

    def furthest(self, needs_break: int | None) -> tuple[int, int]:
        """From inside a meeting: return the most exchanges that a rank has begun before it, and that rank.

        With `needs_break`, only ranks that have heard of a break in that pass count. So they end their loops
        after the first exchange that this rank joins, and not at some later one.
        """
        counts = [(self.exchanges, self._world.rank)]
        for rank, (exchanges, meetings, heard) in enumerate(self._read() if self._agreed else ()):
            if meetings < self._world.watch.meetings and needs_break in (None, heard):
                counts.append((exchanges, rank))
        return max(counts)

    def state(self) -> dict[str, Any]:
        """A step that meets may cut the buckets anew, so a resumed run has to meet at the same steps."""
        return {
            "agreed": [tuple(signature) for signature in self._agreed.values()],
            "successors": list(self._successors.items()),
            "latest": self._latest,
            "is_irregular": self.is_irregular,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._agreed = {fields[0]: Signature(*fields) for fields in state["agreed"]}
        self._successors, self._latest = dict(state["successors"]), state["latest"]
        self.is_irregular = state["is_irregular"]

    def _post(self) -> bool:
        notice = self._world.notices.get("break")
        if is_new := (post := [*self._count, notice and notice[0]]) != self._posted:
            self._world.post(f"exchanges/{self._world.rank}", post)
            self._posted = post
        return is_new

    def _read(self) -> list[list[Any]]:
        keys = [f"exchanges/{rank}" for rank in range(self._world.size)]
        return [json.loads(text) for text in self._world.store.multi_get(keys)]

    def _on_beat(self) -> None:
        """This rank may be waiting in a collective, where it cannot time a late rank itself."""
        world, now = self._world, self._clock.now()
        if self._post():
            self._changed_s, self._progress = now, {}
        pause_s = min(1.0, world.timeout_s / 4)
        if not self._agreed or now < max(self._changed_s + pause_s, self._next_look_s):
            return
        self._next_look_s, stuck = now + pause_s / 4, []
        for rank, (post, beat) in enumerate(zip(self._read(), world.watch.beats(), strict=True)):
            progress, since_s = self._progress.setdefault(rank, (beat.progress, self._changed_s))
            if progress != beat.progress:
                self._progress[rank] = (beat.progress, now)
            elif post[0] < self._posted[0] and now - since_s > world.timeout_s:
                stuck.append(rank)
        if stuck:
            world.watch.post_failure(
                f"PeerError: Waited timeout_s={world.timeout_s:g} for {name_ranks(stuck)}, with no sign of "
                "progress. Look at that rank's log, or raise timeout_s if it is only slow."
            )


def require_same_signature(signatures: Mapping[int, Signature]) -> Signature:
    (first_rank, first), *others = sorted(signatures.items())
    for rank, other in others:
        if other[:2] != first[:2]:
            raise PacelineError(
                f"The ranks are out of step: rank {first_rank} syncs the gradients of {_named(first)}, but "
                f"rank {rank} those of {_named(other)}. Step the same optimizers in the same order."
            )
        if other.in_buckets != first.in_buckets:
            raise PacelineError(
                f"The ranks are out of step: of ranks {first_rank} and {rank}, only one syncs its gradients "
                "during backward. Use the same one of run.step, run.backward and run.sync_gradients on all."
            )
    return first


def require_same_rates(rates: Mapping[int, int]) -> None:
    first_rank = min(rates, default=0)
    for rank, own in rates.items():
        if own != rates[first_rank]:
            raise PacelineError(
                f"Rank {rank} has another learning rate than rank {first_rank}, so their weights would "
                "part. Pass the scheduler to run.attach as scheduler=..., which keeps it in step."
            )


def _named(signature: Signature) -> str:
    return f"optimizer {signature.optimizer} ({signature.nbytes} bytes)"
