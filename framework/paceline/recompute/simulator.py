"""Predicts a traced pass's memory and replay time, for any choice of values to keep.

It counts uses as `ValueTable` does, so a change to one needs the same change to the other.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.recompute.trace import RELEASED, SAVED, UNPACKED, PassTrace

_DIED = 3
# The smallest values, up to this share of the saved bytes, are always kept, which makes `run` much quicker.
_NEGLIGIBLE = 0.002


class BackwardEvent(NamedTuple):
    """An event in backward: a value is unpacked, released by autograd, or let go of by the model."""

    kind: int
    value: int
    # The floor as it happens, and the highest from then until the next event, or 0 if no moment lies between.
    floor_bytes: float
    next_bytes: float


class PlanOutcome(NamedTuple):
    """The simulated result of one choice: the memory over time, and the time and FLOPs of the replays."""

    kept: frozenset[int]
    # The values that are in use and absent when backward begins.
    dropped: list[int]
    profile: NDArray[np.float64]
    peak_bytes: int
    time: float
    flops: float

    def excess(self, target_bytes: float) -> float:
        """Return the area above the target, which falls with each improvement even while the peak stays."""
        return (
            float(np.maximum(self.profile - target_bytes, 0).sum()) if self.peak_bytes > target_bytes else 0.0
        )


class Simulator:
    """Prepares one trace so that `run` can score thousands of choices quickly.

    `choices` are the values that a plan may keep or drop, and `saved` those of them that plain training
    keeps. `makers` gives each value's op, or -1.
    """

    def __init__(self, trace: PassTrace) -> None:
        self.trace = trace
        values, self._backward_start = trace.values, trace.forward_moments
        self.sizes = [value.nbytes for value in values]
        self.makers = [-1 if value.op is None else value.op for value in values]
        floor = np.array([*trace.floor, trace.floor[-1]], dtype=float)
        self.saves, unreleased = self._count_saves(floor)
        self.counted = counted = self._leave_out_negligible(floor)
        self.inputs = [[each for each in op.inputs if each in counted] for op in trace.ops]
        self.outputs = [[each for each in op.outputs if each in counted] for op in trace.ops]
        self._made_bytes = [sum(self.sizes[each] for each in op.outputs if each >= 0) for op in trace.ops]
        # What cannot be made again or outlasts the pass is always kept. What is overwritten never is.
        self.fixed = frozenset(each for each in counted if self.makers[each] < 0 or unreleased[each])
        self.outlasting_bytes = sum(self.sizes[each] for each in counted if unreleased[each])
        self.choices = [each for each in sorted(counted - self.fixed) if not values[each].is_overwritten]
        self.saved = frozenset(each for each in self.choices if self.saves[each])
        self._latest_first = sorted(counted, reverse=True)
        self.deaths = np.array([min(value.death or 0, self._backward_start) for value in values], dtype=int)
        self._charges = [
            size * (death < self._backward_start)
            for size, death in zip(self.sizes, self.deaths.tolist(), strict=True)
        ]
        self._weights = np.array(self.sizes, dtype=float)
        self.forward_floor = floor[: self._backward_start]
        self.events = self._events(floor)

    def run(self, kept: frozenset[int]) -> PlanOutcome:
        """Simulate the pass with the values in `kept` held, and the other choices recomputed on demand."""
        sizes, makers, inputs, outputs, ops = (
            self.sizes,
            self.makers,
            self.inputs,
            self.outputs,
            self.trace.ops,
        )
        uses, charges, fixed = self.saves.copy(), self._charges.copy(), self.fixed
        is_held, absent = [False] * len(sizes), [0] * len(ops)
        held, dropped = [], []
        for value in self._latest_first:
            if not uses[value]:
                continue
            if value in kept or value in fixed:
                is_held[value] = True
                held.append(value)
                continue
            dropped.append(value)
            absent[op := makers[value]] += 1
            if absent[op] == 1:
                for each in inputs[op]:
                    uses[each] += 1
        dying = np.bincount(self.deaths[held], self._weights[held], self._backward_start + 1)[
            : self._backward_start
        ]
        tape_only_bytes, time, flops, levels = float(dying.sum()), 0.0, 0.0, []

        def release(waiting: list[int]) -> None:
            nonlocal tape_only_bytes
            for each in waiting:
                uses[each] -= 1
                if uses[each]:
                    continue
                if is_held[each]:
                    is_held[each] = False
                    tape_only_bytes -= charges[each]
                else:
                    absent[op := makers[each]] -= 1
                    if not absent[op]:
                        waiting += inputs[op]

        for kind, value, floor_bytes, next_bytes in self.events:
            if kind == RELEASED:
                release([value])
            elif kind == _DIED:
                if is_held[value] and not charges[value]:
                    charges[value] = sizes[value]
                    tape_only_bytes += sizes[value]
            elif kind == UNPACKED and not is_held[value]:
                chain, missing, highest = set(), [value], 0.0
                for each in missing:
                    if not is_held[each] and (op := makers[each]) not in chain:
                        chain.add(op)
                        missing += inputs[op]
                for op in sorted(chain):
                    _, given, _, reads_target, _, op_flops, op_time, scratch_bytes = ops[op]
                    time, flops = time + op_time, flops + op_flops
                    is_in_place = reads_target and uses[given[0]] == 1 and charges[given[0]]
                    highest = max(
                        highest,
                        tape_only_bytes + scratch_bytes + (0 if is_in_place else self._made_bytes[op]),
                    )
                    for each in outputs[op]:
                        if uses[each] and not is_held[each]:
                            is_held[each], charges[each] = True, sizes[each]
                            tape_only_bytes += sizes[each]
                    release(inputs[op].copy())
                levels.append(highest + floor_bytes)
            if next_bytes:
                levels.append(tape_only_bytes + next_bytes)
        profile = np.concatenate([self.forward_floor + np.cumsum(dying), levels])
        return PlanOutcome(kept, dropped, profile, int(profile.max()), time, flops)

    def _count_saves(self, floor: NDArray[np.float64]) -> tuple[list[int], list[int]]:
        """Count the saves that last into backward, and those that outlast it. Add the others to `floor`."""
        values = self.trace.values
        saves, unreleased, in_backward = [0] * len(values), [0] * len(values), False
        for moment, kind, value in self.trace.events:
            in_backward |= kind == UNPACKED
            unreleased[value] += (kind == SAVED) - (kind == RELEASED)
            saves[value] += (kind == SAVED) - (kind == RELEASED and not in_backward)
            if not saves[value] and (death := values[value].death) is not None:
                floor[death:moment] += values[value].nbytes
        return saves, unreleased

    def _leave_out_negligible(self, floor: NDArray[np.float64]) -> set[int]:
        """Add the smallest values to `floor`, and return those that `run` has to count.

        A value that the model never lets go of is in the floor already.
        """
        values = self.trace.values
        allowance = _NEGLIGIBLE * sum(
            size for size, saves in zip(self.sizes, self.saves, strict=True) if saves
        )
        counted = {number for number, value in enumerate(values) if value.death is not None}
        for number in sorted(counted, key=self.sizes.__getitem__):
            value = values[number]
            if value.op is None or not value.is_overwritten:
                if (allowance := allowance - value.nbytes) < 0:
                    break
                counted.remove(number)
                floor[value.death :] += value.nbytes
        return counted

    def _events(self, floor: NDArray[np.float64]) -> list[BackwardEvent]:
        """Return backward's events for the counted values, in order."""
        trace, backward_start = self.trace, self._backward_start
        first = next(
            (index for index, event in enumerate(trace.events) if event[1] == UNPACKED), len(trace.events)
        )
        late = [
            (death, _DIED, each)
            for each in sorted(self.counted)
            if (death := trace.values[each].death or 0) >= backward_start
        ]
        own = [event for event in trace.events[first:] if event[1] != SAVED and event[2] in self.counted]
        # The first entry stands for the moments before any event.
        timed = [(backward_start, -1, -1), *sorted(late + own, key=lambda event: event[0])]
        ends = [*(moment for moment, _, _ in timed[1:]), len(floor)]
        return [
            BackwardEvent(kind, value, float(floor[moment]), float(floor[moment:end].max(initial=0)))
            for (moment, kind, value), end in zip(timed, ends, strict=True)
        ]
