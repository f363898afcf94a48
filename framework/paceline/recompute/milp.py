"""Proposes the values to keep, from a mixed-integer program that HiGHS solves.

Backward is cut into stages, one for each autograd node that unpacks values. `keep[v]` says whether a value is
kept, and `done[op, stage]` whether an op has been replayed by that stage. The program leaves out what a
replay holds briefly, so its answer is only a start for the planner's search.
"""

import highspy
import numpy as np

from paceline.recompute.simulator import Simulator
from paceline.recompute.trace import RELEASED, UNPACKED

# An op is replayed at most this many stages before it has to be.
_WINDOW = 24
_MAX_VARIABLES = 30_000
_FORWARD_ROWS = 12
_GAP = 0.02

# A linear expression, as a weight for each column.
Terms = dict[int, float]


def solve(simulator: Simulator, target_bytes: int, limit_s: float) -> frozenset[int] | None:
    """Return the values to keep, or None if the program is too large or HiGHS finds nothing in `limit_s`."""
    if len(simulator.trace.ops) * _WINDOW > _MAX_VARIABLES or not simulator.choices:
        return None
    program = _Program(simulator, target_bytes)
    program.require_inputs()
    program.bound_backward()
    program.bound_forward()
    return program.solve(limit_s)


class _Program:
    """Builds the program's columns and rows, and hands them to HiGHS."""

    def __init__(self, simulator: Simulator, target_bytes: int) -> None:
        self._simulator, self._target_bytes = simulator, target_bytes
        self._rows: list[tuple[Terms, float, float]] = []
        self._find_stages()
        self._keep = {value: column for column, value in enumerate(simulator.choices)}
        spans = [(op, last) for op, last in enumerate(self._deadlines) if last >= 0]
        pairs = [(op, stage) for op, last in spans for stage in range(max(0, last - _WINDOW), last + 1)]
        self._done = {pair: column for column, pair in enumerate(pairs, start=len(self._keep))}

    def _find_stages(self) -> None:
        """Find each stage's floor, the stages in which each value is in use, and each op's deadline."""
        simulator = self._simulator
        self._floors: list[float] = []
        self._first: dict[int, int] = {}
        self._last: dict[int, int] = {}
        is_unpacking = False
        for kind, value, _, next_bytes in simulator.events:
            if kind == UNPACKED:
                self._floors += [] if is_unpacking else [0.0]
                self._first.setdefault(value, len(self._floors) - 1)
            if kind in (UNPACKED, RELEASED):
                is_unpacking, self._last[value] = kind == UNPACKED, len(self._floors) - 1
            if is_unpacking:
                self._floors[-1] = max(self._floors[-1], next_bytes)
        # The last stage at which each op could be replayed, and at which each value could be read for that.
        self._deadlines = [-1] * len(simulator.inputs)
        self._read_until: dict[int, int] = {}
        for op in reversed(range(len(self._deadlines))):
            made = [each for each in simulator.outputs[op] if each not in simulator.fixed]
            needs = [stages.get(each, -1) for each in made for stages in (self._first, self._read_until)]
            self._deadlines[op] = deadline = max(needs, default=-1)
            for each in simulator.inputs[op]:
                self._read_until[each] = max(deadline, self._read_until.get(each, -1))

    def _is_made(self, value: int, stage: int) -> Terms:
        """Return terms that sum to 1 if the value has been recomputed by this stage."""
        op = self._simulator.makers[value]
        column = self._done.get((op, min(stage, self._deadlines[op])))
        return {} if column is None else {column: 1.0}

    def _is_there(self, value: int, stage: int) -> Terms:
        """Return terms that sum to at least 1 if the value is kept, or recomputed by this stage."""
        return self._is_made(value, stage) | ({self._keep[value]: 1.0} if value in self._keep else {})

    def require_inputs(self) -> None:
        """Add rows so that each replay finds its inputs, and each stage the values that it unpacks."""
        fixed = self._simulator.fixed
        for (op, stage), column in self._done.items():
            if (later := self._done.get((op, stage + 1))) is not None:
                self._rows.append(({later: 1.0, column: -1.0}, 0, np.inf))
            for value in set(self._simulator.inputs[op]) - fixed:
                self._rows.append((self._is_there(value, stage) | {column: -1.0}, 0, np.inf))
        for value, stage in self._first.items():
            if value not in fixed:
                self._rows.append((self._is_there(value, stage), 1, np.inf))

    def bound_backward(self) -> None:
        """Add a row for each stage that holds its memory under the target."""
        simulator = self._simulator
        for stage, floor_bytes in enumerate(self._floors):
            terms: Terms = {}
            for value in simulator.counted:
                size, first = simulator.sizes[value], self._first.get(value)
                if stage > self._last.get(value, self._read_until.get(value, -1) - 1):
                    continue
                if first is not None and (stage >= first or value in simulator.fixed):
                    floor_bytes += size
                elif value in self._keep:
                    terms[self._keep[value]] = size
                    for column in self._is_made(value, stage) if first is not None else ():
                        terms[column] = max(size, terms.get(column, 0))
            self._bound(terms, floor_bytes)

    def bound_forward(self) -> None:
        """Add rows that hold the forward pass's highest moments under the target."""
        simulator = self._simulator
        plain = simulator.run(simulator.saved).profile[: len(simulator.forward_floor)]
        for moment in np.argsort(-plain)[:_FORWARD_ROWS]:
            dead = [value for value in simulator.counted if simulator.deaths[value] <= moment]
            fixed_bytes = sum(
                simulator.sizes[each] for each in simulator.fixed.intersection(dead, self._first)
            )
            terms: Terms = {self._keep[each]: simulator.sizes[each] for each in dead if each in self._keep}
            self._bound(terms, simulator.forward_floor[moment] + fixed_bytes)

    def _bound(self, terms: Terms, floor_bytes: float) -> None:
        scaled = {column: size / self._target_bytes for column, size in terms.items()}
        self._rows.append((scaled, -np.inf, 1 - floor_bytes / self._target_bytes))

    def solve(self, limit_s: float) -> frozenset[int] | None:
        """Minimise the time of the replays, and return the kept values or None."""
        trace, choices, count = self._simulator.trace, len(self._keep), len(self._keep) + len(self._done)
        costs = np.zeros(count)
        for op, deadline in enumerate(self._deadlines):
            if deadline >= 0:
                costs[self._done[op, deadline]] = 100 * trace.ops[op].time / trace.time
        terms, lower, upper = zip(*self._rows, strict=True)
        starts = np.cumsum([0, *map(len, terms)], dtype=np.int32)
        columns = np.array([column for row in terms for column in row], dtype=np.int32)
        weights = np.array([weight for row in terms for weight in row.values()], dtype=float)
        highs = highspy.Highs()  # type: ignore[no-untyped-call]
        for name, value in {
            "output_flag": False,
            "threads": 1,
            "time_limit": limit_s,
            "mip_rel_gap": _GAP,
        }.items():
            highs.setOptionValue(name, value)
        highs.addVars(count, np.zeros(count), np.ones(count))
        highs.changeColsCost(count, np.arange(count, dtype=np.int32), costs)
        highs.changeColsIntegrality(
            choices, np.arange(choices, dtype=np.int32), np.ones(choices, dtype=np.uint8)
        )
        highs.addRows(
            len(terms),
            np.array(lower, float),
            np.array(upper, float),
            len(columns),
            starts[:-1],
            columns,
            weights,
        )
        highs.run()
        if not (solution := highs.getSolution()).value_valid:
            return None
        chosen = solution.col_value
        return frozenset(value for value, column in self._keep.items() if chosen[column] > 0.5)
