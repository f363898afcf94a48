"""What a sync does to the model, once the ranks have met."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor

from paceline.distributed.world import World
from paceline.sync import rules
from paceline.sync.borrowing import Lender
from paceline.sync.compression import Compressor
from paceline.sync.finite import FiniteCheck, blame, name_holding, not_finite, oddness
from paceline.sync.layout import Chunk, largest_magnitudes
from paceline.sync.replica import Replica
from paceline.sync.rule import SyncRule
from paceline.sync.shards import Portion, Shards, apply
from paceline.sync.transports.base import NotFinite, Plan, Transport
from paceline.sync.transports.staged import StagedTransport
from paceline.tensors import in_memory_order

# For each fragment, the ranks' weights in its mean. With None the rule leaves that fragment out.
Shares = Sequence[Sequence[float] | None]

# The temporaries, in slices, that a user's `update` is allowed for. The built-in rules have none.
_OWN_RULES_SLICES = 4


class Mixer:
    """`weights` are the ranks' shares of a mean, and `steps` their iterations, for error messages."""

    def __init__(
        self,
        rule: SyncRule,
        world: World,
        replica: Replica,
        transport: Transport,
        compressor: Compressor | None,
        shards: Shards,
        check: FiniteCheck,
        lender: Lender,
    ) -> None:
        self._compressor, self._is_plain = compressor, type(rule).update is SyncRule.update
        self._rule, self._replica, self._transport, self._shards = rule, replica, transport, shards
        self._world, self._check, self._lender = world, check, lender
        # A transport on the host checks values as it sums them. On a GPU, `look_at` queues the check.
        self._checks_in_transfer = rule.check_finite and transport.device.type == "cpu"
        self._plans: dict[str, Plan] = {}
        self._planned_version = -1
        self._at_attach: dict[str, int] = {}

    def remember_buffers(self) -> None:
        """Infinity is at home in some buffers, such as an attention mask, and NaN in a few."""
        for views in _by_device(self._replica.averaged) if self._rule.check_finite else ():
            magnitudes = largest_magnitudes(list(views.values())).tolist()
            self._at_attach.update(zip(views, map(oddness, magnitudes), strict=True))

    def copy_from(self, source: int, tensors: Sequence[Tensor]) -> None:
        self._transport.broadcast(self._transport.plan(tensors), source)

    def average(
        self, weights: Sequence[float], steps: Sequence[int], may_drop_gradients: bool = False
    ) -> None:
        plan = self._plan("trained")
        self.look_at(plan.views, steps)
        staged = [] if self._transport.is_local else [plan.dense_and_rest[1]]
        with naming(self._replica.trained, steps), self._borrowing(staged, False, may_drop_gradients):
            self._transport.mix(plan, weights, check_finite=self._checks_in_transfer)

    def apply_rule(
        self,
        weights: Sequence[float],
        shares: Shares,
        steps: Sequence[int],
        ranks: int | None = None,
        may_drop_gradients: bool = False,
    ) -> None:
        """With `ranks`, the present ranks hold the mean of that many, and the rule takes it as theirs."""
        rule, transport, shards = self._rule, self._transport, self._shards
        pull, check = rule.pull(ranks or transport.ranks), self._checks_in_transfer
        if self._is_plain and pull == 1.0 and not shards.is_needed:
            self.average(self._counted(weights), steps, may_drop_gradients)
            return
        whole = self._plan("trained")
        self.look_at(whole.views, steps)
        with naming(self._replica.trained, steps), self._borrowing([whole], True, may_drop_gradients):
            if not shards.is_needed:
                update = None if self._is_plain else partial(self._update, ranks)
                transport.mix(whole, self._counted(weights), update, pull, check)
                return
            shards.follow()
            for fragment, own in enumerate(shares):
                for portion in shards.portions(fragment, ranks):
                    if own is not None:
                        self.mix_portion(portion, own, pull, check)
                    elif "centre" not in rule.state:
                        transport.mix(portion.plan, weights, check_finite=check)
        self.admit_newcomers(weights, steps)

    def mix_portion(
        self, portion: Portion, weights: Sequence[float], pull: float = 1.0, check_finite: bool = False
    ) -> None:
        plan, weights = portion.plan, self._counted(weights)
        if self._compressor:
            update = None if self._is_plain else portion.update
            self._compressor.mix(plan, weights, update, pull, check_finite, portion.bases)
        else:
            self._transport.mix(plan, weights, portion.update, pull, check_finite)

    def admit_newcomers(self, weights: Sequence[float], steps: Sequence[int]) -> None:
        """Parameters that were unfrozen since the last sync get state once the ranks agree on them."""
        if newcomers := self._shards.follow():
            self.look_at((plan := self._transport.plan(newcomers)).views, steps)
            with naming(self._replica.trained, steps):
                self._transport.mix(plan, weights, check_finite=self._checks_in_transfer)
            self._shards.admit()

    def average_newcomers(self, weights: Sequence[float]) -> None:
        """Parameters that were unfrozen since the last sync have no centre yet."""
        self._transport.mix(self._transport.plan(self._shards.follow()), weights)

    def adopt_centre(self) -> None:
        with self._borrowing([self._plan("trained")], False, may_drop_gradients=False):
            for portion in self._shards.all_portions():
                self._transport.mix(portion.plan, self._transport.only(0), partial(_look_up, portion.centre))

    def require_finite(self, steps: Sequence[int]) -> None:
        """Check this rank's own weights now, which waits for a GPU."""
        if self._rule.check_finite:
            with naming(self._replica.trained, steps):
                self._transport.require_finite(self._plan("trained").views)

    def check_weights(self, steps: Sequence[int]) -> None:
        """Check this rank's own weights without waiting for a GPU."""
        if self._checks_in_transfer:
            self.require_finite(steps)
        self.look_at(self._plan("trained").views, steps)

    def check_snapshot(self, steps: Sequence[int], pieces: list[Tensor], copies: list[Tensor]) -> None:
        """Check the copies of these parts of the weights, without waiting for a GPU."""
        trained, rank = self._replica.trained, self._transport.rank
        if not self._checks_in_transfer:
            self._check.look_at(copies, lambda index: name_holding(trained, pieces[index]), steps[rank])
        elif not all(verdicts := largest_magnitudes(copies).isfinite().tolist()):
            raise blame(trained, steps, NotFinite(rank, pieces[verdicts.index(False)]))

    def look_at(self, views: list[Tensor], steps: Sequence[int]) -> None:
        """On a GPU, queue the check of these parts of the weights."""
        if self._rule.check_finite and not self._checks_in_transfer:
            trained, step = self._replica.trained, steps[self._transport.rank]
            self._check.look_at(views, lambda index: name_holding(trained, views[index]), step)

    def average_buffers(self, weights: Sequence[float], steps: Sequence[int]) -> None:
        """Integer buffers, such as BatchNorm's counter, come whole from the rank that did the most."""
        for views in _by_device(self._replica.averaged) if self._rule.check_finite else ():
            self._check_buffers(views, steps[self._transport.rank])
        self._transport.mix(self._plan("averaged"), weights)
        self._transport.broadcast(self._plan("copied"), source=list(weights).index(max(weights)))

    def _check_buffers(self, views: dict[str, Tensor], step: int) -> None:
        names, tensors = list(views), list(views.values())
        usual = [self._at_attach.get(name, 1) for name in names]
        if tensors[0].is_cuda and not self._checks_in_transfer:
            self._check.look_at(tensors, names.__getitem__, step, usual)
            return
        for name, magnitude, most in zip(names, largest_magnitudes(tensors).tolist(), usual, strict=True):
            if oddness(magnitude) > most:
                raise not_finite(name, self._transport.rank, step)

    @contextlib.contextmanager
    def _borrowing(self, plans: list[Plan], applies_rule: bool, may_drop_gradients: bool) -> Iterator[None]:
        """Give a GPU's transport the largest staging for these plans that every rank can spare."""
        transport = self._transport
        if not isinstance(transport, StagedTransport) or transport.device.type != "cuda":
            yield
            return
        overhead = self._overhead(plans) if applies_rule else 0.0
        buffer = self._lender.lend(sum(plan.staged_bytes for plan in plans), overhead, may_drop_gradients)
        own = (0 if buffer is None else len(buffer), self._check.has_fault())
        sizes, faults = zip(*self._world.gather(own), strict=True)
        if any(faults):
            self._check.require()
        with transport.staging_in(buffer[: min(sizes)] if buffer is not None and min(sizes) else None):
            yield

    def _overhead(self, plans: list[Plan]) -> float:
        """What the rule and the codec allocate for a chunk, as a multiple of the staging."""
        rule, ranks = self._rule, self._transport.ranks
        slices: float = (
            0 if type(rule).update.__module__ in (SyncRule.__module__, rules.__name__) else _OWN_RULES_SLICES
        )
        if any(group.dtype != group.summed_as for plan in plans for group in plan.groups):
            # State is widened. A chunk that is staged twice fills only two thirds of the staging.
            slices += len(rule.state) * (1 if self._compressor else 2 / 3)
        overhead = (slices + rule.offload) / ranks
        if self._compressor:
            # Two coded chunks stay. Scales, or an offloaded base, take turns with the temporaries above.
            overhead = max(overhead, 1 if rule.offload else 0.1) + 2 * self._compressor.wire_share()
        return overhead

    def _counted(self, weights: Sequence[float]) -> Sequence[float]:
        return weights if self._rule.weighs_work() else [1.0] * len(weights)

    def _update(self, ranks: int | None, chunk: Chunk, mean: Tensor) -> Tensor:
        return apply(self._rule, mean, {}, ranks or self._transport.ranks)

    def _plan(self, group: str) -> Plan:
        if self._planned_version != self._replica.version:
            self._plans, self._planned_version = {}, self._replica.version
        if group not in self._plans:
            tensors = list(getattr(self._replica, group).values())
            self._plans[group] = self._transport.plan(tensors, exact=group == "averaged")
        return self._plans[group]


@contextlib.contextmanager
def naming(tensors: dict[str, Tensor], steps: Sequence[int]) -> Iterator[None]:
    try:
        yield
    except NotFinite as fault:
        raise blame(tensors, steps, fault) from None


def _look_up(centre: list[Tensor], chunk: Chunk, mean: Tensor) -> Tensor:
    return centre[chunk.group][chunk.start : chunk.start + len(mean)]


def _by_device(tensors: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Buffers may stay on the host when the model is on a GPU."""
    views: dict[object, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        views.setdefault(tensor.device, {})[name] = in_memory_order(tensor)
    return list(views.values())
