"""The gradient strategy: gradients are averaged at every step, under sync=gradient and in a warm-up."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from paceline.distributed.agreement import digest
from paceline.state import State
from paceline.sync.context import SyncContext, rank_weights_of
from paceline.sync.coordinator import CheckIn, Op
from paceline.sync.divergence import DivergenceCheck
from paceline.sync.executor import transferring
from paceline.sync.gradients.all_reduce import open_all_reduce
from paceline.sync.gradients.buckets import ParameterList
from paceline.sync.gradients.reducer import Exchange, GradientReducer, ScatteringReducer
from paceline.sync.resharding import SavedReplicas
from paceline.sync.steady import ExchangeSignature, require_same_rates, require_same_signature
from paceline.sync.strategies.base import Strategy

_CUT_SHORT = (
    "A backward pass failed while its gradients were being synced, so training cannot go on from it. To "
    "recover from a failed pass, set data.micro_batch_size=auto, or use run.sync_gradients in an own loop."
)


class GradientWeight(NamedTuple):
    """How much this rank's gradients count in the mean."""

    # The script's own figure, such as a token count, if it has given one.
    given: float | Tensor | None
    examples: int
    # An overflow of scaled gradients is no fault: it spreads, and every rank skips the optimizer's step.
    is_scaled: bool
    # Under memory.shard=gradients, how many of this rank's micro-batches are still to come in the step.
    passes_left: int = 0


class GradientStatus(NamedTuple):
    """What a rank says when it checks in for an exchange of gradients."""

    signature: tuple[Any, ...]
    rates: int  # A hash of the learning rates.
    used: int  # The mask of parameters with gradients, if backward is over.
    weight: float
    epoch_steps: int | None
    added: bytes | None  # A digest of the tensors that the model has just gained, if any.
    passes_left: int
    order: list[int] | None  # A proposal for the buckets' order.


class GradientStrategy(Strategy):
    """Keeps the replicas equal, as DistributedDataParallel does. Its periodic syncs only average buffers.

    Ranks check in before each exchange, until they are steady: they have had a regular step in an epoch that
    gives all of them equally many batches. In a warm-up, it hands over to `successor` at the last sync.
    """

    def __init__(
        self,
        context: SyncContext,
        schedulers: Sequence[Any],
        sums: bool = False,
        successor: Strategy | None = None,
    ) -> None:
        """`schedulers` are whatever steps with the optimizers: the gradient scaler, and then the others."""
        super().__init__(context)
        group, replica, transport = context.group, context.replica, context.transport
        all_reduce = open_all_reduce(transport, context.compressor, context.executor)
        self._scatters = context.shard == "gradients"
        self.reducer = (ScatteringReducer if self._scatters else GradientReducer)(
            group, replica, transport, all_reduce, context.gradient_check, self._rule.check_finite, sums
        )
        # How many batches the present epoch gives this rank, if that is known.
        self.epoch_steps: int | None = None
        # The most micro-batches that any rank had left, at the latest exchange.
        self.passes_left = 0
        self._coordinator, self._steady = context.coordinator, context.steady
        self._schedulers, self._successor = schedulers, successor
        self._divergence = DivergenceCheck(context, schedulers[:1])
        # Each optimizer's parameters at its last check-in.
        self._known: dict[int, ParameterList] = {}
        self._has_exchanged = False

    @contextlib.contextmanager
    def syncing(self, optimizer: Optimizer, weight: GradientWeight, loss: Tensor | None) -> Iterator[None]:
        """Average the gradients of the backward pass in this context, during it wherever that saves time."""
        parameters = self.reducer.refresh(which := self._replica.optimizers.index(optimizer))
        if not self.reducer.can_overlap(which):
            yield
            self._exchange_after_backward(which, parameters, weight)
        else:
            exchange = self._agree_on_exchange(which, parameters, weight, overlaps=True, loss=loss)
            with self._exchanging(exchange), self.reducer.sending(exchange):
                yield

    def sync_gradients(self, optimizer: Optimizer, weight: GradientWeight) -> None:
        """Average the gradients that backward has left."""
        parameters = self.reducer.refresh(which := self._replica.optimizers.index(optimizer))
        self._exchange_after_backward(which, parameters, weight)

    def check_in(self, op: str, value: Any) -> CheckIn:
        """Check in with the ranks that share their gradients."""
        return self._context.check_in_for_step(op, value)

    def align(self, steps: Sequence[int] | None = None, is_routine: bool = False) -> None:
        """Give an island's ranks equal weights. With their `steps`, also look for any that have diverged."""
        with self.transferring():
            if steps is not None:
                (self._divergence.at_period if is_routine else self._divergence.now)(steps)
            self._broadcast_to_joined()

    def join(self, check_in: CheckIn) -> None:
        """Send zeros in an exchange for which others have checked in, since this rank has no batch left."""
        exchange = self._exchange_of(check_in, weight=None, loss=None)
        self.reducer.refresh(exchange.signature.optimizer)
        self._exchange_at_once(exchange)

    def join_exchange(self) -> None:
        """Send zeros in a steady exchange that others have begun, since this rank has no batch left."""
        signature = self._steady.expected
        assert signature is not None
        self._steady.begin(rates=None)
        self._exchange_at_once(self._steady_exchange(signature, None, loss=None))

    def begin_epoch(self) -> None:
        if self._is_in_charge():
            with self.transferring():
                self._divergence.before_epoch()

    def end_step(self) -> None:
        self._counters.syncs += self._has_exchanged
        self._has_exchanged = False

    def sync(self, check_in: CheckIn) -> None:
        is_periodic = check_in.op == Op.PERIODIC_SYNC
        hands_over = self._successor and is_periodic and check_in.global_step == self._rule.warmup_steps
        with self._context.memory.syncing(), self.transferring():
            if is_periodic and not hands_over:
                self._weight_sync.check_weights(check_in.steps)
                self._divergence.at_period(check_in.steps)
                self._average_buffers(check_in)
            else:
                if hands_over:
                    self._divergence.now(check_in.steps)
                self._divergence.forget()
                self._broadcast_to_joined()
                self._weight_sync.average(rank_weights_of(check_in), check_in.steps)
                self._average_buffers(check_in)
                if self._successor:
                    self._successor.take_over(check_in.steps)
                self._counters.syncs += check_in.op == Op.ASKED_SYNC
        if hands_over:
            self.close()
            self._steady.forget()
        self._end_period(check_in)

    def end_epoch(self) -> None:
        self._steady.forget()
        self.epoch_steps = None
        with self.transferring():
            if self._is_in_charge():
                self._divergence.now([self._clock.steps] * self._group.size)
            self._broadcast_to_joined()

    def finish(self, check_in: CheckIn) -> None:
        with self.transferring():
            self._divergence.now(check_in.steps)
        super().finish(check_in)

    def close(self) -> None:
        self.reducer.unhook()

    def state_dict(self) -> dict[str, Any]:
        return (
            self.reducer.state_dict()
            | self._divergence.state_dict()
            | {"has_synced_gradients": self._has_exchanged}
        )

    def load_state_dict(self, state: State) -> None:
        self.reducer.load_state_dict(state)
        self._divergence.load_state_dict(state)
        self._has_exchanged = state["has_synced_gradients"]

    def reshard(self, saved: SavedReplicas) -> None:
        self._load_saved_mean(saved, weighs_work=True)
        self._divergence.forget()
        self._has_exchanged = False
        if self._successor:
            self._successor.take_over([self._clock.steps] * self._group.size)

    def _is_in_charge(self) -> bool:
        """Say whether any warm-up goes on. All ranks call it, since a resumed idle rank's clock lags."""
        if self._successor is None:
            return True
        return max(self._group.all_gather(self._clock.global_step)) < self._rule.warmup_steps

    def _broadcast_to_joined(self) -> None:
        """Give the ranks that have missed steps the weights and optimizer state of one that has not."""
        if joined := self._steady.joined:
            leader = min(set(range(self._group.size)) - joined)
            self._weight_sync.broadcast(leader, list(self._replica.trained.values()))
            self._context.optimizer_state.copy_from(leader, self._schedulers)
            joined.clear()

    def _exchange_after_backward(self, which: int, parameters: ParameterList, weight: GradientWeight) -> None:
        if self.reducer.is_local:
            self._has_exchanged = True
        else:
            self._exchange_at_once(
                self._agree_on_exchange(which, parameters, weight, overlaps=False, loss=None)
            )

    def _agree_on_exchange(
        self,
        which: int,
        parameters: ParameterList,
        weight: GradientWeight,
        overlaps: bool,
        loss: Tensor | None,
    ) -> Exchange:
        """Return the exchange to make, after a check-in unless it is the expected one."""
        reducer, self._has_exchanged = self.reducer, True
        if (own := weight.given) is None:
            own = 1.0 if reducer.sums and self._rule.balance == "none" else float(weight.examples)
        elif reducer.reads_weights:
            own = float(own)
        order = reducer.propose_order(which, loss)
        if self.epoch_steps is None or self._scatters:
            loss = None  # Only steady steps need to know their graphs.
        in_buckets = overlaps or reducer.noted == which
        signature = ExchangeSignature(
            which, parameters.nbytes, in_buckets, parameters.trainable_digest, weight.is_scaled
        )
        groups = self._replica.optimizers[which].param_groups
        rates = hash(tuple(group["lr"] for group in groups if isinstance(group.get("lr"), int | float)))
        if signature == self._steady.expected and not parameters.has_frozen_gradients():
            self._coordinator.check()
            self._steady.begin(rates)
            return self._steady_exchange(signature, own, loss)
        used = 0 if in_buckets else parameters.with_gradients()
        added = None
        if self._known.get(which) is not parameters:
            self._known[which] = parameters
            self._replica.refresh()
            names = [*self._replica.added()]
            added = digest((self._replica.digest, names)) if names else None
        # A weight that is on the GPU travels there.
        status = GradientStatus(
            tuple(signature),
            rates,
            used,
            1.0 if isinstance(own, Tensor) else own,
            None if self._scatters else self.epoch_steps,
            added,
            weight.passes_left,
            order,
        )
        return self._exchange_of(self.check_in(Op.GRADIENTS, tuple(status)), own, loss)

    def _steady_exchange(
        self, signature: ExchangeSignature, weight: float | Tensor | None, loss: Tensor | None
    ) -> Exchange:
        steps = [self._clock.steps] * self._group.size
        return Exchange(signature, weight, loss, steps, self._clock.global_step)

    def _exchange_of(self, check_in: CheckIn, weight: float | Tensor | None, loss: Tensor | None) -> Exchange:
        """Compare what the ranks have checked in with, and return the exchange that they agree on."""
        ranks = range(self._group.size)
        active = {
            r: GradientStatus(*s.value) for r, s in enumerate(check_in.statuses) if s.op == Op.GRADIENTS
        }
        self._steady.joined.update(rank for rank in ranks if rank not in active)
        with transferring(self._group.worker):
            named = {self._group.global_ranks[rank]: status for rank, status in active.items()}
            signature = require_same_signature({r: ExchangeSignature(*s.signature) for r, s in named.items()})
            require_same_rates({rank: status.rates for rank, status in named.items()})
            added = {active[rank].added if rank in active else None for rank in ranks}
            if len(added) == 1 and None not in added:
                self._weight_sync.broadcast(0, [*self._replica.added().values()])
                self._replica.forget_added()
        if order := next((status.order for status in active.values() if status.order), None):
            self.reducer.take_order(signature.optimizer, order)
        rank_weights = [active[rank].weight if rank in active else None for rank in ranks]
        used = functools.reduce(operator.or_, (status.used for status in active.values()))
        kinds = {(status.signature, status.used, status.epoch_steps) for status in active.values()}
        is_even = len(active) == len(ranks) and len(kinds) == 1 and kinds.pop()[2] is not None
        self.passes_left = left = max(status.passes_left for status in active.values())
        return Exchange(
            signature,
            weight,
            loss,
            check_in.steps,
            self._clock.global_step,
            rank_weights,
            used,
            is_even,
            left,
        )

    def _exchange_at_once(self, exchange: Exchange) -> None:
        with self._exchanging(exchange):
            pass

    @contextlib.contextmanager
    def _exchanging(self, exchange: Exchange) -> Iterator[None]:
        """Begin the exchange, and finish it after the context, in which backward may send buckets."""
        sent_before = self._context.transport.sent_bytes
        try:
            self.reducer.begin(exchange)
            yield
            with self._blocking():
                is_regular = self.reducer.finish(exchange)
            self._context.metrics.write(self._clock.steps, self._context.transport.sent_bytes - sent_before)
        except dist.DistBackendError:
            with transferring(self._group.worker):
                raise
        except BaseException:
            self._coordinator.refuse_from_now_on(_CUT_SHORT)
            raise
        if exchange.rank_weights is None:
            self._steady.is_irregular |= not is_regular and exchange.weight is not None
        else:
            self._steady.learn(exchange.signature, is_regular and exchange.is_even)
