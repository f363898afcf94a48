"""The strategies, each of which decides when and how replicas are synced, and the choice among them."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

from paceline.distributed.group import Group
from paceline.sync.context import SyncContext
from paceline.sync.executor import transferring
from paceline.sync.levels import Levels
from paceline.sync.rules import never_syncs, sends_gradients, sums_gradients
from paceline.sync.strategies.base import NoSyncStrategy, Strategy
from paceline.sync.strategies.fsdp import FsdpStrategy
from paceline.sync.strategies.gradient import GradientStrategy
from paceline.sync.strategies.islands import IslandStrategy
from paceline.sync.strategies.parameter_server import ParameterServerStrategy
from paceline.sync.strategies.periodic import PeriodicStrategy
from paceline.sync.strategies.streaming import StreamingStrategy


class Strategies(NamedTuple):
    """Holds a run's strategies. `lockstep` is in charge until the global step `handover`, then `outer`."""

    lockstep: Strategy | None
    outer: Strategy | None
    handover: float
    # Which of them averages gradients before the handover, after it, and in steady steps.
    early_gradients: GradientStrategy | None = None
    late_gradients: GradientStrategy | None = None
    steady_gradients: GradientStrategy | None = None

    def at(self, global_step: int) -> Strategy:
        strategy = self.lockstep if self.lockstep and global_step < self.handover else self.outer
        assert strategy is not None
        return strategy

    def each(self) -> list[Strategy]:
        return [strategy for strategy in (self.lockstep, self.outer) if strategy]

    def wait(self) -> None:
        """Wait for every strategy's transfers. A rank that is idle since the warm-up joins later ones."""
        for strategy in self.each():
            strategy.wait()

    def transferring(self, group: Group) -> AbstractContextManager[None]:
        """Return the context for any use of the transport, once that is free."""
        self.wait()
        return transferring(group.worker)


def choose_strategies(levels: Levels, schedulers: Sequence[Any]) -> Strategies:
    """Make the strategies that the rule asks for. No other code chooses a strategy."""
    world, inside, between = levels
    rule, has_fsdp = world.rule, world.replica.is_sharded
    outer, late = None if sends_gradients(rule) else _strategy_of_rule(between), None
    if outer and inside:
        late = None if has_fsdp else GradientStrategy(inside, schedulers)
        outer = IslandStrategy(inside, late, outer)
    handover = rule.warmup_steps if outer else math.inf
    if not handover:
        return Strategies(None, outer, 0, None, late, late)
    if has_fsdp:
        return Strategies(FsdpStrategy(world, outer), outer, handover)
    if inside and not outer and between.group.size == 1:
        world = replace(inside, counters=world.counters, metrics=world.metrics)
    early = GradientStrategy(world, schedulers, sums_gradients(rule), outer)
    steady = early if world.steady is world.coordinator.steady else late
    return Strategies(early, outer, handover, early, late, steady)


def _strategy_of_rule(context: SyncContext) -> Strategy:
    rule = context.rule
    if never_syncs(rule):
        return NoSyncStrategy(context)
    if rule.asynchronous:
        return ParameterServerStrategy(context)
    return StreamingStrategy(context) if rule.overlap_steps else PeriodicStrategy(context)
