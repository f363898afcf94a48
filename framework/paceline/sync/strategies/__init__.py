"""The strategies, each of which decides when and how replicas are synced, and the choice among them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from paceline.sync.context import SyncContext
from paceline.sync.rules import Gradient, NoSync
from paceline.sync.strategies.base import NoSyncStrategy, Strategy
from paceline.sync.strategies.gradient import GradientStrategy
from paceline.sync.strategies.parameter_server import ParameterServerStrategy
from paceline.sync.strategies.periodic import PeriodicStrategy
from paceline.sync.strategies.streaming import StreamingStrategy


class Strategies(NamedTuple):
    """`gradient` is in charge before the global step `handover`, and `outer` from then on."""

    gradient: GradientStrategy | None
    outer: Strategy | None
    handover: float

    def at(self, global_step: int) -> Strategy:
        strategy = self.gradient if self.gradient and global_step < self.handover else self.outer
        assert strategy is not None
        return strategy

    def each(self) -> list[Strategy]:
        return [strategy for strategy in (self.gradient, self.outer) if strategy]


def choose_strategies(context: SyncContext, schedulers: Sequence[Any]) -> Strategies:
    """Make the strategies that the context's rule asks for. No other code chooses a strategy."""
    rule = context.rule
    if isinstance(rule, Gradient):
        return Strategies(GradientStrategy(context, schedulers, sums=rule.reduce == "sum"), None, math.inf)
    if isinstance(rule, NoSync):
        return Strategies(None, NoSyncStrategy(context), 0)
    if rule.asynchronous:
        return Strategies(None, ParameterServerStrategy(context), 0)
    outer = StreamingStrategy(context) if rule.overlap_steps else PeriodicStrategy(context)
    warm_up = GradientStrategy(context, schedulers, successor=outer) if rule.warmup_steps else None
    return Strategies(warm_up, outer, rule.warmup_steps)
