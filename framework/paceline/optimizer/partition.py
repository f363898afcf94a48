"""Divides parameters among the ranks that are to step them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

# A tensor is cut only if it would otherwise take a rank this far above an equal share.
_SLACK = 1.01
# Cuts fall at multiples of this many elements, so that vector code rounds each as it would in the whole.
_ALIGNED_NUMEL = 64
_LEAST_CUT_NUMEL = 2**14


class Span(NamedTuple):
    """The rows of a parameter that one rank owns. None stands for the whole of it."""

    owner: int
    rows: range | None

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.rows is None else tensor[self.rows.start : self.rows.stop]


def partition(parameters: Sequence[Tensor], loads: list[int], may_cut: bool) -> dict[Tensor, list[Span]]:
    """Give each parameter, largest first, to the rank with the least, and add its bytes to `loads`.

    With `may_cut`, what does not fit there goes on to the next rank. No rank gets two spans of one tensor.
    """
    goal = (sum(loads) + sum(each.nbytes for each in parameters)) / len(loads)
    spans: dict[Tensor, list[Span]] = {}
    for parameter in sorted(parameters, key=lambda each: -each.nbytes):
        owners = sorted(range(len(loads)), key=loads.__getitem__)
        if may_cut and _can_cut(parameter) and loads[owners[0]] + parameter.nbytes > _SLACK * goal:
            spans[parameter] = _cut(parameter, {owner: goal - loads[owner] for owner in owners})
        else:
            spans[parameter] = [Span(owners[0], None)]
        for span in spans[parameter]:
            loads[span.owner] += span.of(parameter.detach()).nbytes
    return spans


def _can_cut(parameter: Tensor) -> bool:
    return parameter.numel() >= _LEAST_CUT_NUMEL and parameter.is_contiguous()


def _cut(parameter: Tensor, rooms: dict[int, float]) -> list[Span]:
    """Fill each rank's room in turn. The last takes what is left."""
    rows, width = len(parameter), parameter.numel() // len(parameter)
    step = _ALIGNED_NUMEL // math.gcd(width, _ALIGNED_NUMEL)
    spans, start = [], 0
    for number, (owner, room) in enumerate(rooms.items(), start=1):
        fitting = max(1, math.ceil(room / (step * width * parameter.itemsize))) * step
        stop = rows if number == len(rooms) else min(rows, start + fitting)
        spans.append(Span(owner, range(start, stop) if stop - start < rows else None))
        if (start := stop) == rows:
            break
    return spans
