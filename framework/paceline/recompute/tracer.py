"""Takes the trace of a pass while it really runs. The trace does not depend on what is evicted meanwhile."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from paceline._torch import is_unshared
from paceline.recompute.gauge import Gauge
from paceline.recompute.ops import OpKind
from paceline.recompute.trace import RELEASED, SAVED, UNPACKED, PassTrace, TracedOp, TracedValue
from paceline.recompute.values import Recipe, Value, ValueTable, is_plain_dense
from paceline.records.memory import Start
from paceline.tensors import tensors_in

# The arithmetic that a device does in the time that it takes to move one byte: on a CPU or in a GPU's
# fp32 units, in TF32, and in 16 bits. The last two are an A100's.
_PLAIN, _TF32, _HALF = 12.0, 100.0, 200.0
# Starting an op takes as long as moving this many bytes.
_LAUNCH_BYTES = 20_000
_CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


class Tracer:
    """Collects the ops, events, lifetimes and memory of one pass, and builds a `PassTrace` from them."""

    def __init__(self, table: ValueTable, gauge: Gauge) -> None:
        self._table, self._gauge = table, gauge
        self._floor: list[int] = []
        self._events: list[tuple[int, int, int]] = []
        self._ops: list[TracedOp] = []
        self._forward_ops: int | None = None
        self._flops = self._time = 0.0
        self._last = (OpCost(0, 0), 0)
        # The values that the model still holds, and for each value its birth, and its death once it has died.
        self._living: list[Value] = []
        self._births: list[int] = []
        self._deaths: dict[int, int] = {}
        self._saves: dict[int, int] = {}
        self._overwritten: set[int] = set()
        # The values that were overwritten outside torch's ops, or while autograd had them saved.
        self._unsafe: set[int] = set()
        self._fills: set[int] = set()
        # The moment at which each storage was last made, by its id.
        self._made: dict[int, int] = {}

    def note_deaths(self) -> None:
        """Note the births of new values, and the deaths of those that the model has let go of."""
        born = self._table.values[len(self._births) :]
        self._births += [max(0, len(self._floor) - 1)] * len(born)
        living, self._living = [*self._living, *(each for each in born if not each.is_parameter())], []
        for value in living:
            if value.number in self._deaths:
                continue
            storage = value.live_storage()
            if storage is None or value.is_tape_only or is_unshared(storage):
                self._note_death(value)
            else:
                self._living.append(value)

    def after_op(
        self, op: Any, kind: OpKind, args: Any, kwargs: dict[str, Any], result: Any, scratch: int
    ) -> None:
        """Count an op that has just run as one moment, with its cost and its `scratch` bytes."""
        cost = cost_of(op, kind, args, kwargs, result)
        self._flops, self._time, self._last = (
            self._flops + cost.flops,
            self._time + cost.time,
            (cost, scratch),
        )
        for tensor in filter(is_plain_dense, () if kind.written else tensors_in(result)):
            self._made[id(tensor.untyped_storage())] = len(self._floor)
        self._note_moment(scratch)

    def add_op(self, kind: OpKind, is_trusted: bool) -> None:
        """Add an entry for the next op on the allow-list. `on_record` fills it in if the op gets a recipe."""
        self._ops.append(TracedOp(kind.name, [], [], False, is_trusted, 0, 0, 0))

    def on_record(self, recipe: Recipe) -> None:
        inputs = [value.number for value in recipe.inputs]
        outputs = [-1 if value is None else value.number for value in recipe.outputs]
        cost, scratch = self._last
        self._ops[recipe.number] = TracedOp(
            recipe.kind.name, inputs, outputs, recipe.reads_target, True, *cost, scratch
        )
        if recipe.kind.is_fill:
            self._fills.add(recipe.number)

    def add_event(self, event: int, value: Value) -> None:
        """Note that a value is SAVED, UNPACKED or RELEASED."""
        if event == UNPACKED:
            self.note_deaths()
            self._forward_ops = self._forward_ops or len(self._ops)
        self._saves[value.number] = self._saves.get(value.number, 0) + (event == SAVED) - (event == RELEASED)
        self._events.append((len(self._floor), event, value.number))
        if event == UNPACKED:
            self._note_moment(0)

    def on_overwrite(self, value: Value, is_seen: bool) -> None:
        self._overwritten.add(value.number)
        if not is_seen or self._saves.get(value.number):
            self._unsafe.add(value.number)
        if value.number not in self._deaths:
            self._note_death(value)

    def trace(self, site: str, examples: int, start: Start, state: Iterable[Tensor]) -> PassTrace | None:
        """Return the trace, or None if no op has run. `state` is the model's parameters and buffers."""
        if not self._floor:
            return None
        self.note_deaths()
        state = list(filter(is_plain_dense, state))
        ops = list(self._ops_with_trust())
        gradients = [each.untyped_storage() for each in _gradients_of(state) if is_plain_dense(each)]
        made = [(self._made[id(each)], each.nbytes()) for each in gradients if id(each) in self._made]
        return PassTrace(
            site,
            examples,
            start,
            self._floor,
            ops,
            self._values(ops, {id(each.untyped_storage()) for each in state}),
            list(self._events),
            [] if start.gradient_bytes else made,
            self._forward_ops or len(ops),
            self._flops,
            self._time,
        )

    def _ops_with_trust(self) -> Iterator[TracedOp]:
        """Yield the ops, and mark as distrusted those that must not be replayed.

        These are the ops next to an unsafe write, and those that work in place on an output of a distrusted
        op.
        """
        unmade: set[int] = set()
        for op in self._ops:
            is_trusted = self._unsafe.isdisjoint(op.inputs + op.outputs)
            if not is_trusted or (op.reads_target and op.inputs[0] in unmade):
                unmade.update(op.outputs)
                op = op._replace(is_trusted=False)
            yield op

    def _values(self, ops: list[TracedOp], state: set[int]) -> list[TracedValue]:
        """Describe each value. `state` has the ids of the storages of the parameters and buffers."""
        stored: list[TracedValue] = []
        for value, birth in zip(self._table.values, self._births, strict=True):
            if (recipe := value.recipe) is None:
                op, grows = None, not value.is_parameter() and id(value.live_storage()) not in state
            else:
                op = recipe.number if ops[recipe.number].is_trusted else None
                from_batch = any(stored[each.number].grows_with_batch for each in recipe.inputs)
                grows = from_batch or recipe.number in self._fills
            size = value.nbytes if value.device == self._gauge.device else 0
            death, is_overwritten = self._deaths.get(value.number), value.number in self._overwritten
            stored.append(TracedValue(size, op, birth, death, is_overwritten, grows))
        return stored

    def _note_death(self, value: Value) -> None:
        self._deaths[value.number] = len(self._floor)
        if value.device == self._gauge.device:
            self._table.mark_tape_only(value)

    def _note_moment(self, scratch_bytes: int) -> None:
        self._floor.append(self._gauge.live_bytes() + scratch_bytes - self._table.tape_only_bytes)


def _gradients_of(tensors: list[Tensor]) -> list[Tensor]:
    return [each.grad for each in tensors if each.is_leaf and each.grad is not None]


class OpCost(NamedTuple):
    """The FLOPs and the modelled time of one call of an op."""

    flops: float
    # In units of the time that one byte takes to move.
    time: float


def cost_of(op: Any, kind: OpKind, args: Any, kwargs: dict[str, Any], result: Any) -> OpCost:
    """Return the cost of a call: its launch, and the longer of its arithmetic and its memory traffic."""
    tensors = [each for each in tensors_in([args, result]) if not each.is_nested]
    if not tensors or "empty" in kind.name:
        return OpCost(0, _LAUNCH_BYTES)
    flops = _flops(op, kind, args, kwargs, result)
    moved_bytes = sum(each.numel() * each.element_size() for each in tensors)
    return OpCost(flops, _LAUNCH_BYTES + max(flops / _flops_per_byte(kind, tensors[0]), moved_bytes))


def _flops(op: Any, kind: OpKind, args: Any, kwargs: dict[str, Any], result: Any) -> float:
    """Count the FLOPs of a matrix product, convolution or attention. Other ops give 0."""
    # torch's counter lacks the CPU's attention.
    if kind.name.startswith(_CPU_ATTENTION):
        is_backward = kind.name.endswith("backward")
        query, key = args[is_backward : is_backward + 2]
        return float((10 if is_backward else 4) * query.numel() * key.shape[-2])
    count = flop_registry.get(getattr(op, "overloadpacket", None))
    try:
        return float(count(*args, **kwargs, out_val=result)) if count else 0.0
    except Exception:
        return 0.0  # torch's formulas assert shapes that some valid calls do not have.


def _flops_per_byte(kind: OpKind, tensor: torch.Tensor) -> float:
    if not tensor.is_cuda:
        return _PLAIN
    if tensor.element_size() < 4:
        return _HALF
    backends: Any = torch.backends
    uses_cudnn = "convolution" in kind.name and backends.cudnn.enabled
    precision = (backends.cudnn.conv if uses_cudnn else backends.cuda.matmul).fp32_precision
    return _TF32 if precision == "tf32" else _PLAIN
