"""One exchange of an optimizer's gradients, during backward or after it."""

import contextlib
import functools
import operator
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.distributed.world import World
from paceline.errors import PacelineError
from paceline.sync import buckets
from paceline.sync.backward import BackwardHooks
from paceline.sync.buckets import Bucket, ParameterList, gradient_of, has_gaps, mask_of, separate
from paceline.sync.finite import GradientCheck
from paceline.sync.graphs import KnownGraphs
from paceline.sync.reducers import Reducer, Step
from paceline.sync.replica import Replica, parameters_of
from paceline.sync.rule import SyncRule
from paceline.sync.rules import Gradient
from paceline.sync.steady import Signature
from paceline.sync.transports.base import Transport

Context = Callable[[], contextlib.AbstractContextManager[None]]


class Backward(NamedTuple):
    """A step's last backward pass, and the loss that it starts from, if it has one."""

    run: Callable[[], None]
    loss: Tensor | None


class Exchange(NamedTuple):
    """What this rank brings to an exchange, and what it knows of the others."""

    signature: Signature
    # None for a rank whose batches have run out. It sends zeros, and keeps no gradient.
    weight: float | Tensor | None
    # It is given if gradients are to leave while it runs.
    backward: Backward | None
    steps: Sequence[int]
    position: int
    # After a meeting: each rank's weight, and the parameters that any of them has gradients for.
    weights: Sequence[float | None] | None = None
    used: int = 0


class Gradients:
    """A parameter that a rank has not used counts as zero there. If none has used it, it keeps no gradient.

    After a meeting, the ranks also compare their backward passes on the host. A gradient that is in no
    bucket, or that grew after it had left, is then combined once more. A mean is linear, so that is right.
    """

    def __init__(
        self,
        world: World,
        replica: Replica,
        transport: Transport,
        reducer: Reducer,
        check: GradientCheck,
        rule: SyncRule,
    ) -> None:
        self._world, self._replica, self._reducer, self._check = world, replica, reducer, check
        self.is_local = transport.is_local
        self.sums = isinstance(rule, Gradient) and rule.reduce == "sum"
        self._check_finite, self.is_on_host = rule.check_finite, transport.device.type == "cpu"
        self._hooks = [
            BackwardHooks(ParameterList(parameters_of(optimizer), replica.name_of), world.device)
            for optimizer in replica.optimizers
        ]
        # Where ranks use different parameters, its collectives and the buckets' would not match.
        talks_in_backward = any(isinstance(module, nn.SyncBatchNorm) for module in replica.model.modules())
        self._may_overlap = (
            transport.waits_for_wire and transport.device == world.device and not talks_in_backward
        )
        # The optimizer whose last backward pass `noting_order` has seen.
        self.noted: int | None = None
        self._graphs = KnownGraphs()
        self._lacks_cores, self._keeps_cores_busy = transport.lacks_cores, False

    def follow(self, which: int) -> ParameterList:
        """Take in what the script has changed in an optimizer's parameters."""
        hooks, parameters = self._hooks[which], parameters_of(self._replica.optimizers[which])
        if not hooks.parameters.describes(parameters):
            hooks.follow(ParameterList(parameters, self._replica.name_of))
        return hooks.parameters

    def can_overlap(self, which: int) -> bool:
        return self._may_overlap and self._hooks[which].parameters.nbytes > buckets.LEAST_BUCKET_BYTES

    @contextlib.contextmanager
    def noting_order(self, optimizer: Optimizer) -> Iterator[None]:
        """The context for a backward pass during which nothing may leave.

        The same buckets then leave after it, so that the mean is rounded as it would have been.
        """
        self.follow(which := self._replica.optimizers.index(optimizer))
        if not self.can_overlap(which):
            yield
            return
        with self._hooks[which].watching(None):
            yield
        self.noted = which

    def exchange(self, exchange: Exchange, holding_up: Context) -> bool:
        """Return whether the step was regular: on this rank, or after a meeting on all.

        `holding_up` is the context for the part that backward does not hide.
        """
        which, reducer, self.noted = exchange.signature.optimizer, self._reducer, None
        hooks, has_met = self._hooks[which], exchange.weights is not None
        is_new = self._graphs.has_new_functions(exchange.backward and exchange.backward.loss)
        # Without a meeting, no rank could ask for a second transfer. So such a graph is first only watched.
        is_trial = is_new and not has_met
        holds_back = self._keeps_cores_busy and hooks.is_regular
        if exchange.weight is None:
            hooks.begin()
            for parameter in hooks.parameters.parameters:
                parameter.grad = None
        reducer.begin(self._step_of(exchange))
        if exchange.backward:
            with hooks.watching(_keep if is_trial else None if holds_back else reducer.send):
                self._run_backward(exchange.backward.run)
        with holding_up():
            grew_in_trial = is_trial and bool(hooks.take_back())
            if not exchange.signature.in_buckets:
                used, is_regular = self._exchange_at_once(hooks.parameters, exchange)
            elif has_met:
                used, is_regular = self._finish_after_meeting(hooks, exchange)
            else:
                used, is_regular = self._finish_steadily(hooks)
            if self.sums and (bucket := hooks.parameters.bucket(hooks.parameters.indices_in(used))).indices:
                bucket.conform(gradients := list(map(gradient_of, bucket.parameters)))
                reducer.scale_to_sum(bucket, gradients)
        for parameter in hooks.parameters.parameters if exchange.weight is None else ():
            parameter.grad = None
        is_regular &= not grew_in_trial
        self._graphs.end_step(is_harmless=is_regular and (is_trial or not holds_back))
        return is_regular

    def unhook(self) -> None:
        for each in self._hooks:
            each.unhook()

    def state(self) -> list[dict[str, Any]]:
        return [each.state() for each in self._hooks]

    def restore(self, states: Sequence[Mapping[str, Any]]) -> None:
        self._check.reset()
        for each, state in zip(self._hooks, states, strict=False):
            each.restore(state)

    def _run_backward(self, backward: Callable[[], None]) -> None:
        """Note whether a transfer beside it could only take its core. Buckets are then quicker after it."""
        started_s, busy_s = time.perf_counter(), time.thread_time()
        backward()
        if self._lacks_cores:
            self._keeps_cores_busy = time.thread_time() - busy_s > (time.perf_counter() - started_s) / 2

    def _step_of(self, exchange: Exchange) -> Step:
        is_scaled, steps = exchange.signature.is_scaled, exchange.steps
        checks_now, flag = self._check_finite and self.is_on_host and not is_scaled, None
        if self._check_finite and not checks_now and exchange.weight is not None:
            flag = self._check.flag_for(steps[self._world.rank], exchange.position, is_scaled)
        return Step(exchange.weight, exchange.weights, steps, checks_now, flag)

    def _exchange_at_once(self, parameters: ParameterList, exchange: Exchange) -> tuple[int, bool]:
        """Send all gradients as one bucket, after backward."""
        has_met = exchange.weights is not None
        used = exchange.used if has_met else parameters.trainable_mask
        missing = self._send_now([parameters.bucket(parameters.indices_in(used))])
        self._reducer.wait()
        if has_met:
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

    def _finish_after_meeting(self, hooks: BackwardHooks, exchange: Exchange) -> tuple[int, bool]:
        world, parameters = self._world, hooks.parameters
        active = [rank for rank, weight in enumerate(exchange.weights or ()) if weight is not None]
        missing, grown = self._finish_buckets(hooks)
        gathered = world.gather(hooks.outcome(parameters.with_gradients() & ~missing, grown))
        outcomes = [gathered[rank] for rank in active]
        used = functools.reduce(operator.or_, (outcome.used for outcome in outcomes))
        grown = functools.reduce(operator.or_, (outcome.grown for outcome in outcomes))
        for index in parameters.indices_in(hooks.bucketed & ~used):
            parameters.parameters[index].grad = None
        if late := used & (grown | ~hooks.bucketed):
            self._send_now([parameters.bucket(parameters.indices_in(late))])
            self._reducer.wait()
        hooks.learn(outcomes, lambda order: world.gather(order)[active[0]])
        return used, hooks.is_regular

    def _finish_buckets(self, hooks: BackwardHooks) -> tuple[int, int]:
        """Send the buckets that are left. Return the masks of gradients that were missing, and that grew."""
        missing = self._send_now(hooks.buckets[len(hooks.left) :])
        self._reducer.wait()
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
        if self.sums or not self.is_on_host:
            separate(filled)  # Scaling shared memory twice would be wrong, where a second mean does no harm.
        self._reducer.send_the_rest(filled)
        return mask_of(missing)

    def _drop_unused(self, parameters: ParameterList, missing: int) -> int:
        """Take the zeros off the parameters that no rank has used. Return the mask of the others."""
        unused = self._reducer.missing_everywhere(missing, len(parameters.parameters))
        for index in parameters.indices_in(unused) if unused else ():
            parameters.parameters[index].grad = None
        return parameters.trainable_mask & ~unused


def _keep(bucket: Bucket, gradients: list[Tensor]) -> None:
    """Send nothing, in a step that only tries when the buckets could have left."""
