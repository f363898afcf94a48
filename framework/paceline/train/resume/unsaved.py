"""Finds state that training depends on and no checkpoint holds, while the user can still attach it."""

import itertools
import time
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from paceline._torch import no_dispatch_modes
from paceline.checkpoint.tree import TreePacker, is_storable
from paceline.heap import live_objects, live_types
from paceline.records.findings import INEXACT, Findings
from paceline.tensors import address_of, parameters_of, tensors_in

_SAMPLE_NUMEL, _LEAST_NUMEL, _LEAST_CORRELATION = 256, 16, 0.9
_MOST_PARTS = 4096
# After the first checkpoint, searches may take this share of the run's time.
_SHARE = 0.002

_UNATTACHED = (
    "{what} is not attached, so no checkpoint holds it, and a resumed run would differ. Pass it to "
    "run.attach, as in {call}."
)
_COPY = (
    "The script holds a copy of the model's {name} that no checkpoint does. A resumed script would {effect}. "
    "Make a fixed copy, such as a teacher, before run.attach. Attach one that changes, such as an EMA or the "
    "best weights: run.attach(model, optimizer, ema=copy)."
)


class UnsavedState:
    """Warns at a checkpoint of optimizers, schedulers and copies of the model that are not attached.

    Copies are known by their values: those of the largest trained parameter, now or at `attach`.
    """

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], objects: Collection[Any], findings: Findings
    ) -> None:
        self._model, self._optimizers, self._objects, self._findings = model, optimizers, objects, findings
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._next_search_s = 0.0
        trained = {id(each) for optimizer in optimizers for each in parameters_of(optimizer)}
        held = [(name, each) for name, each in model.named_parameters() if id(each) in trained]
        named = [
            (name, each) for name, each in held if each.requires_grad and is_storable(each) and each.numel()
        ]
        largest = max(named, key=lambda pair: pair[1].numel()) if named else None
        self._name = largest[0] if largest else ""
        self._probe: Tensor | None = largest[1] if largest else None
        # Samples as `attach` found them: of each tensor that is shaped like the probe, by its address,
        # and of the probe itself.
        self._at_attach: dict[int, Tensor] = {}
        self._first_sample: Tensor | None = None

    def register_hooks(self) -> list[RemovableHandle]:
        """Note the copies that the script has made so far, which a resumed script makes alike."""
        if self._probe is not None:
            self._first_sample = _sample_of(self._probe)
            found = self._shaped_like_probe(live_objects(Tensor, nn.Parameter), saved=set())
            self._at_attach = {address_of(each): _sample_of(each) for each in found}
        return [register_optimizer_step_post_hook(lambda optimizer, *_: self._stepped.add(optimizer))]

    def check(self, packer: TreePacker, own_copies: Any) -> None:
        """Warn of what lies outside the state that has just been packed, and is not among `own_copies`."""
        holders = [*self._optimizers, *self._objects]
        known = {*packer.objects, *(id(part) for each in holders for part in _parts_of(each))}
        for optimizer in [each for each in self._stepped if id(each) not in known]:
            addresses = set(map(address_of, packer.tensors.values()))
            needs = [*tensors_in(list(optimizer.state.values())), *parameters_of(optimizer)]
            if any(is_storable(each) and address_of(each) not in addresses for each in needs):
                self._warn_of_unattached(optimizer, "run.attach(model, optimizer, other_optimizer)")
        if (started_s := time.perf_counter()) < self._next_search_s:
            return
        kinds = set(filter(_may_schedule, live_types()))
        found = live_objects(Tensor, nn.Parameter, *kinds)
        schedulers, attached = [each for each in found if type(each) in kinds], set(map(id, self._optimizers))
        known |= {id(part) for each in schedulers for part in _parts_of(each) if part is not each}
        for scheduler in schedulers:
            if id(scheduler) not in known and id(vars(scheduler).get("optimizer")) in attached:
                self._warn_of_unattached(scheduler, "run.attach(model, optimizer, schedule=scheduler)")
        tensors = [each for each in found if type(each) in (Tensor, nn.Parameter)]
        # An attached object's state_dict may give copies of its tensors.
        held = [each for value in self._objects for each in _tensors_in(value) if is_storable(each)]
        self._check_copies(
            tensors, set(map(_address_or_0, [*packer.tensors.values(), *held, *tensors_in(own_copies)]))
        )
        self._next_search_s = started_s + (time.perf_counter() - started_s) / _SHARE

    def _check_copies(self, tensors: list[Tensor], saved: set[int]) -> None:
        if self._probe is None or self._first_sample is None:
            return
        samples = self._first_sample, _sample_of(self._probe)
        for tensor in self._shaped_like_probe(tensors, saved):
            own, before = _sample_of(tensor), self._at_attach.get(address_of(tensor))
            if before is not None and torch.equal(own, before):
                continue
            if any(_are_alike(own, each) for each in samples):
                effect = "copy the restored weights instead" if before is None else "lose what it has learnt"
                message = _COPY.format(name=self._name, effect=effect)
                self._findings.warn(INEXACT, message, "copy", on_all_ranks=True)

    def _shaped_like_probe(self, tensors: list[Tensor], saved: set[int]) -> list[Tensor]:
        """Return those that could be copies of it, and are not the model's or among the `saved` addresses."""
        assert self._probe is not None
        shape = self._probe.shape
        found = [each for each in tensors if is_storable(each) and each.shape == shape and not each.grad_fn]
        own = [each for parameter in self._model.parameters() for each in (parameter, parameter.grad)]
        taken = {0, *saved, *(address_of(each) for each in tensors_in(own) if is_storable(each))}
        return [each for each in found if each.is_floating_point() and _address_or_0(each) not in taken]

    def _warn_of_unattached(self, value: object, call: str) -> None:
        name = type(value).__name__
        message = _UNATTACHED.format(what=f"The script's {name}", call=call)
        self._findings.warn(INEXACT, message, name, on_all_ranks=True)


def _parts_of(value: Any, depth: int = 3) -> Iterator[Any]:
    """Yield an attached object and what it holds, as SequentialLR does its schedulers."""
    yield value
    inner = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
    if depth and not isinstance(value, nn.Module) and len(inner) <= _MOST_PARTS:
        for each in inner:
            if isinstance(each, list | tuple) or hasattr(type(each), "load_state_dict"):
                yield from _parts_of(each, depth - 1)


def _tensors_in(value: Any, depth: int = 3) -> Iterator[Tensor]:
    if isinstance(value, nn.Module):
        yield from value.parameters()
    elif isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, Optimizer):
        inner = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
        for each in itertools.islice(inner.values() if isinstance(inner, dict) else inner, _MOST_PARTS):
            yield from _tensors_in(each, depth - 1)


def _may_schedule(kind: type) -> bool:
    names = {name for base in kind.__mro__ for name in ("step", "load_state_dict") if name in vars(base)}
    return len(names) == 2 and Optimizer not in kind.__mro__ and kind.__dictoffset__ != 0


def _address_or_0(tensor: Tensor) -> int:
    """Return 0 unless torch holds the tensor's memory. A budget or a library may have freed it."""
    try:
        storage = tensor.untyped_storage()
        return address_of(tensor) if storage.resizable() and storage.nbytes() >= tensor.nbytes else 0
    except RuntimeError:
        return 0


def _sample_of(tensor: Tensor) -> Tensor:
    """Return a few of its values on the host. A memory meter must not take the tensor for the step's."""
    with no_dispatch_modes():
        corner: Tensor = torch.atleast_1d(tensor.detach())
        while corner.ndim > 1 and corner[0].numel() >= _SAMPLE_NUMEL:
            corner = corner[len(corner) // 2]
        return corner[:_SAMPLE_NUMEL].cpu().flatten()[:_SAMPLE_NUMEL].real.float().clone()


def _are_alike(first: Tensor, second: Tensor) -> bool:
    if first.numel() < 2 or not (first - first[0]).any():
        return False
    if first.numel() < _LEAST_NUMEL:
        return torch.equal(first, second)
    return bool(torch.corrcoef(torch.stack([first, second]))[0, 1] > _LEAST_CORRELATION)
