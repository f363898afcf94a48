"""All-reduces one optimizer's gradients, during backward or after it. A rank keeps all, or its shard."""

import contextlib
import functools
import operator
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline.distributed.group import Group
from paceline.errors import PacelineError
from paceline.optimizer.shard import SHARDS
from paceline.state import State
from paceline.sync.finite import GradientCheck
from paceline.sync.gradients import buckets
from paceline.sync.gradients.all_reduce import BucketAllReduce, Contribution
from paceline.sync.gradients.buckets import (
    Bucket,
    Filled,
    ParameterList,
    gradient_of,
    has_gaps,
    mask_of,
    separate,
)
from paceline.sync.gradients.hooks import BackwardHooks, KnownGraphs, expected_order
from paceline.sync.replica import Replica, has_sync_batch_norm
from paceline.sync.steady import ExchangeSignature
from paceline.sync.transports.base import Transport
from paceline.tensors import parameters_of


class Exchange(NamedTuple):
    """What this rank brings to an exchange, and what it knows of the others."""

    signature: ExchangeSignature
    # None for a rank whose batches have run out. It sends zeros, and keeps no gradient.
    weight: float | Tensor | None
    # What backward will start from, if its graph has to be known.
    loss: Tensor | None
    steps: Sequence[int]
    global_step: int
    # After a check-in: each rank's weight, and the parameters that any of them has gradients for.
    rank_weights: Sequence[float | None] | None = None
    used: int = 0
    # Whether all ranks do the same, in an epoch that gives them equally many batches.
    is_even: bool = False
    # How many more exchanges the step has for this optimizer, where each micro-batch has its own.
    passes_left: int = 0


class GradientReducer:
    """Averages an optimizer's gradients over the ranks, in buckets, as DistributedDataParallel does.

    An exchange is `begin`, perhaps `sending` round the backward pass, and `finish`. A parameter that a rank
    has not used counts as zero there. If none has used it, it keeps no gradient.

    After a check-in, the ranks also compare their backward passes on the host. A gradient that is in no
    bucket, or that grew after it had left, is then reduced once more. A mean is linear, so that is right.
    """

    def __init__(
        self,
        group: Group,
        replica: Replica,
        transport: Transport,
        all_reduce: BucketAllReduce,
        check: GradientCheck,
        check_finite: bool,
        sums: bool,
    ) -> None:
        self._group, self._replica, self._all_reduce, self._check = group, replica, all_reduce, check
        self.is_local = transport.is_local
        self.sums = sums
        self._check_finite, self._is_on_host = check_finite, transport.device.type == "cpu"
        self.reads_weights = all_reduce.reads_weights
        self._hooks = [
            BackwardHooks(ParameterList(parameters_of(optimizer), replica.name_of), group.device)
            for optimizer in replica.optimizers
        ]
        # Where ranks use different parameters, its collectives and the buckets' would not match.
        self._talks_in_backward = has_sync_batch_norm(replica.model)
        self._may_overlap = (
            transport.frees_processor and transport.device == group.device and not self._talks_in_backward
        )
        # The optimizer whose last backward pass `noting_order` has seen.
        self.noted: int | None = None
        self._graphs = KnownGraphs()
        # In this step: whether buckets are only seen to fill, and whether they wait for backward's end.
        self._is_dry_run = self._holds_back = False
        self._lacks_cores, self._keeps_cores_busy = transport.lacks_cores, False

    def refresh(self, which: int) -> ParameterList:
        """Take in what the script has changed in an optimizer's parameters."""
        hooks, parameters = self._hooks[which], parameters_of(self._replica.optimizers[which])
        if not hooks.parameters.describes(parameters):
            hooks.refresh(ParameterList(parameters, self._replica.name_of))
        return hooks.parameters

    def propose_order(self, which: int, loss: Tensor | None) -> list[int] | None:
        """Return an order for the buckets, where it cannot wait until a backward pass has been seen."""
        return None

    def take_order(self, which: int, order: list[int]) -> None:
        self._hooks[which].take_order(order)

    def can_overlap(self, which: int) -> bool:
        return self._may_overlap and self._hooks[which].parameters.nbytes > buckets.LEAST_BUCKET_BYTES

    @contextlib.contextmanager
    def noting_order(self, optimizer: Optimizer) -> Iterator[None]:
        """Note the order of a backward pass during which nothing may leave.

        The same buckets then leave after it, so that the mean is rounded as it would have been.
        """
        self.refresh(which := self._replica.optimizers.index(optimizer))
        if not self.can_overlap(which):
            yield
            return
        with self._hooks[which].watching(None):
            yield
        self.noted = which

    def begin(self, exchange: Exchange) -> None:
        hooks, self.noted = self._hooks[exchange.signature.optimizer], None
        # With no check-in, no rank could ask for a second transfer. So a new graph is first only watched.
        self._is_dry_run = self._graphs.has_new_functions(exchange.loss) and exchange.rank_weights is None
        self._holds_back = self._keeps_cores_busy and hooks.is_regular
        if exchange.weight is None:
            hooks.begin()
            for parameter in hooks.parameters.parameters:
                parameter.grad = None
        self._all_reduce.begin(self._contribution_of(exchange))

    @contextlib.contextmanager
    def sending(self, exchange: Exchange) -> Iterator[None]:
        """Send each bucket as soon as the backward pass in this context has filled it."""
        send = _keep if self._is_dry_run else None if self._holds_back else self._all_reduce.send
        started_s, busy_s = time.perf_counter(), time.thread_time()
        with self._hooks[exchange.signature.optimizer].watching(send):
            yield
        if self._lacks_cores:
            # A transfer beside such a pass could only take its core, so buckets are quicker after it.
            self._keeps_cores_busy = time.thread_time() - busy_s > (time.perf_counter() - started_s) / 2

    def finish(self, exchange: Exchange) -> bool:
        """Send what is left, and return whether the step was regular. After a check-in, on all ranks."""
        hooks = self._hooks[exchange.signature.optimizer]
        has_grown = self._is_dry_run and bool(hooks.take_back())
        if not exchange.signature.in_buckets:
            used, is_regular = self._exchange_at_once(hooks.parameters, exchange)
        elif exchange.rank_weights is not None:
            used, is_regular = self._finish_after_check_in(hooks, exchange)
        else:
            used, is_regular = self._finish_steadily(hooks)
        if self.sums and (bucket := hooks.parameters.bucket(hooks.parameters.indices_in(used))).indices:
            bucket.conform(gradients := list(map(gradient_of, bucket.parameters)))
            self._all_reduce.scale_to_sum(bucket, gradients)
        for parameter in hooks.parameters.parameters if exchange.weight is None else ():
            parameter.grad = None
        self._end(hooks.parameters, used)
        is_regular &= not has_grown
        self._graphs.end_step(is_harmless=is_regular and (self._is_dry_run or not self._holds_back))
        return is_regular

    def unhook(self) -> None:
        for each in self._hooks:
            each.unhook()

    def state_dict(self) -> dict[str, Any]:
        return {"buckets": [each.state_dict() for each in self._hooks]}

    def load_state_dict(self, state: State) -> None:
        self._check.reset()
        # The earliest checkpoints have no buckets.
        for each, own in zip(self._hooks, state.get("buckets", ()), strict=False):
            each.load_state_dict(own)

    def _with_gradients(self, hooks: BackwardHooks) -> int:
        """Return the mask of the parameters that have gradients in this exchange."""
        return hooks.parameters.with_gradients()

    def _end(self, parameters: ParameterList, used: int) -> None:
        """Note the mask of the parameters that some rank has used in this exchange."""

    def _contribution_of(self, exchange: Exchange) -> Contribution:
        is_scaled, steps = exchange.signature.is_scaled, exchange.steps
        checks_now, flag = self._check_finite and self._is_on_host and not is_scaled, None
        if self._check_finite and not checks_now and exchange.weight is not None:
            flag = self._check.flag_for(steps[self._group.rank], exchange.global_step, is_scaled)
        return Contribution(exchange.weight, exchange.rank_weights, self._group, steps, checks_now, flag)

    def _exchange_at_once(self, parameters: ParameterList, exchange: Exchange) -> tuple[int, bool]:
        """Send all gradients as one bucket, after backward."""
        has_checked_in = exchange.rank_weights is not None
        used = exchange.used if has_checked_in else parameters.trainable_mask
        missing = self._send_now([parameters.bucket(parameters.indices_in(used))])
        self._all_reduce.wait()
        if has_checked_in:
            return used, used == parameters.trainable_mask
        return self._drop_unused(parameters, missing), not missing

    def _finish_steadily(self, hooks: BackwardHooks) -> tuple[int, bool]:
        missing, grown = self._finish_buckets(hooks)
        if grown:
            name = hooks.parameters.bucket(hooks.parameters.indices_in(grown)).names[0]
            raise PacelineError(
                f"{name} got a second gradient after its first had been synced, which no earlier step gave "
                "it. Checkpoint with use_reentrant=False, or call run.sync_gradients after your own backward."
            )
        return self._drop_unused(hooks.parameters, missing), not missing and hooks.is_plain()

    def _finish_after_check_in(self, hooks: BackwardHooks, exchange: Exchange) -> tuple[int, bool]:
        group, parameters = self._group, hooks.parameters
        active = [rank for rank, weight in enumerate(exchange.rank_weights or ()) if weight is not None]
        missing, grown = self._finish_buckets(hooks)
        gathered = group.all_gather(hooks.outcome(self._with_gradients(hooks) & ~missing, grown))
        outcomes = [gathered[rank] for rank in active]
        used = functools.reduce(operator.or_, (outcome.used for outcome in outcomes))
        grown = functools.reduce(operator.or_, (outcome.grown for outcome in outcomes))
        for index in parameters.indices_in(hooks.bucketed & ~used):
            parameters.parameters[index].grad = None
        if late := used & (grown | ~hooks.bucketed):
            self._send_now([parameters.bucket(parameters.indices_in(late))])
            self._all_reduce.wait()
        hooks.learn(outcomes, lambda order: group.all_gather(order)[active[0]])
        return used, hooks.is_regular

    def _finish_buckets(self, hooks: BackwardHooks) -> tuple[int, int]:
        """Send the buckets that are left. Return the masks of gradients that were missing, and that grew."""
        missing = self._send_now(hooks.buckets[len(hooks.left) :])
        self._all_reduce.wait()
        return missing, hooks.take_back()

    def _send_now(self, waiting: list[Bucket]) -> int:
        """Send buckets after backward, with zeros for the gradients that are missing. Return their mask."""
        missing, filled = [], [(bucket, list(map(gradient_of, bucket.parameters))) for bucket in waiting]
        for bucket, gradients in filled:
            for place, parameter in enumerate(bucket.parameters) if has_gaps(gradients) else ():
                if gradients[place] is None:
                    parameter.grad = gradients[place] = torch.zeros_like(parameter)
                    missing.append(bucket.indices[place])
            bucket.conform(gradients)
        if self.sums or not self._is_on_host:
            separate(filled)  # Scaling shared memory twice would be wrong, where a second mean does no harm.
        self._all_reduce.send_the_rest(filled)
        return mask_of(missing)

    def _drop_unused(self, parameters: ParameterList, missing: int) -> int:
        """Take the zeros off the parameters that no rank has used. Return the mask of the others."""
        unused = self._all_reduce.missing_everywhere(missing, len(parameters.parameters))
        for index in parameters.indices_in(unused) if unused else ():
            parameters.parameters[index].grad = None
        return parameters.trainable_mask & ~unused


def _keep(bucket: Bucket, gradients: list[Tensor]) -> None:
    """Send nothing, in a step that only tries when the buckets could have left."""


class ScatteringReducer(GradientReducer):
    """Keeps this rank's rows of each bucket once it is averaged, and frees the bucket.

    So at most two buckets exist at once: one on its way, and one that backward fills. Each micro-batch is an
    exchange of its own, and what is kept is the running mean over those, by their weights.
    """

    _exchange: Exchange

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._on_its_way: Filled = []
        # The parameters whose gradients this exchange has freed, and its share of the running mean.
        self._freed = 0
        self._share: float | Tensor | None = None
        # For each optimizer with micro-batches to come, the weight of those so far.
        self._weights: dict[int, Any] = {}
        for each in self._hooks:
            each.bucket_all()

    def propose_order(self, which: int, loss: Tensor | None) -> list[int] | None:
        hooks = self._hooks[which]
        return None if loss is None or hooks.has_order else expected_order(loss, hooks.parameters.parameters)

    def can_overlap(self, which: int) -> bool:
        return not self._talks_in_backward

    def begin(self, exchange: Exchange) -> None:
        super().begin(exchange)
        self._exchange, self._freed, self._share = exchange, 0, None
        optimizer = self._replica.optimizers[which := exchange.signature.optimizer]
        self._shard = SHARDS[optimizer]
        self._shard.refresh(optimizer)
        if which not in self._weights:
            self._shard.drop_gradients()

    @contextlib.contextmanager
    def sending(self, exchange: Exchange) -> Iterator[None]:
        with self._hooks[exchange.signature.optimizer].watching(self._send):
            yield

    def _send(self, bucket: Bucket, gradients: list[Tensor]) -> None:
        with self._group.worker.waits.waiting_in_backward():
            self._free_arrived()
            self._on_its_way = [(bucket, gradients)]
            if self._may_overlap:
                self._all_reduce.send(bucket, gradients)
            else:
                self._all_reduce.send_the_rest(self._on_its_way)
                self._free_arrived()

    def _send_now(self, waiting: list[Bucket]) -> int:
        missing = 0
        for bucket in waiting:
            self._free_arrived()
            missing |= super()._send_now([bucket])
            self._on_its_way = [(bucket, [each.grad for each in bucket.parameters if each.grad is not None])]
        self._free_arrived()
        return missing

    def _with_gradients(self, hooks: BackwardHooks) -> int:
        return super()._with_gradients(hooks) | self._freed

    def _end(self, parameters: ParameterList, used: int) -> None:
        shard, exchange = self._shard, self._exchange
        self._take_share()
        shard.used.update(parameters.parameters[index] for index in parameters.indices_in(used))
        # The others have only the zeros that stood in for missing gradients.
        shard.gradients = {each: kept for each, kept in shard.gradients.items() if each in shard.used}
        if not exchange.passes_left:
            del self._weights[exchange.signature.optimizer]

    def _free_arrived(self) -> None:
        self._all_reduce.wait()
        for bucket, gradients in self._on_its_way:
            self._shard.keep_gradients(
                dict(zip(bucket.parameters, gradients, strict=True)), self._take_share()
            )
            self._hooks[self._exchange.signature.optimizer].free(bucket, gradients)
            self._freed |= mask_of(bucket.indices)
        self._on_its_way = []

    def _take_share(self) -> float | Tensor:
        """Return this exchange's share of the running mean. At first, make room for it."""
        if self._share is None:
            which, weight = self._exchange.signature.optimizer, self._all_reduce.total_weight()
            self._share, earlier = 1.0, self._weights.get(which)
            self._weights[which] = total = weight if earlier is None else weight + earlier
            if earlier is not None:
                if isinstance(total, Tensor):
                    self._share = (weight / total).nan_to_num(0.0).float()
                else:
                    self._share = weight / (total or 1)
                self._shard.scale_gradients(1 - self._share)
        return self._share
