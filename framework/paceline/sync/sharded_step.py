"""Makes the collectives of a sharded optimizer's step: a check-in, and an all-gather of the new weights."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline._torch import norm_each, step_without_hooks
from paceline.errors import PacelineError
from paceline.optimizer.shard import SCALER_ATTRIBUTES, SHARDS, OptimizerShard
from paceline.sync.context import SyncContext
from paceline.sync.coordinator import CheckIn, Op
from paceline.sync.executor import transferring
from paceline.sync.gradients.buckets import mask_of
from paceline.sync.transports.base import GatherPlan
from paceline.tensors import addresses_of, in_memory_order

_OTHER_PARAMETERS = (
    "The ranks are out of step: ranks {} and {} step different parameters of a sharded optimizer. After the "
    "gradients are synced, add a group or set a gradient to None on all ranks or on none."
)


class ShardedStep:
    """Makes every rank step its shard, even one whose batches have run out.

    The ranks check in on the host before each step, so one that skips it gets an error and not a hang. An
    idle rank takes the settings, weights and gradients from one that trains, whose script may change them.
    """

    def __init__(self, context: SyncContext) -> None:
        self._context, self._group, self._transport = context, context.group, context.transport
        self._optimizers, self._frees_gradients = context.replica.optimizers, context.shard == "gradients"
        self._plans: dict[Optimizer, tuple[list[int], GatherPlan]] = {}

    def begin(self, optimizer: Optimizer, factor: Tensor | None) -> list[Tensor]:
        """Agree on a step, and return the parameters that it moves. `factor` scales the owners' gradients."""
        shard = SHARDS[optimizer]
        parameters = shard.refresh(optimizer)
        has_gradient = [each.grad is not None or each in shard.used for each in parameters]
        own = (self._optimizers.index(optimizer), len(parameters), mask_of(_places_of(has_gradient)))
        return self._agree(self._context.check_in_for_step(Op.SHARDED_STEP, own), factor)[1]

    def end(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """Give every rank the rows of those parameters that the others have stepped."""
        shard, transport, metrics = SHARDS[optimizer], self._transport, self._context.metrics
        shard.drop_gradients()
        key, sent_before = addresses_of(parameters), transport.sent_bytes
        if optimizer not in self._plans or self._plans[optimizer][0] != key:
            self._plans[optimizer] = key, self._plan(shard, parameters)
        with transferring(self._group.worker), metrics.timing():
            transport.all_gather_owned(self._plans[optimizer][1])
        if self._context.is_inside:
            metrics.write(self._context.clock.steps, transport.sent_bytes - sent_before)
        else:
            metrics.carried_bytes += transport.sent_bytes - sent_before

    def gradient_norm(self, optimizers: Sequence[Optimizer]) -> Tensor:
        """Return the norm of the gradients that all ranks have kept for these optimizers."""
        numbers = [self._optimizers.index(each) for each in optimizers]
        return self._norm(self._context.check_in_for_step(Op.GRADIENT_NORM, numbers))

    def join(self, check_in: CheckIn) -> None:
        """Do this rank's part of what the others have checked in for, since it has no batch left."""
        if check_in.op == Op.GRADIENT_NORM:
            self._norm(check_in)
            return
        optimizer, parameters = self._agree(check_in, None)
        with SHARDS[optimizer].stepping(optimizer, step := partial(step_without_hooks, optimizer)):
            step()
        for name in SCALER_ATTRIBUTES:
            vars(optimizer).pop(name, None)
        for parameter in parameters:
            parameter.grad = None
        self.end(optimizer, parameters)

    def _agree(self, check_in: CheckIn, factor: Tensor | None) -> tuple[Optimizer, list[Tensor]]:
        active = {rank: each.value for rank, each in enumerate(check_in.statuses) if each.op == check_in.op}
        leader, (which, count, mask) = next(iter(active.items()))
        optimizer = self._optimizers[which]
        parameters = (shard := SHARDS[optimizer]).refresh(optimizer)
        others = [rank for rank, value in active.items() if value != active[leader]]
        with transferring(self._group.worker):
            if others or count != len(parameters):
                ranks, other = self._group.global_ranks, (others or [self._group.rank])[0]
                raise PacelineError(_OTHER_PARAMETERS.format(ranks[leader], ranks[other]))
            parameters = [each for index, each in enumerate(parameters) if mask >> index & 1]
            if len(active) < self._group.size:
                factor = self._share_settings(optimizer, factor, leader, self._group.rank not in active)
                self._share_rows(shard, parameters, leader, set(active))
            if factor is not None:
                shard.scale_gradients(factor)
        return optimizer, parameters

    def _share_settings(self, optimizer: Optimizer, factor: Any, leader: int, is_idle: bool) -> Any:
        groups = [{k: v for k, v in each.items() if k != "params"} for each in optimizer.param_groups]
        scalers = {name: value for name, value in vars(optimizer).items() if name in SCALER_ATTRIBUTES}
        groups, scalers, factor = self._group.all_gather_tensors((groups, scalers, factor))[leader]
        if is_idle:
            vars(optimizer).update(scalers)
            for group, settings in zip(optimizer.param_groups, groups, strict=True):
                group.update(settings)
        return factor

    def _share_rows(
        self, shard: OptimizerShard, parameters: list[Tensor], leader: int, active: set[int]
    ) -> None:
        needed = []
        for parameter in parameters:
            for span in shard.spans[parameter]:
                if span.owner not in active:
                    needed.append(span.of(parameter.detach()))
                if span.owner not in active and not self._frees_gradients:
                    if parameter.grad is None:
                        parameter.grad = torch.empty_like(parameter, dtype=parameter.grad_dtype)
                    needed.append(span.of(parameter.grad))
        self._context.weight_sync.broadcast(leader, needed)

    def _norm(self, check_in: CheckIn) -> Tensor:
        numbers = next(each.value for each in check_in.statuses if each.op == check_in.op)
        transport = self._transport
        with transferring(self._group.worker):
            norms = torch.zeros(transport.ranks, 1, dtype=torch.float32, device=transport.device)
            norms[transport.rank] = norm_of([self._optimizers[each] for each in numbers], self._group.device)
            transport.all_gather(norms.view(torch.uint8))()
            norm: Tensor = torch.linalg.vector_norm(norms).to(self._group.device)
        return norm

    def _plan(self, shard: OptimizerShard, parameters: list[Tensor]) -> GatherPlan:
        views: list[list[Tensor]] = [[] for _ in range(shard.ranks)]
        for parameter in filter(Tensor.numel, dict.fromkeys(parameters)):
            for span in shard.spans[parameter]:
                views[span.owner].append(in_memory_order(span.of(parameter.detach())))
        return GatherPlan(views, self._transport.chunk_bytes)


def norm_of(optimizers: Sequence[Optimizer], device: torch.device) -> Tensor:
    """Return the norm of the gradients that this rank has kept."""
    kept = [gradient for each in optimizers for gradient in SHARDS[each].gradients.values()]
    norms = norm_each([in_memory_order(each) for each in kept])
    norm: Tensor = torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.zeros((), device=device)
    return norm.float()


def _places_of(flags: list[bool]) -> list[int]:
    return [place for place, flag in enumerate(flags) if flag]
