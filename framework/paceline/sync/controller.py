"""When the ranks sync: every N iterations, at every gradient, on request, and when training ends."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.sync import meetings
from paceline.sync.clock import Clock
from paceline.sync.gradients import Gradients
from paceline.sync.journal import Journal, Record, drift
from paceline.sync.meetings import Meetings, Ticket
from paceline.sync.mixer import Mixer
from paceline.sync.moments import Moments
from paceline.sync.parking import parked
from paceline.sync.replica import Replica, describe
from paceline.sync.rule import SyncRule
from paceline.sync.rules import Gradient, NoSync
from paceline.sync.shards import Home, Shards
from paceline.sync.stopping import Stopping
from paceline.sync.stored import blend, restore_shards, shards_state
from paceline.sync.transports import open_transport
from paceline.world.agreement import require_same
from paceline.world.world import World

log = logging.getLogger(__name__)

Metered = Callable[[], contextlib.AbstractContextManager[Any]]


class Controller:
    replica: Replica

    def __init__(
        self, rule: SyncRule, max_steps: int | None, world: World, metered: Metered, record: Record
    ) -> None:
        rule.pull(world.size)
        self.clock = Clock(max_steps)
        self.meetings = Meetings(world, self.clock)
        self.stopping = Stopping(world, self.clock, self.meetings, max_steps, rule.asynchronous)
        self.syncs = 0
        self._rule, self._world, self._metered = rule, world, metered
        self._journal = Journal(world.device, record)
        self._syncs_at_all = not isinstance(rule, NoSync)
        self._work = 0
        # Whether every rank holds the consensus model, as before and after a training loop.
        self._is_settled = True
        self._has_synced_gradients = False
        self._behind: set[int] = set()
        self._scored_syncs: int | None = None
        self.transport = open_transport(rule.transport, world)
        log.info("sync=%s, transport: %s", rule.name, self.transport.name)

    def attach(self, model: nn.Module, optimizers: Sequence[Optimizer], followers: Sequence[Any]) -> None:
        """Give every rank rank 0's parameters and buffers. `followers` step when an optimizer does."""
        world, rule, transport = self._world, self._rule, self.transport
        self.replica = replica = Replica(model, optimizers, world.device)
        self._shards = self._make_shards()
        self._mixer = Mixer(rule, replica, transport, self._shards)
        self._sums = isinstance(rule, Gradient) and rule.reduce == "sum"
        self._gradients = Gradients(world, replica, transport, self._sums, rule.check_finite)
        self._moments, self._followers = Moments(world, transport, optimizers), followers
        frozen = {f"{name}.requires_grad": p.requires_grad for name, p in replica.parameters.items()}
        caches = {name: describe(tensor) for name, tensor in replica.caches.items()}
        counts = {"the number of optimizers": len(optimizers), "the number of schedulers": len(followers) - 1}
        descriptions = self.meetings.meet(meetings.ATTACHING, replica.describe() | caches | frozen | counts)
        require_same(descriptions, "models", "Build the same model on every rank.")
        dense_caches = {name: t for name, t in replica.caches.items() if t.layout is torch.strided}
        with self._together():
            self._mixer.copy_from(
                0, [*(replica.parameters | replica.averaged | replica.copied | dense_caches).values()]
            )
            replica.remember_frozen()
            self._mixer.remember_buffers()
            self._anchor()

    def held_bytes(self) -> int:
        device = self._world.device
        return self.transport.bytes_on(device) + (
            self._shards.bytes_on(device) if hasattr(self, "_shards") else 0
        )

    @property
    def sync_seconds(self) -> float:
        return self._journal.seconds

    @property
    def needs_gradients(self) -> bool:
        return self._is_gradient_phase(self.clock.position)

    def open_queue(self, batches: int, prefetched: int) -> Iterable[int]:
        """The indices of this rank's batches in a pass."""
        return range(self._world.rank, batches, self._world.size)

    def begin_pass(self) -> None:
        self.replica.refresh()
        if self._is_settled and self._rule.state:
            # Weights that the user has loaded since attach become the centre, if every rank has them.
            self._meet(meetings.NEXT_PASS)
            with self._together():
                if len(set(self._world.gather(self.replica.fingerprint()))) == 1:
                    self._anchor()
        self._is_settled = False
        self.clock.begin_pass()

    def may_go_on(self) -> bool:
        self._world.check()
        return not (self.stopping.is_reached() or self.meetings.another_rank_broke())

    def begin_iteration(self) -> None:
        self.clock.begin_iteration(self.stopping.closes_queue())

    def end_iteration(self, finished: bool) -> None:
        self.clock.end_iteration(finished)
        self._world.show_progress()
        self._work += finished
        self.syncs += self._has_synced_gradients
        self._has_synced_gradients = False
        if finished and self._syncs_at_all:
            self.sync_if_due()

    def end_pass(self, broke: bool, when_all_are_idle: Callable[[], None]) -> None:
        """Join the other ranks' syncs until their batches have run out too."""
        if broke:
            self.meetings.announce_break()
        while (purpose := meetings.purpose_of(tickets := self._meet(meetings.IDLE, broke))) != meetings.IDLE:
            if purpose == meetings.GRADIENTS:
                self._exchange_gradients(tickets, 0.0)
            else:
                self._sync(tickets)
        when_all_are_idle()
        with self._together():
            self._catch_up()
        self.clock.end_pass([ticket.position for ticket in tickets])

    def sync_gradients(
        self, optimizer: Optimizer, weight: float | Tensor | None, examples: int, is_scaled: bool
    ) -> None:
        """An overflow of scaled gradients is no fault: it spreads, and every rank skips the step."""
        self._has_synced_gradients = True
        if self._world.size > 1:
            if weight is None:
                weight = 1.0 if self._sums else float(examples)
            offer = self._gradients.offer(optimizer, weight, is_scaled)
            self._exchange_gradients(self.meetings.tickets(meetings.GRADIENTS, offer), weight)

    def sync_now(self) -> None:
        if self._syncs_at_all:
            self._sync(self._meet(meetings.ASKED_SYNC))

    def close(self) -> None:
        """Leave every rank with the consensus model."""
        tickets = self._meet(meetings.CLOSING)
        # With no optimizer attached, nothing shows whether an iteration that was cut short changed weights.
        in_doubt = not self.replica.optimizers and self.meetings.has_seen_break()
        if self._syncs_at_all and (any(work_of(tickets)) or in_doubt):
            self._sync(tickets)
        if self._centre_is_consensus():
            with self._together():
                self._mixer.adopt_centre()
        self._is_settled = True

    def finish(self) -> None:
        self._journal.flush(wait=True)

    def state(self) -> dict[str, Any]:
        """All ranks call it together. NaN ends the run here, so that it never displaces a good checkpoint."""
        self._journal.flush(wait=True)
        with self._together():
            self.replica.refresh()
            if self._syncs_at_all:
                self._gradients.require_finite()
                self._mixer.require_finite([self.clock.steps] * self._world.size)
            return {
                "clock": self.clock.state(),
                "replica": self.replica.state(),
                "shards": shards_state(self._shards, self.replica) if self._rule.state else [],
                "syncs": self.syncs,
                "sync_seconds": self._journal.seconds,
                "work": self._work,
                "is_settled": self._is_settled,
                "behind": self._behind,
                "has_synced_gradients": self._has_synced_gradients,
            }

    def restore(self, state: Mapping[str, Any], saved_by: Callable[[int], Any], ranks: int) -> None:
        """After the model's own state. `saved_by(rank)` is the `state` of each of `ranks` ranks."""
        self.clock.restore(state["clock"])
        self.replica.restore(state["replica"])
        self.syncs, self._journal.seconds = state["syncs"], state["sync_seconds"]
        self._work, self._is_settled, self._behind = state["work"], state["is_settled"], set(state["behind"])
        self._has_synced_gradients = state["has_synced_gradients"]
        self._gradients.forget_faults()
        with self._together():
            if self._rule.state:
                order = sorted(range(ranks), key=lambda rank: rank != self._world.rank)
                restore_shards(self._shards, self.replica, lambda rank: saved_by(rank)["shards"], order)

    def regroup(self, states: Sequence[Mapping[str, Any]], weights: Callable[[str], list[Any]]) -> None:
        """After `restore`: go on from the model that a closing sync of the saved ranks would have left.

        `weights(name)` is each of those ranks' stored copy of a tensor.
        """
        rule, replica, work = self._rule, self.replica, [state["work"] for state in states]
        # Until the sync that ends the warm-up has run, the centre is still where the run began.
        is_gradient_phase = self._is_gradient_phase(self.clock.position - any(work))
        shares = [
            float(own) if any(work) and (rule.weighs_work() or is_gradient_phase) else 1.0 for own in work
        ]
        shares = [0.0 if rank in self._behind else share for rank, share in enumerate(shares)]
        with self._together():
            for name, tensor in (replica.trained | replica.averaged).items() if self._syncs_at_all else ():
                if stored := weights(name):
                    blend(tensor, stored, shares if any(shares) else [1.0] * len(shares))
            self._go_on_from_mean(any(work), is_gradient_phase, len(states))
        self._work, self._behind, self._has_synced_gradients = 0, set(), False

    def sync_if_due(self) -> None:
        if (self.clock.position - self._rule.warmup_steps) % self._rule.every == 0:
            self._sync(self._meet(meetings.PERIODIC_SYNC))

    @contextlib.contextmanager
    def consensus(self) -> Iterator[None]:
        """Put the consensus model in place of this rank's, for a while."""
        tickets, replica = self._meet(meetings.EVALUATING), self.replica
        weights, steps = weights_of(tickets), steps_of(tickets)
        is_centre = self._centre_is_consensus()
        is_local = self._world.size == 1 and not is_centre
        buffers = replica.averaged | replica.copied
        at_risk = buffers if is_local else replica.trained | buffers
        with parked(list(at_risk.values()), self._world.device):
            with self._together():
                if not self._syncs_at_all:
                    self._mixer.copy_from(0, list(at_risk.values()))
                elif not is_local:
                    if is_centre:
                        self._warn_if_centre_is_old(tickets)
                        self._mixer.average_newcomers(weights)
                        self._adopt_centre()
                    else:
                        self._mixer.average(weights, steps)
                    self._mixer.average_buffers(weights, steps)
            yield

    def _make_shards(self) -> Shards:
        on_cpu, offload = self._world.device.type == "cpu", self._rule.offload
        home = Home(torch.device("cpu") if offload else self.transport.device, in_file=offload and on_cpu)
        return Shards(self._rule, self.replica, self.transport.plan, self._world.rank, home)

    def _anchor(self) -> None:
        if self._rule.state:
            self._shards.anchor()

    def _adopt_centre(self) -> None:
        self._mixer.adopt_centre()

    def _is_gradient_phase(self, position: int) -> bool:
        return position < self._rule.warmup_steps or isinstance(self._rule, Gradient)

    def _centre_is_consensus(self) -> bool:
        return "centre" in self._rule.state and not (self._is_settled or self.needs_gradients)

    def _warn_if_centre_is_old(self, tickets: list[Ticket]) -> None:
        if self._scored_syncs == self.syncs and any(work_of(tickets)) and self._world.rank == 0:
            log.warning(
                "run.evaluate scores the centre of sync=%s, which has not moved since the last evaluation. "
                "Evaluate at most every sync.every=%d steps.",
                self._rule.name,
                self._rule.every,
            )
        self._scored_syncs = self.syncs

    def _go_on_from_mean(self, has_work: bool, is_gradient_phase: bool, ranks: int) -> None:
        if is_gradient_phase:
            self._anchor()
        elif has_work and self._syncs_at_all:
            self._mixer.apply_rule([1.0] * self._world.size, [self.clock.steps] * self._world.size, ranks)
        if self._centre_is_consensus():
            self._adopt_centre()

    def _meet(self, purpose: str, broke: bool = False) -> list[Ticket]:
        replica = self.replica
        news = replica.news()
        tickets = self.meetings.tickets(purpose, (self._work, replica.digest, news), broke)
        if meetings.purpose_of(tickets) == meetings.GRADIENTS:
            return tickets
        if any(ticket.value[1] != replica.digest for ticket in tickets):
            fix = "Whatever changes the model after run.attach must run on every rank."
            require_same(self._world.gather(replica.describe()), "models", fix)
        replica.hear(ticket.value[2] for ticket in tickets)
        return tickets

    def _sync(self, tickets: list[Ticket]) -> None:
        purpose, position = meetings.purpose_of(tickets), max(ticket.position for ticket in tickets)
        weights, steps = weights_of(tickets), steps_of(tickets)
        is_periodic, is_gradient_phase = purpose == meetings.PERIODIC_SYNC, self._is_gradient_phase(position)
        with self._metered(), self._together():
            if is_periodic and is_gradient_phase:
                self._gradients.require_finite()
                self._mixer.require_finite(steps)
                self._mixer.average_buffers(weights, steps)
            elif is_gradient_phase or (is_periodic and position == self._rule.warmup_steps):
                self._gradients.require_finite()
                self._catch_up()
                self._mixer.average(weights, steps)
                self._mixer.average_buffers(weights, steps)
                self._anchor()
                self.syncs += purpose == meetings.ASKED_SYNC
            else:
                self._apply_rule(weights, steps)
        self._work = 0

    def _apply_rule(self, weights: list[float], steps: list[int]) -> None:
        transport, sample = self.transport, self._journal.sample(self.replica)
        transport.mix(transport.plan([mean := sample.clone()]), weights)
        with self._journal.entry(self.clock.steps, lambda: transport.sent_bytes) as values:
            self._mixer.apply_rule(weights, steps)
            self._mixer.average_buffers(weights, steps)
            if self._rule.optimizer_state == "average":
                self._moments.average(weights)
            values["sync_drift"] = drift(sample, mean)
        self._is_settled = False
        self.syncs += 1

    def _exchange_gradients(self, tickets: list[Ticket], weight: float | Tensor) -> None:
        self._behind.update(rank for rank, ticket in enumerate(tickets) if ticket.purpose == meetings.IDLE)
        entry = self._journal.entry(self.clock.steps, lambda: self.transport.sent_bytes)
        with self._metered(), self._together(), entry:
            self._gradients.exchange(tickets, weight)

    def _catch_up(self) -> None:
        """Ranks that ran out of batches have missed optimizer steps, and copy one that has not."""
        if self._behind:
            leader = min(set(range(self._world.size)) - self._behind)
            self._mixer.copy_from(leader, list(self.replica.trained.values()))
            self._moments.copy_from(leader, self._followers)
            self._behind.clear()

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """A transfer cannot go on from halfway, so an error in one ends the run even if it is caught."""
        try:
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                torch.autocast(self._world.device.type, enabled=False),
            ):
                yield
        except dist.DistBackendError as error:
            cause = self._world.watch.explain(error)
            self._world.fail(cause)
            raise cause from None
        except BaseException as error:
            self._world.fail(error)
            raise


def work_of(tickets: list[Ticket]) -> list[float]:
    return [ticket.value[0] for ticket in tickets]


def weights_of(tickets: list[Ticket]) -> list[float]:
    work = work_of(tickets)
    return work if any(work) else [1.0] * len(work)


def steps_of(tickets: list[Ticket]) -> list[int]:
    return [ticket.steps for ticket in tickets]
