"""Describes one pass as the planner sees it, and extrapolates it to other batch sizes.

This module does not import torch, so that commands can read a calibration without it.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from paceline.records.memory import Start

SAVED, UNPACKED, RELEASED = range(3)


class TracedOp(NamedTuple):
    """One op on the allow-list. Its inputs and outputs are indices into the trace's values."""

    name: str
    inputs: list[int]
    # By position, with -1 for an output that the tape does not follow.
    outputs: list[int]
    reads_target: bool
    is_trusted: bool
    flops: float
    time: float
    scratch_bytes: int


class TracedValue(NamedTuple):
    """One value of a pass. Holding it costs nothing until its `death`, when the model lets go of it."""

    nbytes: int
    op: int | None
    birth: int
    death: int | None
    is_overwritten: bool
    grows_with_batch: bool


@dataclass(frozen=True)
class PassTrace:
    """The ops, values and memory of one forward and backward pass.

    Time is counted in *moments*: one for each op of either pass, and one each time that backward unpacks a
    value. The *floor* is the memory that no plan can save.
    """

    site: str
    examples: int
    start: Start
    # The bytes that are live at each moment, without those that only the tape holds.
    floor: list[int]
    ops: list[TracedOp]
    values: list[TracedValue]
    # The next moment, what happened, and to which value.
    events: list[tuple[int, int, int]]
    # The moment at which each new gradient was made, and its bytes.
    gradients: list[tuple[int, int]]
    forward_ops: int
    flops: float
    time: float

    @property
    def forward_moments(self) -> int:
        """The number of moments before backward first unpacks a value."""
        return next((moment for moment, event, _ in self.events if event == UNPACKED), len(self.floor))

    def raised(self, everywhere_bytes: int, in_forward_bytes: int = 0) -> Self:
        """Return this trace with more bytes in use throughout, and still more during the forward pass."""
        floor = np.array(self.floor) + everywhere_bytes
        floor[: self.forward_moments] += in_forward_bytes
        start = self.start._replace(other_bytes=self.start.other_bytes + everywhere_bytes)
        return replace(self, start=start, floor=floor.tolist())

    def is_like(self, other: "PassTrace") -> bool:
        """Return whether two traces have the same ops and events, whatever their sizes."""

        def shape(trace: PassTrace) -> object:
            return len(trace.floor), len(trace.values), [op[:3] for op in trace.ops], trace.events

        return shape(self) == shape(other)

    def towards(self, other: "PassTrace", examples: int) -> Self:
        """Extrapolate linearly to `examples`, from this trace and a like one of fewer examples."""
        share = (examples - self.examples) / (self.examples - other.examples)

        def at(own: float, theirs: float) -> int:
            return max(0, round(own + share * max(0, own - theirs)))

        ops = [
            op._replace(flops=at(op.flops, like.flops), time=at(op.time, like.time))
            for op, like in zip(self.ops, other.ops, strict=True)
        ]
        values = [
            value._replace(nbytes=at(value.nbytes, like.nbytes))
            for value, like in zip(self.values, other.values, strict=True)
        ]
        return replace(
            self,
            examples=examples,
            floor=list(map(at, self.floor, other.floor)),
            ops=ops,
            values=values,
            flops=at(self.flops, other.flops),
            time=at(self.time, other.time),
        )

    def as_later_part(self) -> Self:
        """Return this pass as a later micro-batch, which finds all the gradients there already."""
        grown = self._gradient_bytes()
        floor = np.array(self.floor) + grown[-1] - grown
        # A gradient is made beside the one that it is added to, and a tied weight's twice.
        floor[self.forward_moments :] += 2 * max((size for _, size in self.gradients), default=0)
        return replace(self, floor=floor.tolist(), gradients=[]) if grown[-1] else self

    def cut_to(self, examples: int) -> Self:
        """Estimate, on the high side, a later micro-batch of this batch that has `examples`."""
        floor, grown = np.array(self.floor), self._gradient_bytes()
        # What the pass leaves behind, such as a library's workspace, is taken to be there all along.
        fixed = grown + max(self.start.other_bytes + self.start.gradient_bytes, floor[-1] - grown[-1])
        for value in self.values:
            if value.op is not None and not value.grows_with_batch:
                fixed[value.birth : value.death] += value.nbytes
        empty = replace(
            self,
            examples=0,
            floor=np.minimum(floor, fixed).tolist(),
            ops=[op._replace(flops=0, time=0) for op in self.ops],
            values=[value._replace(nbytes=0) if value.grows_with_batch else value for value in self.values],
            flops=0,
            time=0,
        )
        return self.towards(empty, examples).as_later_part()

    def _gradient_bytes(self) -> NDArray[np.int64]:
        """Return the bytes of the new gradients at each moment."""
        grown = np.zeros(len(self.floor), dtype=np.int64)
        for moment, size in self.gradients:
            grown[moment:] += size
        return grown
