"""Keeping the ranks' weights equal at every step, under sync=gradient and during a warm-up."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from paceline.distributed.world import World
from paceline.sync import meetings
from paceline.sync.background import transferring
from paceline.sync.clock import Clock
from paceline.sync.gradients import Backward, Context, Exchange, Gradients
from paceline.sync.meetings import Meetings, Ticket
from paceline.sync.moments import Moments
from paceline.sync.steady import Signature, require_same_rates, require_same_signature

_CUT_SHORT = (
    "A backward pass failed while its gradients were being synced, so training cannot go on from it. To "
    "recover from a failed pass, set data.micro_batch_size=auto, or use run.sync_gradients in an own loop."
)


class Offer(NamedTuple):
    """What a rank says at the meeting before an exchange."""

    signature: tuple[Any, ...]
    rates: int  # A hash of the learning rates.
    used: int  # The mask of parameters with gradients, if backward is over.
    weight: float
    pass_steps: int | None


@dataclass
class Lockstep:
    """Exchanges gradients after a meeting, or with none while the ranks are steady.

    They become steady after a regular step of a pass that gives all of them equally many batches.
    """

    world: World
    clock: Clock
    meetings: Meetings
    gradients: Gradients
    moments: Moments
    optimizers: Sequence[Optimizer]
    # What steps when an optimizer does.
    followers: Sequence[Any]
    copy_weights_from: Callable[[int], None]
    # The contexts for a whole exchange, and for the part of it that training waits for.
    logging: Context
    holding_up: Context
    # How many batches the present pass gives this rank, if that is known.
    pass_steps: int | None = None
    has_synced: bool = False

    def sync(
        self,
        optimizer: Optimizer,
        weight: float | Tensor | None,
        examples: int,
        is_scaled: bool,
        backward: Backward | None = None,
    ) -> None:
        """With `backward`, the step's last, gradients leave while it runs wherever that saves time.

        An overflow of scaled gradients is no fault: it spreads, and every rank skips the step.
        """
        gradients, steady = self.gradients, self.meetings.steady
        parameters = gradients.follow(which := self.optimizers.index(optimizer))
        if backward and not gradients.can_overlap(which):
            backward.run()
            backward = None
        self.has_synced = True
        if gradients.is_local:
            return
        if weight is None:
            weight = 1.0 if gradients.sums else float(examples)
        elif gradients.is_on_host:
            weight = float(weight)  # Other transports wait for the GPU anyway.
        if backward and self.pass_steps is None:
            backward = backward._replace(loss=None)  # Only steady steps need to know their graphs.
        in_buckets = backward is not None or gradients.noted == which
        signature = Signature(which, parameters.nbytes, in_buckets, parameters.trainable_digest, is_scaled)
        rates = hash(tuple(g["lr"] for g in optimizer.param_groups if isinstance(g.get("lr"), int | float)))
        if signature == steady.expected and not parameters.has_frozen_gradients():
            self.meetings.check()
            steady.begin(rates)
            steady.is_irregular |= not self._run(self._steady_exchange(signature, weight, backward))
            return
        # A weight that is on the GPU travels there.
        on_host, used = 1.0 if isinstance(weight, Tensor) else weight, 0
        if not in_buckets:
            used = parameters.with_gradients()
        offer = Offer(tuple(signature), rates, used, on_host, self.pass_steps)
        self.exchange(self.meetings.tickets(meetings.GRADIENTS, tuple(offer)), weight, backward)

    def exchange(
        self, tickets: list[Ticket], weight: float | Tensor | None, backward: Backward | None = None
    ) -> None:
        """Exchange gradients after a meeting. A rank whose batches have run out has no weight."""
        offers = {r: Offer(*t.value) for r, t in enumerate(tickets) if t.purpose == meetings.GRADIENTS}
        self.meetings.behind.update(rank for rank in range(len(tickets)) if rank not in offers)
        with transferring(self.world):
            signature = require_same_signature({r: Signature(*each.signature) for r, each in offers.items()})
            require_same_rates({rank: offer.rates for rank, offer in offers.items()})
        weights = [offers[rank].weight if rank in offers else None for rank in range(len(tickets))]
        used = functools.reduce(operator.or_, (offer.used for offer in offers.values()))
        steps = [ticket.steps for ticket in tickets]
        if weight is None:
            self.gradients.follow(signature.optimizer)
        is_regular = self._run(
            Exchange(signature, weight, backward, steps, self.clock.position, weights, used)
        )
        kinds = {(offer.signature, offer.used, offer.pass_steps) for offer in offers.values()}
        is_even = len(offers) == len(tickets) and len(kinds) == 1 and kinds.pop()[2] is not None
        self.meetings.steady.learn(signature, is_regular and is_even)

    def join(self) -> None:
        """Take part in a steady exchange that other ranks have begun after this one's batches ran out."""
        steady = self.meetings.steady
        signature = steady.expected
        assert signature is not None
        steady.begin(rates=None)
        self._run(self._steady_exchange(signature, None, None))

    def catch_up(self) -> None:
        """The ranks that are behind copy one that is not."""
        if behind := self.meetings.behind:
            leader = min(set(range(self.world.size)) - behind)
            self.copy_weights_from(leader)
            self.moments.copy_from(leader, self.followers)
            behind.clear()

    def _steady_exchange(
        self, signature: Signature, weight: float | Tensor | None, backward: Backward | None
    ) -> Exchange:
        steps = [self.clock.steps] * self.world.size
        return Exchange(signature, weight, backward, steps, self.clock.position)

    def _run(self, exchange: Exchange) -> bool:
        try:
            with self.logging():
                return self.gradients.exchange(exchange, self.holding_up)
        except dist.DistBackendError:
            with transferring(self.world):
                raise
        except BaseException:
            self.meetings.stranded_by = _CUT_SHORT
            raise
