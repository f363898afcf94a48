"""One rank's shard of an optimizer: the rows that it owns, their state, and a step on those alone."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from paceline._torch import add_each, local_part_of, scale_each, scaled_copies
from paceline.optimizer.offload import PART_BYTES, HostCopies, Pieces, laid_out_as, stand_in
from paceline.optimizer.traits import Traits
from paceline.tensors import parameters_of, tensors_in

# A tensor is cut only if it would otherwise take a rank this far above an equal share.
_SLACK = 1.01
# Cuts fall at multiples of this many elements, so that vector code rounds each as it would in the whole.
_ALIGNED_NUMEL = 64
_LEAST_CUT_NUMEL = 2**14

# A gradient scaler puts these on a fused optimizer for the length of a step.
SCALER_ATTRIBUTES = ("grad_scale", "found_inf")

# The optimizers whose state is a shard, or on the host. That outlasts the run that made it so.
SHARDS: WeakKeyDictionary[Optimizer, "OptimizerShard"] = WeakKeyDictionary()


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


class OptimizerShard:
    """Knows which rank owns which rows of an optimizer's parameters, and steps it on this rank's.

    The optimizer stays the script's own object. Only during a step do its groups hold this rank's pieces.
    Between steps its `state` has the real parameters as keys, and the state of those pieces as values.
    """

    def __init__(self, rank: int, ranks: int, traits: Traits, offloads_from: torch.device | None) -> None:
        self.rank, self.ranks, self.offloads = rank, ranks, offloads_from is not None
        self.spans: dict[Tensor, list[Span]] = {}
        self.own: dict[Tensor, Span] = {}
        # Under memory.shard=gradients, the mean gradients of this rank's rows. The parameters have none.
        self.gradients: dict[Tensor, Tensor] = {}
        # The parameters of which some rank has kept one.
        self.used: set[Tensor] = set()
        self.is_attached = False
        self._traits = traits
        self._host = HostCopies(offloads_from) if offloads_from else None
        # Frozen parameters are balanced apart, since they may never have state.
        self._loads = {True: [0] * ranks, False: [0] * ranks}

    def refresh(self, optimizer: Optimizer) -> list[Tensor]:
        """Return the optimizer's parameters, and give owners to those that are new."""
        parameters = parameters_of(optimizer)
        if new := [each for each in dict.fromkeys(parameters) if each not in self.spans]:
            for is_trained, loads in self._loads.items():
                alike = [each for each in new if each.requires_grad == is_trained]
                self.spans |= partition(alike, loads, self._traits.separates_rows)
            self.own |= {each: span for each in new for span in self.spans[each] if span.owner == self.rank}
            self.adopt_state(optimizer, {each: optimizer.state.pop(each, {}) for each in new})
        return parameters

    def adopt_state(self, optimizer: Optimizer, states: Mapping[Tensor, Mapping[str, Any]]) -> None:
        """Give the optimizer this rank's part of these parameters' states, on the device that it needs."""
        for group in optimizer.param_groups:
            for parameter in (each for each in group["params"] if each in states and each in self.own):
                span, piece = self.own[parameter], self.own[parameter].of(parameter.detach())
                for key, value in states[parameter].items():
                    is_whole = span.rows and isinstance(value, Tensor) and value.shape == parameter.shape
                    device = device_for(key, parameter, group, self.offloads)
                    value = span.of(value).to(device, copy=True) if is_whole else moved(value, device)
                    optimizer.state[parameter][key] = (
                        laid_out_as(piece, value) if isinstance(value, Tensor) else value
                    )

    def keep_gradients(self, gradients: Mapping[Tensor, Tensor], share: float | Tensor) -> None:
        """Add `share` times this rank's rows of these gradients to `gradients`."""
        if owned := [each for each in gradients if each in self.own]:
            copies = scaled_copies([self.own[each].of(gradients[each]) for each in owned], share)
            kept = {each: copy for each, copy in zip(owned, copies, strict=True) if each in self.gradients}
            if kept:
                add_each([self.gradients[each] for each in kept], list(kept.values()), 1)
            self.gradients |= {
                each: copy for each, copy in zip(owned, copies, strict=True) if each not in kept
            }

    def scale_gradients(self, factor: float | Tensor) -> None:
        scale_each(list(self.gradients.values()), factor)

    def drop_gradients(self) -> None:
        self.gradients, self.used = {}, set()

    @contextlib.contextmanager
    def stepping(self, optimizer: Optimizer, step: Callable[[], object]) -> Iterator[None]:
        """Surround the optimizer's step. Under offload, `step()` first steps all parts but the last."""
        pieces = self._pieces(optimizer)
        if self._host is None:
            with _holding(optimizer, pieces):
                yield
            return
        with _settings_for_host(optimizer):
            part_bytes = PART_BYTES if self._traits.is_repeatable else math.inf
            for copies, is_last in self._host.in_parts(pieces, part_bytes):
                with _holding(optimizer, copies):
                    if is_last:
                        yield
                    else:
                        step()

    def saved_bytes(self, optimizer: Optimizer, frees_gradients: bool) -> int:
        """Estimate what is not on this rank's device, taking the others' state to be as dense as its own."""
        trained = [each for each in self.spans if each.requires_grad]
        whole = sum(each.nbytes for each in trained)
        own = sum(self.own[each].of(each.detach()).nbytes for each in trained if each in self.own)
        state = sum(each.nbytes for each in tensors_in(optimizer.state))
        return state * whole // max(own, 1) - state * (not self.offloads) + (whole - own) * frees_gradients

    def _pieces(self, optimizer: Optimizer) -> Pieces:
        pieces = {}
        for parameter in parameters_of(optimizer):
            if (span := self.own.get(parameter)) is None:
                continue
            if (gradient := self.gradients.get(parameter)) is not None:
                pieces[parameter] = stand_in(parameter, span.of(parameter.detach()), gradient)
            elif parameter.grad is not None and span.rows:
                pieces[parameter] = stand_in(parameter, span.of(parameter.detach()), span.of(parameter.grad))
            elif parameter.grad is not None:
                pieces[parameter] = parameter
        return pieces


def stepped_on_device(optimizer: Optimizer, parameters: Iterable[Tensor]) -> list[Tensor]:
    """Return the parts of these parameters for which the optimizer keeps state on this rank's device."""
    if (shard := SHARDS.get(optimizer)) is None:
        return list(map(local_part_of, parameters))
    owned = [] if shard.offloads else [each for each in parameters if each in shard.own]
    return [shard.own[each].of(each.detach()) for each in owned]


@contextlib.contextmanager
def _holding(optimizer: Optimizer, pieces: Pieces) -> Iterator[None]:
    """Put pieces in their parameters' places, in the groups and as the state's keys, and leave out others."""
    state, keys = optimizer.state, ("params", "param_names")
    lists = [(group, {key: group[key] for key in keys if key in group}) for group in optimizer.param_groups]
    others = {parameter: piece for parameter, piece in pieces.items() if piece is not parameter}
    for group, real in lists:
        kept = [index for index, each in enumerate(real["params"]) if each in pieces]
        group.update({key: [values[index] for index in kept] for key, values in real.items()})
        group["params"] = [pieces[each] for each in group["params"]]
    state.update({piece: state.pop(each) for each, piece in others.items() if each in state})
    places = [(piece, piece.detach()) for piece in others.values()]
    try:
        yield
        # Some optimizers assign to `data`.
        for piece, place in places:
            if piece.untyped_storage() is not place.untyped_storage():
                place.copy_(piece.detach())
    finally:
        for group, real in lists:
            group.update(real)
        state.update({each: state.pop(piece) for each, piece in others.items() if piece in state})


@contextlib.contextmanager
def _settings_for_host(optimizer: Optimizer) -> Iterator[None]:
    """Move a rate or a loss scale that is on the GPU to the host, and take Adam's quickest way there."""
    with contextlib.ExitStack() as undo:
        scalers = {name: value for name, value in vars(optimizer).items() if name in SCALER_ATTRIBUTES}
        for table, values in [(vars(optimizer), scalers), *((each, each) for each in optimizer.param_groups)]:
            changes: dict[str, Any] = {
                k: v.cpu() for k, v in values.items() if isinstance(v, Tensor) and v.is_cuda
            }
            is_open = values.get("fused", False) is None and values.get("foreach", False) is None
            if (
                is_open
                and type(optimizer) in (Adam, AdamW)
                and not any(map(Tensor.is_complex, table["params"]))
            ):
                changes["fused"] = True
            undo.callback(table.update, {key: table[key] for key in changes})
            table.update(changes)
        yield


def device_for(key: str, parameter: Tensor, group: Mapping[str, Any], offloads: bool) -> torch.device:
    """Return where a state's entry belongs. torch keeps `step` on the host, unless a kernel reads it."""
    is_count = key == "step" and not (group.get("fused") or group.get("capturable"))
    return torch.device("cpu") if offloads or is_count else parameter.device


def moved(value: Any, device: torch.device) -> Any:
    """Return the value with its tensors on that device, also those in lists and dicts."""
    if type(value) in (list, tuple):
        return type(value)(moved(each, device) for each in value)
    if type(value) is dict:
        return {key: moved(each, device) for key, each in value.items()}
    return value.to(device) if isinstance(value, Tensor) else value
