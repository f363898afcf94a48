"""When the ranks sync: every N iterations, at every gradient, on request, and when training ends."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.distributed.agreement import require_same
from paceline.distributed.world import World
from paceline.sync import meetings
from paceline.sync.background import open_background, transferring
from paceline.sync.borrowing import Lender
from paceline.sync.clock import Clock
from paceline.sync.compression import open_compressor
from paceline.sync.finite import FiniteCheck, GradientCheck
from paceline.sync.gradients import Gradients
from paceline.sync.journal import Journal, Record, drift
from paceline.sync.lockstep import Lockstep
from paceline.sync.meetings import Meetings, Ticket
from paceline.sync.mixer import Mixer, Shares
from paceline.sync.moments import Moments
from paceline.sync.parking import parked
from paceline.sync.period import Period
from paceline.sync.reducers import open_reducer
from paceline.sync.replica import Replica, describe
from paceline.sync.rule import SyncRule, check_shares, fragments_of
from paceline.sync.rules import Gradient, NoSync
from paceline.sync.shards import Home, Shards
from paceline.sync.stopping import Stopping
from paceline.sync.transports import open_transport

log = logging.getLogger(__name__)

_SYNCS = (meetings.PERIODIC_SYNC, meetings.ASKED_SYNC)

Metered = Callable[[], contextlib.AbstractContextManager[Any]]


class Controller:
    """saving.py and regrouping.py take its parts into a checkpoint and out again."""

    replica: Replica
    lockstep: Lockstep

    def __init__(
        self, rule: SyncRule, max_steps: int | None, world: World, metered: Metered, record: Record
    ) -> None:
        check_shares(rule, world.size)
        self.clock = Clock(max_steps)
        self.meetings = Meetings(world, self.clock)
        self.stopping = Stopping(world, self.clock, self.meetings, max_steps, rule.asynchronous)
        self.period = Period(rule, world)
        self.syncs = 0
        self.fragments = fragments_of(rule)
        self.rule, self.world, self._metered = rule, world, metered
        self.journal = Journal(world.device, record)
        self.syncs_at_all = not isinstance(rule, NoSync)
        self.work = 0
        # Whether every rank holds the consensus model, as before and after a training loop.
        self.is_settled = True
        # Whether a frozen parameter has been found to move since the buffers were last averaged.
        self.owes_buffers = False
        self._scored_syncs: int | None = None
        self._check = FiniteCheck(world)
        self._gradient_check = GradientCheck(self._check, world.rank, world.device)
        self.transport = open_transport(rule.transport, world)
        compresses = rule.compress != "none" and not self.transport.is_local
        self.compressor = open_compressor(rule.compress, self.transport) if compresses else None
        self._background = open_background(world, self.transport.device)
        log.info("sync=%s, transport: %s", rule.name, self.transport.name)

    def attach(
        self, model: nn.Module, optimizers: Sequence[Optimizer], followers: Sequence[Any], lender: Lender
    ) -> None:
        """Give every rank rank 0's parameters and buffers. `followers` step when an optimizer does."""
        world, rule, transport = self.world, self.rule, self.transport
        self.replica = replica = Replica(model, optimizers, world.device)
        self.shards = self._make_shards()
        self.lender = lender
        self.mixer = Mixer(
            rule, world, replica, transport, self.compressor, self.shards, self._check, self.lender
        )
        reducer = open_reducer(transport, self.compressor, self._background)
        self.gradients = Gradients(world, replica, transport, reducer, self._gradient_check, rule)
        self._moments = Moments(world, transport, optimizers)
        self.lockstep = Lockstep(
            world,
            self.clock,
            self.meetings,
            self.gradients,
            self._moments,
            optimizers,
            followers,
            lambda rank: self.mixer.copy_from(rank, list(replica.trained.values())),
            self._logging,
            self._holding_up,
        )
        self.meetings.join_exchange = self.lockstep.join
        frozen = {f"{name}.requires_grad": p.requires_grad for name, p in replica.parameters.items()}
        caches = {name: describe(tensor) for name, tensor in replica.caches.items()}
        counts = {"the number of optimizers": len(optimizers), "the number of schedulers": len(followers) - 1}
        descriptions = self.meetings.meet(meetings.ATTACHING, replica.describe() | caches | frozen | counts)
        require_same(descriptions, "models", "Build the same model on every rank.")
        dense_caches = {name: t for name, t in replica.caches.items() if t.layout is torch.strided}
        with self.together():
            self.mixer.copy_from(
                0, [*(replica.parameters | replica.averaged | replica.copied | dense_caches).values()]
            )
            replica.remember_frozen()
            self.mixer.remember_buffers()
            self.anchor()

    def held(self) -> dict[str, int]:
        """The bytes that syncing holds on this rank's device, by purpose."""
        device, compressor = self.world.device, self.compressor
        held = {
            "staging": self.transport.bytes_on(device) + (compressor.bytes_on(device) if compressor else 0)
        }
        if hasattr(self, "shards"):
            held["rule state"] = self.shards.bytes_on(device)
            held["compression base"] = self.shards.base_bytes_on(device)
        return held

    def held_bytes(self) -> int:
        return sum(self.held().values())

    @property
    def sync_seconds(self) -> float:
        return self.journal.seconds

    @property
    def needs_gradients(self) -> bool:
        return self.is_gradient_phase(self.clock.position)

    def open_queue(self, batches: int, prefetched: int) -> Iterable[int]:
        """The indices of this rank's batches in a pass."""
        return range(self.world.rank, batches, self.world.size)

    def begin_pass(self) -> None:
        self.replica.refresh()
        if self.is_settled and self.shards.is_needed:
            # Weights that the user has loaded since attach become the centre, if every rank has them.
            self._meet(meetings.NEXT_PASS)
            with self.together():
                if len(set(self.world.gather(self.replica.fingerprint(is_portable=True)))) == 1:
                    self.anchor()
        self.is_settled = False
        self.clock.begin_pass()

    def may_go_on(self) -> bool:
        self.world.check()
        return not (self.stopping.is_reached() or self.meetings.another_rank_broke())

    def begin_step(self) -> None:
        self.clock.begin_step(self.stopping.closes_queue())

    def end_step(self, finished: bool, stepped: bool) -> None:
        self.clock.end_step(finished)
        self.world.show_progress()
        self.work += finished
        self.syncs += self.lockstep.has_synced
        self.lockstep.has_synced = False
        if finished and self.syncs_at_all:
            self.lender.end_step(trained := stepped or not self.replica.optimizers)
            if self.period.is_probing:
                with self.period.timing(self.clock.position, trained):
                    self.sync_if_due()
            else:
                self.sync_if_due()

    def end_pass(self, broke: bool, when_all_are_idle: Callable[[], None]) -> None:
        """Join the other ranks' syncs until their batches have run out too."""
        if broke:
            self.meetings.announce_break()
        tickets = self._meet(meetings.IDLE, broke, is_thorough=True)
        while (purpose := meetings.purpose_of(tickets)) != meetings.IDLE:
            if purpose == meetings.GRADIENTS:
                self.lockstep.exchange(tickets, None)
            else:
                self._sync(tickets)
            tickets = self._meet(meetings.IDLE, broke)
        when_all_are_idle()
        self.meetings.steady.forget()
        self.lockstep.pass_steps = None
        with self.together():
            self.lockstep.catch_up()
        self.clock.end_pass([ticket.position for ticket in tickets])

    def sync_now(self) -> None:
        if self.syncs_at_all:
            self._sync(self._meet(meetings.ASKED_SYNC))

    def close(self) -> None:
        """Leave every rank with the consensus model."""
        tickets = self._meet(meetings.CLOSING)
        if self.syncs_at_all and self._needs_closing_sync(tickets):
            self._sync(tickets)
        with self.together():
            if self.syncs_at_all and self.owes_buffers:
                self._average_buffers(weights_of(tickets), steps_of(tickets))
            if self.centre_is_consensus():
                self.adopt_centre()
            self.require_finite()
        self.is_settled = True

    def finish(self) -> None:
        self.journal.flush(wait=True)
        if any(self.meetings.meet(meetings.FINISHING, self._has_fault(wait=True))):
            self.require_finite()

    def require_finite(self) -> None:
        """Wait for the checks that are queued on the GPU, and raise the first fault. All ranks call it."""
        self._gradient_check.flush()
        self._check.require()

    def release(self) -> None:
        """However the run has ended."""
        self._background.close()
        if hasattr(self, "gradients"):
            self.gradients.unhook()

    def own_state(self) -> dict[str, Any]:
        """What a subclass adds to a checkpoint."""
        return {}

    def restore_own(self, state: Mapping[str, Any]) -> None:
        """After the rest of the sync's state."""

    def sync_if_due(self) -> None:
        if self.period.phase(self.clock.position) == 0:
            self._sync(self._meet(meetings.PERIODIC_SYNC))

    @contextlib.contextmanager
    def consensus(self) -> Iterator[None]:
        """Put the consensus model in place of this rank's, for a while."""
        tickets, replica = self._meet(meetings.EVALUATING), self.replica
        weights, steps = weights_of(tickets), steps_of(tickets)
        is_centre = self.centre_is_consensus()
        with self.together():
            has_weights = self._holds_consensus(is_centre)
        buffers = replica.averaged | replica.copied
        at_risk = buffers if has_weights else replica.trained | buffers
        with parked(list(at_risk.values()), self.world.device):
            with self.together():
                if is_centre:
                    self._warn_if_centre_is_old(tickets)
                if not self.syncs_at_all:
                    self.mixer.copy_from(0, list(at_risk.values()))
                elif is_centre or self.world.size > 1:
                    if has_weights:
                        self.mixer.check_weights(steps)
                    elif is_centre:
                        self.mixer.average_newcomers(weights)
                        self.adopt_centre()
                    else:
                        self.mixer.average(weights, steps)
                    self.mixer.average_buffers(weights, steps)
                self.require_finite()  # The best model may be saved next.
            yield

    def _holds_consensus(self, is_centre: bool) -> bool:
        """Say whether every rank's trained weights are the consensus already, as under sync=gradient."""
        if self.world.size == 1 and not is_centre:
            return True
        is_own_centre = not is_centre or (not self.shards.follow() and self.shards.holds_centre())
        found = self.world.gather(self.replica.fingerprint(is_portable=False) if is_own_centre else None)
        return len(set(found)) == 1 and None not in found

    def _make_shards(self) -> Shards:
        on_cpu, offload = self.world.device.type == "cpu", self.rule.offload
        home = Home(torch.device("cpu") if offload else self.transport.device, in_file=offload and on_cpu)
        plan = partial(self.transport.plan, fragments=self.fragments, has_state=True)
        has_bases = self.compressor is not None and not isinstance(self.rule, Gradient)
        return Shards(self.rule, self.replica, plan, self.world.rank, home, has_bases)

    def anchor(self) -> None:
        if self.shards.is_needed:
            self.shards.anchor()

    def adopt_centre(self) -> None:
        self.mixer.adopt_centre()

    def is_gradient_phase(self, position: int) -> bool:
        return position < self.rule.warmup_steps or isinstance(self.rule, Gradient)

    def centre_is_consensus(self) -> bool:
        return "centre" in self.rule.state and not (self.is_settled or self.needs_gradients)

    def _warn_if_centre_is_old(self, tickets: list[Ticket]) -> None:
        if self._scored_syncs == self.syncs and any(work_of(tickets)) and self.world.rank == 0:
            log.warning(
                "run.evaluate scores the centre of sync=%s, which has not moved since the last evaluation. "
                "Evaluate at most every sync.every=%d steps.",
                self.rule.name,
                self.period.steps,
            )
        self._scored_syncs = self.syncs

    def _needs_closing_sync(self, tickets: list[Ticket]) -> bool:
        # With no optimizer attached, nothing shows whether an iteration that was cut short changed weights.
        return any(work_of(tickets)) or (not self.replica.optimizers and self.meetings.has_seen_break())

    def _shares(self, tickets: list[Ticket]) -> Shares:
        return [weights_of(tickets)]

    def _meet(self, purpose: str, broke: bool = False, is_thorough: bool = False) -> list[Ticket]:
        """Meet, and compare models. With `is_thorough`, frozen parameters are read whole."""
        replica, clock = self.replica, self.clock
        is_first_sync = purpose in _SYNCS and clock.in_pass and clock.position <= self.period.steps
        is_thorough |= is_first_sync or purpose not in (*_SYNCS, meetings.IDLE)
        news = replica.news(is_thorough, may_wait=not clock.in_pass)
        tickets = self.meetings.tickets(purpose, (self.work, replica.digest, news, self._has_fault()), broke)
        if meetings.purpose_of(tickets) == meetings.GRADIENTS:
            return tickets
        self._check.meetings += 1
        if any(ticket.value[3] for ticket in tickets):
            self.require_finite()
        if any(ticket.value[1] != replica.digest for ticket in tickets):
            fix = "Whatever changes the model after run.attach must run on every rank."
            require_same(self.world.gather(replica.describe()), "models", fix)
        replica.hear(ticket.value[2] for ticket in tickets)
        self.owes_buffers |= any(ticket.value[2][1] for ticket in tickets)
        return tickets

    def _has_fault(self, wait: bool = False) -> bool:
        self._gradient_check.flush()
        return self._check.has_fault(wait)

    def _sync(self, tickets: list[Ticket]) -> None:
        purpose, position = meetings.purpose_of(tickets), max(ticket.position for ticket in tickets)
        weights, steps = weights_of(tickets), steps_of(tickets)
        is_periodic, is_gradient_phase = purpose == meetings.PERIODIC_SYNC, self.is_gradient_phase(position)
        # A script may read a step's gradients later in its iteration, and once the loop has ended.
        may_drop_gradients = purpose != meetings.CLOSING and not self.clock.in_iteration
        with self._metered(), self.together():
            if is_periodic and is_gradient_phase:
                self.mixer.check_weights(steps)
                self._average_buffers(weights, steps)
            elif is_gradient_phase or (is_periodic and position == self.rule.warmup_steps):
                self.lockstep.catch_up()
                self.mixer.average(weights, steps)
                self._average_buffers(weights, steps)
                self.anchor()
                self.syncs += purpose == meetings.ASKED_SYNC
                if not is_gradient_phase:
                    self.gradients.unhook()
                    self.meetings.steady.forget()
            else:
                self._apply_rule(weights, self._shares(tickets), steps, may_drop_gradients)
        self.work = 0
        if is_periodic:
            self.period.end(position)

    def _apply_rule(
        self, weights: list[float], shares: Shares, steps: list[int], may_drop_gradients: bool
    ) -> None:
        distance, sent_before = self._measure_drift(weights), self.transport.sent_bytes
        with self.journal.timing():
            self.mixer.apply_rule(weights, shares, steps, may_drop_gradients=may_drop_gradients)
            self._sync_the_rest(weights, steps)
        self.journal.write(self.clock.steps, self.transport.sent_bytes - sent_before, distance)
        self.is_settled = False
        self.syncs += 1

    def _sync_the_rest(self, weights: list[float], steps: list[int]) -> None:
        self._average_buffers(weights, steps)
        if self.rule.optimizer_state == "average":
            self._moments.average(weights)

    def _average_buffers(self, weights: list[float], steps: list[int]) -> None:
        self.mixer.average_buffers(weights, steps)
        self.owes_buffers = False

    def _measure_drift(self, weights: list[float]) -> Tensor:
        """The sample is no part of `sync_bytes`."""
        sample, sent_bytes = self.journal.sample(self.replica), self.transport.sent_bytes
        self.transport.mix(self.transport.plan([mean := sample.clone()]), weights)
        self.transport.sent_bytes = sent_bytes
        return drift(sample, mean)

    @contextlib.contextmanager
    def _logging(self) -> Iterator[None]:
        sent_before = self.transport.sent_bytes
        yield
        self.journal.write(self.clock.steps, self.transport.sent_bytes - sent_before)

    @contextlib.contextmanager
    def _holding_up(self) -> Iterator[None]:
        with self._metered(), self.together(), self.journal.timing():
            yield

    def together(self) -> contextlib.AbstractContextManager[None]:
        """The context for every use of the transport."""
        return transferring(self.world)


def work_of(tickets: list[Ticket]) -> list[float]:
    return [ticket.value[0] for ticket in tickets]


def weights_of(tickets: list[Ticket]) -> list[float]:
    work = work_of(tickets)
    return work if any(work) else [1.0] * len(work)


def steps_of(tickets: list[Ticket]) -> list[int]:
    return [ticket.steps for ticket in tickets]
