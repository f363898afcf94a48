"""This rank's copy of the model: which of its tensors a sync touches, and how."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence, ValuesView
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from paceline._torch import tables_of
from paceline.distributed.agreement import digest
from paceline.errors import PacelineError
from paceline.state import State
from paceline.sync.checksums import FrozenChecksums, checksums
from paceline.tensors import address_of, addresses_of, identity_of

Bindings = list[tuple[dict[str, Any], dict[str, Any]]]
# The names of parameters that have been unfrozen, and of frozen ones that have changed.
Changes = tuple[tuple[str, ...], tuple[str, ...]]


class Replica:
    """Sorts the model's tensors by what a sync does to them, and follows what the script changes in it.

    `trained` parameters go through the rule, `averaged` buffers take the mean, and `copied` buffers, which
    are integers, come from one rank. Frozen parameters are left out until they are seen to change, as an EMA
    copy does. That keeps them exact, and keeps an adapter's base model off the wire. The model is only read,
    never wrapped.
    """

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer], device: torch.device) -> None:
        self.model, self.optimizers, self.device = model, optimizers, device
        self.version = 0
        self._parameter_names: dict[int, str] = {}
        self._read()
        self._check_optimizers()
        self._trained = dict.fromkeys(name for name, p in self.parameters.items() if self._trains(p))
        self._moved: set[str] = set()
        self._frozen = FrozenChecksums()
        self._sort()

    def describe(self) -> dict[str, str]:
        return dict(self._description)

    def refresh(self) -> None:
        """Read the model again if the script has replaced, moved or added a tensor."""
        if self._addresses() != self._known_addresses:
            self._read()
            self._sort()

    def name_of(self, parameter: Tensor) -> str:
        return self._parameter_names.get(id(parameter), f"a tensor of shape {tuple(parameter.shape)}")

    def fingerprint(self, is_portable: bool) -> bytes:
        """Return a digest of the trained weights' checksums."""
        return digest(checksums(self.trained.values(), is_portable))

    def remember_frozen(self) -> None:
        self._frozen.remember()

    def unfrozen(self) -> tuple[str, ...]:
        """Return the names of parameters that were left out, but now ask for gradients."""
        idle = self._idle.items()
        return tuple(
            [name for name, parameter in idle if parameter.requires_grad and self._trains(parameter)]
        )

    def _trains(self, parameter: Tensor) -> bool:
        """Say whether the rule moves it. An AveragedModel's copies ask for gradients, but are not trained."""
        return parameter.requires_grad and id(parameter) not in self._running_averages

    def local_changes(self, is_thorough: bool, may_wait: bool) -> Changes:
        """Return the names of parameters that were left out but are now trainable, and of those that moved.

        Frozen parameters are read whole only if `is_thorough`, or at a sign of change.
        """
        self.refresh()
        return self.unfrozen(), self._frozen.local_changes(is_thorough, may_wait)

    def apply_changes(self, changes: Iterable[Changes]) -> None:
        """Take in what changed on any rank, so that all ranks sync the same tensors."""
        for unfrozen, moved in changes:
            if unfrozen or moved:
                self._trained.update(dict.fromkeys(unfrozen))
                self._moved.update(moved)
                self._sort()

    def state_dict(self) -> dict[str, Any]:
        """Return which tensors are synced, and the frozen ones that have changed since the last check-in."""
        self.refresh()
        return {
            "trained": [*self._trained],
            "moved": sorted(self._moved),
            "moving": [*self._frozen.changed()],
            "shows_moving": self._frozen.is_suspect(may_wait=False),
        }

    def load_state_dict(self, state: State) -> None:
        self.refresh()
        self._trained, self._moved = dict.fromkeys(state["trained"]), set(state["moved"])
        self._sort()
        self._frozen.remember(state["moving"], state.get("shows_moving", True))

    def _sort(self) -> None:
        self.version += 1
        self.trained = {name: self.parameters[name] for name in self._trained if name in self.parameters}
        self._idle = idle = {name: p for name, p in self.parameters.items() if name not in self._trained}
        self._frozen.follow({name: p for name, p in idle.items() if name not in self._moved})
        others = {name: p for name, p in idle.items() if name in self._moved} | self._buffers
        self.averaged = {name: t for name, t in others.items() if _can_average(t)}
        self.copied = {name: t for name, t in others.items() if not _can_average(t)}

    def _read(self) -> None:
        self.parameters: dict[str, Tensor] = {}
        self._buffers: dict[str, Tensor] = {}
        self.caches: dict[str, Tensor] = {}
        self._description: dict[str, str] = {}
        self._tables: list[ValuesView[Any]] = []
        self._tensors: list[Tensor] = []
        self._running_averages: set[int] = set()
        parameter_names: dict[int, str] = {}
        first_names: dict[tuple[int, int, torch.dtype], str] = {}
        for prefix, module in self.model.named_modules():
            if isinstance(module, AveragedModel):
                self._running_averages.update(map(id, module.parameters()))
            children, parameters, buffers, cache_names = tables_of(module)
            self._tables += [children.values(), parameters.values(), buffers.values()]
            for key, tensor in (parameters | buffers).items():
                if tensor is None:
                    continue
                name = f"{prefix}.{key}" if prefix else key
                if key in cache_names:
                    self.caches[name] = tensor
                    continue
                self._check(name, tensor, is_parameter=key in parameters)
                self._description[name] = describe(tensor)
                self._tensors.append(tensor)
                if key in parameters:
                    parameter_names[id(tensor)] = name
                first = first_names.setdefault(identity_of(tensor), name)
                if tensor.numel() and first != name:
                    self._description[name] = f"tied to {first}"
                elif tensor.numel():
                    (self.parameters if key in parameters else self._buffers)[name] = tensor
        for name, whole in _contained(self.parameters).items():
            self._description[name] = f"part of {whole}"
            del self.parameters[name]
        self._check_replaced(parameter_names)
        self._parameter_names = parameter_names
        self._kept_alive = list(chain.from_iterable(self._tables))  # So that no id is used again.
        self._known_addresses = self._addresses()
        self.digest = digest(self._description)

    def _addresses(self) -> list[int]:
        return [*map(id, chain.from_iterable(self._tables)), *addresses_of(self._tensors)]

    def _check(self, name: str, tensor: Tensor, is_parameter: bool) -> None:
        if nn.parameter.is_lazy(tensor):
            raise PacelineError(
                f"{name} has no shape yet. Run one batch through the model before run.attach."
            )
        if tensor.device != self.device and (is_parameter or tensor.device.type != "cpu"):
            raise PacelineError(
                f"{name} is on {tensor.device}, but this rank trains on {self.device}. "
                "Call model.to(run.device) before making the optimizer, and keep it there."
            )
        if tensor.layout is not torch.strided or tensor.is_quantized:
            raise PacelineError(
                f"{name} is sparse or quantized, and cannot be synced. Store it as a dense tensor."
            )

    def _optimized(self) -> list[Tensor]:
        return [parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer)]

    def _check_optimizers(self) -> None:
        for parameter in self._optimized():
            if id(parameter) not in self._parameter_names:
                raise PacelineError(
                    f"An optimizer updates a tensor of shape {tuple(parameter.shape)} that is not in the "
                    "model, so it would never be synced. Make the optimizer from model.parameters(), "
                    "and put several networks in one nn.ModuleDict."
                )

    def _check_replaced(self, names_now: dict[int, str]) -> None:
        for parameter in self._optimized():
            name = self._parameter_names.get(id(parameter))
            if id(parameter) not in names_now and name in self._description:
                raise PacelineError(
                    f"{name} was replaced after run.attach, so the optimizer updates a tensor that the "
                    "model no longer uses. Load weights without assign=True, or before making the optimizer."
                )


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def describe(tensor: Tensor) -> str:
    layout = "" if tensor.is_contiguous() else f" with strides {tensor.stride()}"
    return f"{str(tensor.dtype).removeprefix('torch.')} of shape {tuple(tensor.shape)}{layout}"


def bindings_of(model: nn.Module) -> Bindings:
    """Return each module's table of buffers, and what it holds now. Caches are left out, and may grow."""
    tables = [tables_of(module)[2:] for module in model.modules()]
    return [(table, {n: t for n, t in table.items() if n not in caches}) for table, caches in tables if table]


def rebind(bindings: Bindings) -> None:
    """Undo `self.count = self.count + 1` on a buffer."""
    for table, saved in bindings:
        table.update(saved)


@contextlib.contextmanager
def bindings_kept(model: nn.Module) -> Iterator[None]:
    bindings = bindings_of(model)
    try:
        yield
    finally:
        rebind(bindings)


def _contained(parameters: dict[str, Tensor]) -> dict[str, str]:
    """Map the name of each parameter that lies inside another, and so is synced with it, to the other's."""
    contained: dict[str, str] = {}
    whole, whole_end = None, 0
    for name, tensor in sorted(parameters.items(), key=lambda item: (address_of(item[1]), -item[1].numel())):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        end = address_of(tensor) + (last + 1) * tensor.element_size()
        if whole is None or address_of(tensor) >= whole_end:
            whole, whole_end = (name, end) if last + 1 == tensor.numel() else (None, 0)
        elif end > whole_end:
            raise PacelineError(
                f"{name} and {whole} overlap in memory, and would be synced twice. Make one parameter of "
                "both, and slice it in forward."
            )
        elif parameters[whole].requires_grad or not tensor.requires_grad:
            contained[name] = whole
    return contained


def _can_average(tensor: Tensor) -> bool:
    return tensor.is_complex() or (tensor.is_floating_point() and tensor.element_size() > 1)
