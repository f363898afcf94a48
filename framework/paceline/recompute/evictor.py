"""Holds a budget with no plan: before each op, it evicts values until there is room for the op's outputs.

Victims are chosen much as in Dynamic Tensor Rematerialization (Kirisame et al., 2021). That costs more time
than a plan does, so it serves the passes that no plan fits.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paceline._torch import is_unshared, no_dispatch_modes
from paceline.recompute.gauge import Gauge
from paceline.recompute.ops import OpKind
from paceline.recompute.values import Value, ValueTable, is_available, is_plain_dense
from paceline.settings import MiB
from paceline.tensors import tensors_in

# A GPU's libraries take their workspaces in the first step.
_WORKSPACE_BYTES = 33 * MiB
# Replaying a matrix product is taken to cost this many times what a pointwise op of its size does.
_TUNABLE_COST = 8
# Once the budget is missed, the ceiling rises to this many times the least possible, to avoid thrashing.
_CEILING_AFTER_FAILURE = 1.5
# An op whose outputs cannot be predicted gets room for this many times its largest input.
_UNKNOWN_GROWTH = 8
_MAX_CACHED_CALLS = 10_000
_output_bytes: dict[str, int | None] = {}


class OnlineEvictor:
    """Evicts held values on demand in one pass. `has_failed` is set once that cannot meet the budget."""

    def __init__(self, table: ValueTable, gauge: Gauge, budget_bytes: int) -> None:
        self.has_failed = False
        self._table, self._gauge, self._ceiling_bytes = table, gauge, budget_bytes
        self._focus = 0

    def before_op(self, op: Any, kind: OpKind, args: Any, kwargs: dict[str, Any]) -> None:
        """Make room for an op's outputs and scratch space."""
        # An op may copy an input, or take scratch space of about that size.
        largest_bytes = max((each.nbytes for each in tensors_in(args) if is_plain_dense(each)), default=0)
        needed_bytes = 0 if kind.written else predict_output_bytes(op, args, kwargs)
        if needed_bytes is None:
            self.make_room(0, _UNKNOWN_GROWTH * largest_bytes)
        else:
            self.make_room(needed_bytes, max(needed_bytes, largest_bytes))

    def focus_on(self, value: Value) -> None:
        """Note the value that backward is using. Those farthest from it can wait longest."""
        self._focus = value.number

    def make_room(self, needed_bytes: int, spare_bytes: int) -> None:
        """Evict until `needed_bytes` more fit in the budget, and `spare_bytes` beyond that if possible."""
        if self._gauge.device.type == "cuda":
            spare_bytes = 2 * spare_bytes + _WORKSPACE_BYTES
        peak_bytes = self._gauge.live_bytes() + needed_bytes
        if peak_bytes + spare_bytes <= self._ceiling_bytes:
            return
        victims = self._victims()
        least_bytes = peak_bytes - sum(value.nbytes for value in victims)
        self.has_failed |= least_bytes > self._ceiling_bytes
        if self.has_failed:
            self._ceiling_bytes = max(self._ceiling_bytes, int(_CEILING_AFTER_FAILURE * least_bytes))
        self._evict(victims, peak_bytes + spare_bytes - self._ceiling_bytes)

    def free(self, wanted_bytes: int) -> int:
        """Evict about `wanted_bytes`, and return how many bytes that has freed."""
        return self._evict(self._victims(), wanted_bytes)

    def _evict(self, victims: list[Value], wanted_bytes: int) -> int:
        freed_bytes = 0
        while victims:
            before_bytes = freed_bytes
            # Each eviction changes its neighbours' scores, but scoring a long tape is slow.
            for value in victims[: 1 + len(victims) // 50]:
                if freed_bytes < wanted_bytes and self._table.evict(value):
                    freed_bytes += value.nbytes
            if freed_bytes == before_bytes or freed_bytes >= wanted_bytes:
                break
            victims = self._victims()
        return freed_bytes

    def _victims(self) -> list[Value]:
        """Return the evictable values, best first.

        A good victim is large, far from the focus, cheap to recompute, and the source of little that is
        absent.
        """
        values = self._table.values
        to_make, to_serve = [math.inf] * len(values), [0.0] * len(values)
        for value in values:
            if (recipe := value.recipe) is not None:
                missing = [each for each in recipe.inputs if each.storage is None]
                behind = [to_make[each.number] for each in missing if each.uses or not is_available(each)]
                to_make[value.number] = _cost(value) + max(behind, default=0)
        for value in reversed(values):
            if value.uses and value.storage is None and value.recipe is not None:
                served = to_serve[value.number] + _cost(value)
                for each in value.recipe.inputs:
                    to_serve[each.number] = max(to_serve[each.number], served)
        focus = self._focus or len(values)
        scores = {
            value: (to_make[value.number] + to_serve[value.number])
            / value.nbytes
            / (1 + abs(focus - value.number))
            for value in values
            if value.storage is not None and value.nbytes and not value.locks and is_unshared(value.storage)
        }
        return sorted((value for value in scores if scores[value] < math.inf), key=scores.__getitem__)


def _cost(value: Value) -> float:
    """Return a rough cost of replaying the op that made the value."""
    return value.nbytes * (_TUNABLE_COST if value.recipe and value.recipe.kind.is_tunable else 1)


def predict_output_bytes(op: Any, args: Any, kwargs: dict[str, Any]) -> int | None:
    """Return the bytes of an op's outputs from a call on meta tensors, or None if that cannot tell."""
    if getattr(op, "namespace", None) != "aten":
        return None
    key = repr((op, _mapped(_shape_of, [args, *kwargs.items()])))
    if key not in _output_bytes:
        if len(_output_bytes) > _MAX_CACHED_CALLS:
            _output_bytes.clear()
        try:
            with no_dispatch_modes():
                result = op(*_mapped(_on_meta, args), **dict(_mapped(_on_meta, [*kwargs.items()])))
                _output_bytes[key] = sum(each.untyped_storage().nbytes() for each in tensors_in(result))
        except Exception:
            _output_bytes[key] = None  # Its shapes depend on values, or it has no such kernel.
    return _output_bytes[key]


def _mapped(change: Callable[[Any], Any], argument: Any) -> Any:
    """Apply `change` to each leaf of nested lists and tuples.

    torch's tree_map leaves a reference cycle, which would keep the tensors alive.
    """
    return (
        [_mapped(change, each) for each in argument] if type(argument) in (list, tuple) else change(argument)
    )


def _shape_of(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return (argument.dtype, *argument.shape) if is_plain_dense(argument) else "unusual"
    return None if isinstance(argument, torch.Generator) else argument


def _on_meta(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return torch.empty_strided(argument.shape, argument.stride(), dtype=argument.dtype, device="meta")
    if isinstance(argument, torch.device):
        return torch.device("meta")
    return None if isinstance(argument, torch.Generator) else argument
