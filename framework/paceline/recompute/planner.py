"""Searches for the values to keep, so that a pass meets a target peak in the least extra time.

Cuts through the forward pass and a mixed-integer program give the starts. Greedy moves and simulated
annealing improve them. Whatever proposes a choice, only the simulator's result for it counts.
"""

import bisect
import heapq
import itertools
import math
import random
from collections.abc import Iterator

import numpy as np

from paceline.recompute.simulator import PlanOutcome, Simulator
from paceline.recompute.trace import PassTrace
from paceline.records.memory import Choice, SavedPlan, Tradeoff

# Effort is counted in simulated values and events, so that a search gives the same answer on any machine.
# A million take about a third of a second.
_EFFORT_TO_DESCEND, _EFFORT_TO_POLISH, _EFFORT_FOR_A_CURVE = 2_500_000, 4_000_000, 1_500_000
_MOVES_FOR_A_CHOICE, _COOL, _HOT = 30, 0.004, 0.02
# Each round of the descent aims at a share of the lowest peak so far, at a temperature.
_DESCENT = ((0.9, _COOL), (0.95, _COOL), (0.98, _HOT), (0.99, _HOT))
_SOLVER_S, _SOLVER_S_FOR_A_CHOICE = 2.0, 0.015
_SEGMENT_COUNTS = (2, 3, 4, 6, 8, 11, 15, 20, 27, 36, 48, 64, 96)
_CURVE_POINTS = 8


class Planner:
    """Searches the choices for one trace, and remembers the Pareto front of peak and time.

    `plain` is the outcome with nothing dropped.
    """

    def __init__(self, trace: PassTrace) -> None:
        self.trace = trace
        self.simulator = simulator = Simulator(trace)
        self._effort_of_a_run = 100 + len(simulator.counted) + len(simulator.events)
        self._effort = 0
        # The outcomes that no other beats in both peak and time, from the lowest peak up.
        self._front: list[PlanOutcome] = []
        self.plain = self._run(simulator.saved)
        for kept in _segmentations(simulator):
            self._run(kept)
        self._has_descended = False

    @property
    def lowest_so_far(self) -> PlanOutcome:
        """The outcome with the lowest peak yet seen. Unlike `lowest`, it starts no search."""
        return self._front[0]

    def can_meet(self, target_bytes: int) -> bool:
        """Return whether any choice meets the target, searching only if none that is known does."""
        return self._front[0].peak_bytes <= target_bytes or self.lowest().peak_bytes <= target_bytes

    def lowest(self) -> PlanOutcome:
        """Search for the outcome with the lowest peak.

        The search does not depend on the budget, so the figure in a refusal is one that the next run finds
        too.
        """
        if not self._has_descended:
            self._has_descended, end = True, self._effort + _EFFORT_TO_DESCEND
            floor_bytes = max(self.trace.floor)
            for share, temperature in _DESCENT:
                if self._front[0].peak_bytes > 1.003 * floor_bytes:
                    target_bytes = max(floor_bytes, share * self._front[0].peak_bytes)
                    start = self._drop_greedily(self._front[0], target_bytes, end)
                    self._anneal(
                        start,
                        target_bytes,
                        self._effort + (end - self._effort) // 2,
                        temperature,
                        is_descent=True,
                    )
        return self._front[0]

    def cheapest(self, target_bytes: int) -> PlanOutcome | None:
        """Search for the quickest outcome that meets the target. Return None if none is found."""
        if self.plain.peak_bytes <= target_bytes:
            return self.plain
        from paceline.recompute import milp

        limit_s = min(_SOLVER_S, _SOLVER_S_FOR_A_CHOICE * len(self.simulator.choices))
        solved = milp.solve(self.simulator, target_bytes, limit_s) if self.can_meet(target_bytes) else None
        starts = [*([] if solved is None else [self._run(solved)]), self._best(target_bytes), self.plain]
        end = self._effort + _EFFORT_TO_POLISH
        for start in starts:
            self._keep_greedily(self._drop_greedily(start, target_bytes, end), target_bytes, end)
        self._anneal(self._best(target_bytes), target_bytes, end, _COOL, is_descent=False)
        best = self._best(target_bytes)
        return best if best.peak_bytes <= target_bytes else None

    def curve(self) -> list[Tradeoff]:
        """Return trade-offs from plain training down to the lowest peak. Each gets a short search."""
        targets = np.linspace(self.plain.peak_bytes, self.lowest().peak_bytes, _CURVE_POINTS)[1:-1].tolist()
        outcome = self.plain
        for target_bytes in targets:
            end = self._effort + _EFFORT_FOR_A_CURVE // len(targets)
            outcome = self._drop_greedily(outcome, target_bytes, end)
            self._keep_greedily(self._best(target_bytes), target_bytes, end)
        points = [self.plain, *map(self._best, targets), self._front[0]]
        return sorted({self.tradeoff(each) for each in points}, reverse=True)

    def tradeoff(self, outcome: PlanOutcome) -> Tradeoff:
        """Return an outcome's peak, and its extra FLOPs and time as shares of the pass's."""
        flops, time = outcome.flops / (self.trace.flops or 1), outcome.time / (self.trace.time or 1)
        return Tradeoff(outcome.peak_bytes, round(flops, 5), round(time, 5))

    def plan(self, outcome: PlanOutcome) -> SavedPlan:
        """Turn an outcome into the plan that an executor follows and budget.json holds."""
        trace, chosen = self.trace, self.tradeoff(outcome)
        unbeaten = [each for each in self.curve() if each[0] < chosen[0] or each[2] < chosen[2]]
        sizes, makers = self.simulator.sizes, self.simulator.makers
        return SavedPlan(
            Choice(trace.site, trace.examples, chosen, sorted({chosen, *unbeaten}, reverse=True)),
            trace.start,
            ops=[(op.name, sum(sizes[each] for each in op.outputs if each >= 0)) for op in trace.ops],
            forward_ops=trace.forward_ops,
            dropped=[
                (makers[each], trace.ops[makers[each]].outputs.index(each))
                for each in sorted(outcome.dropped)
            ],
            distrusted=[number for number, op in enumerate(trace.ops) if not op.is_trusted],
        )

    def simulate_plan(self, plan: SavedPlan) -> PlanOutcome | None:
        """Return the outcome here of another trace's plan, or None if that plan is for other ops."""
        ops = self.trace.ops
        if [name for name, _ in plan.ops] != [op.name for op in ops]:
            return None
        dropped = {
            ops[op].outputs[position] for op, position in plan.dropped if position < len(ops[op].outputs)
        }
        return self._run(frozenset(self.simulator.choices) - dropped)

    def _run(self, kept: frozenset[int]) -> PlanOutcome:
        """Simulate a choice, count the effort, and update the Pareto front."""
        outcome, front = self.simulator.run(kept), self._front
        self._effort += self._effort_of_a_run
        place = bisect.bisect_right(front, outcome.peak_bytes, key=lambda each: each.peak_bytes)
        if place == 0 or outcome.time < front[place - 1].time:
            lower = [each for each in front[:place] if each.peak_bytes < outcome.peak_bytes]
            front[:] = [*lower, outcome, *(each for each in front[place:] if each.time < outcome.time)]
        return outcome

    def _best(self, target_bytes: float) -> PlanOutcome:
        """Return the quickest known outcome that meets the target, or else the lowest."""
        place = bisect.bisect_right(self._front, target_bytes, key=lambda each: each.peak_bytes)
        return self._front[max(0, place - 1)]

    def _drop_greedily(self, outcome: PlanOutcome, target_bytes: float, end: int) -> PlanOutcome:
        """Drop values until the target is met: first those that remove the most excess for their time."""
        sizes, ops, makers = self.simulator.sizes, self.trace.ops, self.simulator.makers
        excess = outcome.excess(target_bytes)
        # A gain only falls as others are taken, so an older figure is a bound, and most need no second try.
        span = int(np.count_nonzero(outcome.profile > target_bytes))
        queue = [(-span * sizes[each] / (ops[makers[each]].time + 1), each) for each in sorted(outcome.kept)]
        heapq.heapify(queue)
        while excess and queue and self._effort < end:
            value = heapq.heappop(queue)[1]
            tried = self._run(outcome.kept - {value})
            if (left := tried.excess(target_bytes)) < excess:
                gain = (excess - left) / max(tried.time - outcome.time, 1)
                if not queue or gain >= -0.9 * queue[0][0]:
                    outcome, excess = tried, left
                else:
                    heapq.heappush(queue, (-gain, value))
        return outcome

    def _keep_greedily(self, outcome: PlanOutcome, target_bytes: float, end: int) -> PlanOutcome:
        """Keep more values while they fit: first those that save the most time for their size."""
        sizes, excess = self.simulator.sizes, outcome.excess(target_bytes)
        open_choices = set(self.simulator.choices).intersection(outcome.dropped)
        queue = [(-math.inf, each) for each in sorted(open_choices)]
        while queue and self._effort < end:
            value = heapq.heappop(queue)[1]
            tried = self._run(outcome.kept | {value})
            if tried.time < outcome.time and tried.excess(target_bytes) <= excess:
                gain = (outcome.time - tried.time) / max(sizes[value], 1)
                if not queue or gain >= -0.9 * queue[0][0]:
                    outcome = tried
                else:
                    heapq.heappush(queue, (-gain, value))
        return outcome

    def _anneal(
        self, outcome: PlanOutcome, target_bytes: float, end: int, temperature: float, is_descent: bool
    ) -> None:
        """Search by simulated annealing, until the effort reaches `end`.

        A move flips a value, or swaps a kept one for another. A descent gives little weight to time, and
        stops once it meets the target.
        """
        choices, effort = self.simulator.choices, max(1, end - self._effort)
        scale, rng = max(outcome.time, 1) * (100 if is_descent else 1), random.Random(len(self._front))

        def energy(each: PlanOutcome) -> float:
            excess = each.excess(target_bytes) / target_bytes
            return each.time / scale + 0.3 * excess + 0.002 * (excess > 0)

        current = energy(outcome)
        for _ in range(_MOVES_FOR_A_CHOICE * max(len(choices), 20) if choices else 0):
            if self._effort >= end or (is_descent and outcome.peak_bytes <= target_bytes):
                return
            kept = [index for index, each in enumerate(choices) if each in outcome.kept]
            index, draw = rng.choice(kept or [0]), rng.random()
            nearby = choices[min(max(index + rng.randint(-6, 6), 0), len(choices) - 1)]
            flipped = {
                nearby if draw < 0.45 else rng.choice(choices),
                *([choices[index]] if draw < 0.75 else []),
            }
            tried = self._run(outcome.kept ^ flipped)
            allowed = temperature * max(0, end - self._effort) / effort * rng.expovariate(1)
            if (new := energy(tried)) <= current + allowed:
                outcome, current = tried, new


def _segmentations(simulator: Simulator) -> Iterator[frozenset[int]]:
    """Yield choices that keep only what crosses a few cuts through the forward pass, at narrow places."""
    ops, sizes, makers = range(len(simulator.inputs)), simulator.sizes, simulator.makers
    last_read = {each: op for op in ops for each in simulator.inputs[op] if each not in simulator.fixed}
    choices, crossing = set(simulator.choices), np.zeros(len(ops))
    for value, op in last_read.items():
        crossing[makers[value] : op] += sizes[value] if value in choices else math.inf
    saved = (sum(sizes[each] for each in simulator.outputs[op] if each in simulator.saved) for op in ops)
    behind = list(itertools.accumulate(saved))
    yield frozenset()
    for count in _SEGMENT_COUNTS if simulator.saved else ():
        cuts, stride = [-1], behind[-1] / count
        while (start_bytes := behind[cuts[-1]] if cuts[-1] >= 0 else 0) + stride < behind[-1]:
            first = max(cuts[-1] + 1, bisect.bisect(behind, start_bytes + 0.4 * stride))
            last = max(first, bisect.bisect(behind, start_bytes + stride) - 1)
            cuts.append(last - int(np.argmin(crossing[first : last + 1][::-1])))
        yield frozenset(
            value
            for value, op in last_read.items()
            if value in choices and bisect.bisect_left(cuts, makers[value]) < bisect.bisect_left(cuts, op)
        )
