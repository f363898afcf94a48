"""The strategy of `sync.island_size`: gradients are averaged inside each island, and a rule runs between."""

import contextlib
import statistics
from collections.abc import Collection, Iterator
from typing import Any

from paceline.state import State
from paceline.sync.context import ReplicaStatus, SyncContext
from paceline.sync.coordinator import CheckIn, Op
from paceline.sync.resharding import IslandSteps, SavedReplicas
from paceline.sync.strategies.base import Strategy
from paceline.sync.strategies.gradient import GradientStrategy


class IslandStrategy(Strategy):
    """Makes each island look like one rank to the strategy `between` them.

    Each of the island's ranks carries a slice of the model, so all must hold the same weights first. Under
    FSDP there is no strategy `inside`: torch averages the gradients, and the slices are its shards.
    """

    _steps: IslandSteps

    def __init__(self, island: SyncContext, inside: GradientStrategy | None, between: Strategy) -> None:
        super().__init__(island)
        self.inside, self._between = inside, between
        self._both = [inside, between] if inside else [between]
        self._count_from([0] * self._world.group.size)

    def start(self) -> None:
        self._between.start()

    def take_over(self, steps: list[int]) -> None:
        self._count_from(steps)
        self._between.take_over(self._steps.of_islands)

    def remembers_weights(self) -> bool:
        return self._between.remembers_weights()

    def restart(self, names: Collection[str]) -> None:
        self._between.restart(names)

    def accept_load(self) -> bool:
        return self._between.accept_load()

    def check_for_load(self) -> None:
        self._between.check_for_load()

    def begin_epoch(self) -> None:
        for each in self._both:
            each.begin_epoch()

    def end_step(self) -> None:
        for each in self._both:
            each.end_step()

    def advance(self) -> bool:
        if self.inside and self._between.owes_merge():
            self.sync(self.inside.check_in(Op.MERGE, None))
        return self._between.advance()

    def sync(self, check_in: CheckIn) -> None:
        if check_in.op == Op.MERGE:
            assert self.inside is not None
            self.inside.align()
            self._between.merge()
        else:
            self._align(check_in)
            self._between.sync(self._by_island(check_in))
            self._steps = self._steps.after(check_in.steps)

    def end_epoch(self) -> None:
        for each in self._both:
            each.end_epoch()
        if self._clock.global_step > self._rule.warmup_steps:
            # The island has made the steps of its longest stream, which another rank may have next time.
            world, mates = self._world, self._group.global_ranks
            steps, work = zip(*world.group.all_gather((self._clock.steps, world.counters.work)), strict=True)
            self._steps, world.counters.work = self._steps.after(steps), max(work[rank] for rank in mates)

    def finish(self, check_in: CheckIn) -> None:
        self._align(check_in)
        self._between.finish(self._by_island(check_in))
        self._steps = self._steps.after(check_in.steps)

    @contextlib.contextmanager
    def consensus(self, check_in: CheckIn) -> Iterator[None]:
        with self._between.consensus(self._by_island(check_in)):
            yield

    def require_finite_weights(self) -> None:
        self._between.require_finite_weights()

    def wait(self) -> None:
        self._between.wait()

    def close(self) -> None:
        for each in self._both:
            each.close()

    def held(self) -> dict[str, int]:
        return self._between.held()

    def state_dict(self) -> dict[str, Any]:
        own = {"island_steps": tuple(self._steps), "inside": self.inside and self.inside.state_dict()}
        return self._between.state_dict() | own

    def load_state_dict(self, state: State) -> None:
        self._between.load_state_dict(state)
        if state["is_same_layout"]:
            self._steps = IslandSteps(*state["island_steps"])
            if self.inside:
                self.inside.load_state_dict(state["inside"])

    def reshard(self, saved: SavedReplicas) -> None:
        self._between.reshard(saved)
        self._count_from([self._clock.steps] * self._world.group.size)

    def _count_from(self, steps: list[int]) -> None:
        self._steps = IslandSteps([max(own) for own in self._in_islands(steps)], steps)

    def _align(self, check_in: CheckIn) -> None:
        if self.inside:
            steps = [check_in.steps[rank] for rank in self._group.global_ranks]
            self.inside.align(steps, is_routine=check_in.op == Op.PERIODIC_SYNC)

    def _by_island(self, check_in: CheckIn) -> CheckIn:
        """Return the check-in with one status for each island."""
        statuses, steps = [], self._steps.after(check_in.steps).of_islands
        for at, members in enumerate(self._in_islands(check_in.statuses)):
            leader = max(members, key=lambda status: status.global_step)
            own = [ReplicaStatus._make(status.value) for status in members]
            work, weight = max(each.work for each in own), statistics.fmean(each.step_weight for each in own)
            value = tuple(ReplicaStatus._make(leader.value)._replace(work=work, step_weight=weight))
            statuses.append(leader._replace(steps=steps[at], value=value))
        return CheckIn(check_in.op, statuses, check_in.statuses)

    def _in_islands(self, by_rank: list[Any]) -> list[list[Any]]:
        size = self._group.size
        return [by_rank[first : first + size] for first in range(0, len(by_rank), size)]
