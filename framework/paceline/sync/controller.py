"""When the ranks sync: every N iterations, on request, and when training ends."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from paceline.sync import meetings
from paceline.sync.clock import Clock
from paceline.sync.meetings import Meetings, Ticket
from paceline.sync.mixer import Mixer
from paceline.sync.parking import parked
from paceline.sync.replica import Replica, describe
from paceline.sync.rules import NoSync, SyncRule
from paceline.sync.transports import open_transport
from paceline.world.agreement import require_same
from paceline.world.world import World

log = logging.getLogger(__name__)


class Controller:
    replica: Replica

    def __init__(
        self, rule: SyncRule, world: World, metered: Callable[[], contextlib.AbstractContextManager[Any]]
    ) -> None:
        self.clock = Clock()
        self.meetings = Meetings(world, self.clock)
        self.syncs = 0
        self._rule, self._world, self._metered = rule, world, metered
        self._syncs_at_all = not isinstance(rule, NoSync)
        self._work = 0
        self.transport = open_transport(rule.transport, world)
        log.info("sync=%s, transport: %s", rule.name, self.transport.name)

    def attach(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Give every rank rank 0's parameters and buffers."""
        self.replica = replica = Replica(model, optimizers, self._world.device)
        self._mixer = Mixer(replica, self.transport, self._rule.check_finite)
        frozen = {f"{name}.requires_grad": p.requires_grad for name, p in replica.parameters.items()}
        caches = {name: describe(tensor) for name, tensor in replica.caches.items()}
        description = replica.describe() | caches | frozen | {"the number of optimizers": len(optimizers)}
        descriptions = self.meetings.meet(meetings.ATTACHING, description)
        require_same(descriptions, "models", "Build the same model on every rank.")
        dense_caches = {name: t for name, t in replica.caches.items() if t.layout is torch.strided}
        with self._together():
            self._mixer.copy_from(
                0, [*(replica.parameters | replica.averaged | replica.copied | dense_caches).values()]
            )
            replica.remember_frozen()

    def held_bytes(self) -> int:
        return self.transport.bytes_on(self._world.device)

    def begin_pass(self) -> None:
        self.replica.refresh()
        self.clock.begin_pass()

    def may_go_on(self) -> bool:
        self._world.check()
        return not self.meetings.another_rank_broke()

    def end_iteration(self, finished: bool) -> None:
        self.clock.end_iteration(finished)
        self._world.show_progress()
        self._work += finished
        if finished and self._syncs_at_all and self.clock.position % self._rule.every == 0:
            self._sync(self._meet(meetings.PERIODIC_SYNC))

    def end_pass(self, broke: bool) -> None:
        """Join the other ranks' syncs until their batches have run out too."""
        if broke:
            self.meetings.announce_break()
        while meetings.purpose_of(tickets := self._meet(meetings.IDLE, broke)) != meetings.IDLE:
            self._sync(tickets)
        self.clock.end_pass([ticket.position for ticket in tickets])

    def sync_now(self) -> None:
        if self._syncs_at_all:
            self._sync(self._meet(meetings.ASKED_SYNC))

    def close(self) -> None:
        """Leave every rank with the consensus model."""
        tickets = self._meet(meetings.CLOSING)
        if self._syncs_at_all and any(_work_of(tickets)):
            self._sync(tickets)

    @contextlib.contextmanager
    def consensus(self) -> Iterator[None]:
        """Put the consensus model in place of this rank's, for a while."""
        tickets, replica = self._meet(meetings.EVALUATING), self.replica
        buffers = replica.averaged | replica.copied
        at_risk = replica.trained | buffers if self._world.size > 1 else buffers
        with parked(list(at_risk.values()), self._world.device):
            with self._together():
                if not self._syncs_at_all:
                    self._mixer.copy_from(0, list(at_risk.values()))
                elif self._world.size > 1:
                    self._mixer.average(_weights(tickets), [ticket.steps for ticket in tickets])
            yield

    def _meet(self, purpose: str, broke: bool = False) -> list[Ticket]:
        replica = self.replica
        news = replica.news()
        tickets = self.meetings.tickets(purpose, (self._work, replica.digest, news), broke)
        if any(ticket.value[1] != replica.digest for ticket in tickets):
            fix = "Whatever changes the model after run.attach must run on every rank."
            require_same(self._world.gather(replica.describe()), "models", fix)
        replica.hear(ticket.value[2] for ticket in tickets)
        return tickets

    def _sync(self, tickets: list[Ticket]) -> None:
        with self._metered(), self._together():
            self._mixer.average(_weights(tickets), [ticket.steps for ticket in tickets])
        self._work = 0
        self.syncs += 1

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """A transfer cannot go on from halfway, so an error in one ends the run even if it is caught."""
        try:
            with torch.inference_mode(False), torch.no_grad():
                yield
        except dist.DistBackendError as error:
            cause = self._world.watch.explain(error)
            self._world.fail(cause)
            raise cause from None
        except BaseException as error:
            self._world.fail(error)
            raise


def _work_of(tickets: list[Ticket]) -> list[float]:
    return [ticket.value[0] for ticket in tickets]


def _weights(tickets: list[Ticket]) -> list[float]:
    work = _work_of(tickets)
    return work if any(work) else [1.0] * len(work)
