"""Syncs a model under FSDP: weighs the gradients that FSDP reduces, and averages them between islands."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from paceline._torch import disable_dynamo, reduces_unused_parameters
from paceline.distributed.agreement import digest
from paceline.distributed.group import Group
from paceline.errors import PacelineError
from paceline.sync.context import SyncContext, rank_weights_of
from paceline.sync.coordinator import SAME_PASSES, CheckIn, Op
from paceline.sync.executor import transferring
from paceline.sync.levels import Levels
from paceline.sync.replica import Replica
from paceline.sync.resharding import SavedReplicas
from paceline.sync.strategies.base import Strategy
from paceline.sync.transports.islands import island_totals
from paceline.sync.transports.nccl import reduce_scatter
from paceline.sync.transports.staged import weigh
from paceline.tensors import is_sharded

_DIVERGED = (
    "By step {}, the islands' weights differed, though synced gradients should keep them equal. They have "
    "taken their mean. Give every rank the same learning rate, and skip optimizer.step() on all or on none."
)

_ALREADY_AVERAGED = (
    "FSDP has already averaged the gradients of an earlier loss.backward(), so this loss's weight cannot "
    "cover them. Call model.set_requires_gradient_sync(False) before those passes and True before the last "
    "one, or let run.step accumulate, with data.micro_batch_size."
)


class FsdpStrategy(Strategy):
    """Averages the buffers in each period, and hands over to `successor`. `FsdpGradients` does the rest."""

    def __init__(self, context: SyncContext, successor: Strategy | None = None) -> None:
        super().__init__(context)
        self._successor = successor

    def advance(self) -> bool:
        self._counters.syncs += 1
        return super().advance()

    def sync(self, check_in: CheckIn) -> None:
        hands_over = self._successor and check_in.global_step == self._rule.warmup_steps
        with self._context.memory.syncing(), self.transferring():
            have_diverged = self._have_diverged(check_in)
            if check_in.op == Op.PERIODIC_SYNC and not (hands_over or have_diverged):
                self._weight_sync.check_weights(check_in.steps)
            else:
                self._weight_sync.average(rank_weights_of(check_in), check_in.steps)
                if self._successor:
                    self._successor.take_over(check_in.steps)
            self._average_buffers(check_in)
        self._end_period(check_in)

    def reshard(self, saved: SavedReplicas) -> None:
        self._load_saved_mean(saved, weighs_work=True)
        if self._successor:
            self._successor.take_over([self._clock.steps] * self._group.size)

    def _have_diverged(self, check_in: CheckIn) -> bool:
        """Say at a period's end whether the islands' weights differ, and warn of it. It waits for a GPU."""
        context = self._context
        if check_in.op != Op.PERIODIC_SYNC or context.ranks_per_replica == self._group.size:
            return False
        if have_diverged := context.differ(self._group.all_gather(context.replica.fingerprint(True))):
            text = _DIVERGED.format(check_in.global_step)
            self._group.worker.findings.warn("diverged", text, on_all_ranks=True)
        return have_diverged


class FsdpGradients:
    """Turns FSDP's plain mean into one by the ranks' weights, and until `handover` one over all islands.

    It uses two of FSDP's own hooks: the reduce-scatter, once a rank's share in its island is unequal, and the
    hook that follows it, for the island's share among the others.
    """

    def __init__(self, levels: Levels, handover: float) -> None:
        assert levels.inside is not None
        self._world, self._inside, self._between = levels.world, levels.inside, levels.between
        self._handover = handover if self._between.group.size > 1 else 0
        self._replica = replica = self._world.replica
        self._reduce_scatter, self._island_factor = _WeightedReduceScatter(), 1.0
        self._has_reduce_scatter = self._is_in_own_pass = self._is_closed = False
        # The factors of a backward pass that the script has made itself since the last optimizer step.
        self._scripts_factors: tuple[float, float] | None = None
        self._sent_bytes = 0
        # Whether this rank has run out of batches, and only goes through another rank's to serve its shards.
        self.is_standing_in = False
        self._usage = FsdpUsage(replica)
        self._handles = [each.register_step_pre_hook(self._before_step) for each in replica.optimizers]
        for name, module in replica.model.named_modules():
            if module in replica.fsdp_modules:
                cast(Any, module).set_all_reduce_hook(partial(self._after_reduce_scatter, name))

    @property
    def context(self) -> SyncContext:
        """The level whose ranks share this step's gradients."""
        return self._world if self._crosses else self._inside

    def check_in(self, op: str, value: Any) -> CheckIn:
        """Check in with the ranks that share this step's gradients."""
        context = self.context
        if context.group.size == 1:
            return context.coordinator.check_in_alone(op, value)
        return context.check_in_for_step(op, value)

    @contextlib.contextmanager
    def own_pass(self) -> Iterator[None]:
        """Enclose a backward pass of Paceline's, whose weights hold for it alone."""
        factors, self._is_in_own_pass = self._factors, True
        try:
            yield
        finally:
            (self._reduce_scatter.factor, self._island_factor), self._is_in_own_pass = factors, False

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Keep backward passes inside the island, since islands may evaluate unequally many batches."""
        kept, self._handover = (self._handover, [*self._usage.reduced]), 0
        try:
            with self.own_pass():
                yield
        finally:
            self._handover, self._usage.reduced = kept

    def agree_on_pass(self, weight: float, passes_left: int) -> tuple[float, int]:
        """Weigh the next backward pass. Return its total weight, and the most passes that a rank has left."""
        own = (0.0 if self.is_standing_in else weight, passes_left)
        weights, left = zip(*self.check_in(Op.FSDP_BACKWARD, own).values, strict=True)
        self.weigh_by(weights)
        earlier, trained = self._scripts_factors, self._replica.trained.values()
        is_other = earlier and not all(map(math.isclose, earlier, self._factors))
        if is_other and any(parameter.grad is not None for parameter in trained):
            raise PacelineError(_ALREADY_AVERAGED)
        return sum(weights), max(left)

    def weigh_by(self, weights: Sequence[float]) -> None:
        """Give the ranks of `context` these weights in the backward passes that follow."""
        size, rank = self._inside.group.size, self.context.group.rank
        totals = island_totals(weights, size)
        own, island = weights[rank], totals[rank // size]
        self._reduce_scatter.factor = own and own * size / island
        self._island_factor = island and island * len(totals) / sum(totals)
        if self._reduce_scatter.factor != 1 and not self._has_reduce_scatter:
            self._has_reduce_scatter = True
            for module in self._replica.fsdp_modules:
                module.set_custom_reduce_scatter(self._reduce_scatter)

    def end_step(self, step: int) -> None:
        self._reduce_scatter.factor = self._island_factor = 1.0
        self.is_standing_in = False
        if self._sent_bytes:
            self._world.metrics.write(step, self._sent_bytes)
            self._sent_bytes = 0

    def close(self) -> None:
        """Leave FSDP to work as it did. It has no call that removes a hook."""
        self._reduce_scatter.factor, self._is_closed = 1.0, True
        self._usage.close()
        for handle in self._handles:
            handle.remove()

    @property
    def _crosses(self) -> bool:
        return self._world.clock.global_step < self._handover

    @property
    def _factors(self) -> tuple[float, float]:
        return self._reduce_scatter.factor, self._island_factor

    def _before_step(self, *_: Any) -> None:
        self._scripts_factors = None
        self._require_same_usage()

    def _require_same_usage(self) -> None:
        if self._usage.reduced:
            digests = self.check_in(Op.FSDP_GRADIENTS, self._usage.digest()).values
            self._usage.require_same(self.context.group, digests, self._world.clock.global_step)

    def _after_reduce_scatter(self, module_name: str, shard: Tensor) -> None:
        if self._is_closed:
            return
        self._usage.note_reduction(module_name)
        if not self._is_in_own_pass:
            self._scripts_factors = self._factors
        weigh([shard], self._island_factor)
        if self._crosses:
            self._require_same_usage()
            context = self._between
            transport, sent_before = context.transport, context.transport.sent_bytes
            with transferring(context.group.worker), context.metrics.timing():
                plan = transport.plan([shard], divide_first=True)
                (context.compressor or transport).reduce_update_gather(plan, [1.0] * transport.ranks)
            self._sent_bytes += transport.sent_bytes - sent_before


class _WeightedReduceScatter:
    """FSDP's reduce-scatter, after this rank's gradients have been multiplied by `factor`."""

    def __init__(self) -> None:
        self.factor = 1.0

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> Any:
        weigh([input_tensor], self.factor)
        return reduce_scatter(output_tensor, input_tensor, op=op, group=group, async_op=async_op)


class FsdpUsage:
    """Keeps a list of the `reduced`, which must be the same on all ranks that share their gradients."""

    def __init__(self, replica: Replica) -> None:
        self.reduced: list[str] = []
        self._arrived: set[str] = set()
        self._handles: dict[int, RemovableHandle] = {}
        for prefix, module in replica.model.named_modules():
            if module in replica.fsdp_modules:
                self._handles[id(module)] = module.register_forward_pre_hook(partial(self._watch, prefix))

    def note_reduction(self, module_name: str) -> None:
        self.reduced += [*sorted(self._arrived), module_name]
        self._arrived.clear()

    def digest(self) -> bytes:
        return digest(self.reduced)

    def require_same(self, group: Group, digests: list[bytes], step: int) -> None:
        """Raise if the ranks' digests differ, and otherwise begin a new list. All of them call it."""
        reduced, self.reduced = self.reduced, []
        if (other := next((at for at, own in enumerate(digests) if own != digests[0]), None)) is None:
            return
        by_rank = group.all_gather(reduced)
        name = min(
            set(by_rank[0]) ^ set(by_rank[other]), key=lambda name: (-name.count("."), name), default=""
        )
        raise PacelineError(
            f"In step {step}, ranks {group.global_ranks[0]} and {group.global_ranks[other]} differ in their "
            f"gradients for {name or 'the model'}, which FSDP would mix up. {SAME_PASSES} Use every "
            "parameter on each of them, if need be times 0."
        )

    def close(self) -> None:
        for handle in self._handles.values():
            handle.remove()

    @disable_dynamo
    def _watch(self, prefix: str, module: nn.Module, inputs: Any) -> None:
        """Hook the parameters that FSDP has just gathered. It keeps those objects, and frees their memory."""
        for name, parameter in () if reduces_unused_parameters(module) else module.named_parameters(prefix):
            if parameter.requires_grad and not is_sharded(parameter) and id(parameter) not in self._handles:
                note = partial(self._note_gradient, name)
                self._handles[id(parameter)] = parameter.register_post_accumulate_grad_hook(note)

    def _note_gradient(self, name: str, parameter: Tensor) -> None:
        self._arrived.add(name)
