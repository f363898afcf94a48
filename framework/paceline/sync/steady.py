"""Steady gradient steps, which skip the ranks' check-in for as long as each does what it did before."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paceline.distributed.group import Group
from paceline.distributed.heartbeat import AwakeClock, stuck_error
from paceline.errors import PacelineError
from paceline.state import State


class ExchangeSignature(NamedTuple):
    """Everything that decides which collectives an exchange of gradients makes."""

    optimizer: int
    nbytes: int
    in_buckets: bool
    trainable: bytes  # A digest of which parameters ask for gradients.
    is_scaled: bool


class ExchangeCounts(NamedTuple):
    """The steady exchanges that a rank has made, which it reports when it next checks in."""

    exchanges: int
    rates: int  # A hash of the learning rates in those.
    has_idled: bool
    is_irregular: bool


class SteadyState:
    """Holds the exchange that the ranks have agreed to make next, and counts those made with no check-in.

    The agreement changes only at check-ins, so all ranks have the same. A rank that wants anything else
    checks in. If another has gone on instead, the waiting rank sees that in the other's count, which the
    heartbeat posts.
    """

    def __init__(self, group: Group) -> None:
        self.exchanges = 0
        # Whether this rank has had a step for which it is better to check in.
        self.is_irregular = False
        # The ranks that have run out of batches and so missed optimizer steps, as under DDP's Join.
        self.joined: set[int] = set()
        self._group, self._heartbeat = group, group.worker.heartbeat
        self._agreed: dict[int, ExchangeSignature] = {}
        # Which optimizer followed each one the last time, and the latest.
        self._successors: dict[int, int] = {}
        self._latest = -1
        self._rates, self._has_idled = 0, False
        self._count = (0, 0)
        self._posted: list[Any] = []
        self._clock = AwakeClock()
        self._changed_s = self._next_poll_s = 0.0
        self._progress: dict[int, tuple[int, float]] = {}

    def start(self) -> None:
        """Begin to post the count. Only one of a rank's groups can have steady steps."""
        self._post()
        self._heartbeat.subscribe(self)

    @property
    def expected(self) -> ExchangeSignature | None:
        """The exchange that needs no check-in, if there is one."""
        return self._agreed.get(self._successors.get(self._latest, -1))

    def learn(self, signature: ExchangeSignature, is_regular: bool) -> None:
        """Note an exchange for which all ranks have checked in."""
        which = signature.optimizer
        self._successors[self._latest], self._latest = which, which
        self._successors.setdefault(which, which)
        self._agreed.pop(which, None)
        if is_regular:
            self._agreed[which] = signature

    def forget(self) -> None:
        """Make the ranks check in for the next exchanges. All ranks call it together."""
        self._agreed, self.is_irregular = {}, False

    def begin(self, rates: int | None) -> None:
        """Count the expected exchange. A rank whose batches have run out has no rates."""
        self._latest = self._successors[self._latest]
        self._rates = hash((self._rates, rates or 0))
        self._has_idled |= rates is None
        self.exchanges += 1
        self._count = (self.exchanges, self._group.gathers)

    def counts(self) -> ExchangeCounts:
        return ExchangeCounts(self.exchanges, self._rates, self._has_idled, self.is_irregular)

    def compare(self, counts: Sequence[ExchangeCounts]) -> None:
        """Compare the ranks' learning rates at a check-in, and note the ranks that have missed steps."""
        self._rates, self._has_idled = 0, False
        idle = {rank for rank, each in enumerate(counts) if each.has_idled or each.exchanges < self.exchanges}
        ranks = self._group.global_ranks
        require_same_rates({ranks[rank]: each.rates for rank, each in enumerate(counts) if rank not in idle})
        self.joined |= idle

    def furthest(self, needs_break: int | None) -> tuple[int, int]:
        """Return the most exchanges that a rank has begun before the present check-in, and that rank.

        With `needs_break`, none counts until all have heard of a break in that epoch. So they all end their
        loops after the first exchange that this rank joins, and not at some later one.
        """
        counts = [(self.exchanges, self._heartbeat.rank)]
        posts = self._posts() if self._agreed else {}
        if all(needs_break in (None, heard) for _, _, heard in posts.values()):
            counts += [(post[0], rank) for rank, post in posts.items() if post[1] < self._group.gathers]
        return max(counts)

    def state_dict(self) -> dict[str, Any]:
        """Return the agreement. A check-in may cut the buckets anew, so a resumed run must make the same."""
        return {
            "agreed": [tuple(signature) for signature in self._agreed.values()],
            "successors": list(self._successors.items()),
            "latest": self._latest,
            "is_irregular": self.is_irregular,
        }

    def load_state_dict(self, state: State) -> None:
        self._agreed = {fields[0]: ExchangeSignature(*fields) for fields in state["agreed"]}
        self._successors, self._latest = dict(state["successors"]), state["latest"]
        self.is_irregular = state["is_irregular"]

    def on_beat(self) -> None:
        """Post this rank's count, and time out a late rank, for which it may be waiting in a collective."""
        heartbeat, now = self._heartbeat, self._clock.now()
        if self._post():
            self._changed_s, self._progress = now, {}
        pause_s = min(1.0, heartbeat.timeout_s / 4)
        if not self._agreed or now < max(self._changed_s + pause_s, self._next_poll_s):
            return
        self._next_poll_s, stuck = now + pause_s / 4, []
        posts, beats = self._posts(), heartbeat.beats()
        for rank, post in posts.items():
            beat = beats[rank]
            progress, since_s = self._progress.setdefault(rank, (beat.progress, self._changed_s))
            if progress != beat.progress:
                self._progress[rank] = (beat.progress, now)
            elif post[0] < self._posted[0] and now - since_s > heartbeat.timeout_s:
                stuck.append(rank)
        if stuck:
            heartbeat.post_failure(f"PeerError: {stuck_error(stuck, heartbeat.timeout_s)}")

    def _posts(self) -> dict[int, Any]:
        ranks = self._group.global_ranks
        return dict(zip(ranks, self._heartbeat.read_all("exchanges", ranks), strict=True))

    def _post(self) -> bool:
        flag = self._heartbeat.flags.get("break")
        if is_new := (post := [*self._count, flag and flag[0]]) != self._posted:
            self._heartbeat.post(f"exchanges/{self._heartbeat.rank}", post)
            self._posted = post
        return is_new


def require_same_signature(signatures: Mapping[int, ExchangeSignature]) -> ExchangeSignature:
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


def _named(signature: ExchangeSignature) -> str:
    return f"optimizer {signature.optimizer} ({signature.nbytes} bytes)"
