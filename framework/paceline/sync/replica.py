"""Sorts the tensors of this rank's copy of the model by what a sync does to them."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence, ValuesView
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from paceline._torch import tables_of
from paceline.distributed.agreement import digest
from paceline.errors import PacelineError
from paceline.fsdp import NOT_SHARDED, fsdp_modules_in, reshard_modules
from paceline.records.findings import Findings
from paceline.settings import suggest
from paceline.state import State
from paceline.sync.checksums import FrozenChecksums, checksums
from paceline.tensors import address_of, addresses_of, identity_of, is_sharded, parameters_of

Bindings = list[tuple[dict[str, Any], dict[str, Any]]]
# The names of parameters that have been unfrozen, and of frozen ones that have changed.
Changes = tuple[tuple[str, ...], tuple[str, ...]]

_NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


class Replica:
    """Sorts the model's tensors by what a sync does to them, and follows what the script changes in it.

    `trained` parameters go through the rule, `averaged` buffers take the mean, and `copied` buffers, which
    are integers, come from one rank. Frozen parameters are left out until they are seen to change, as an EMA
    copy does. That keeps them exact, and keeps an adapter's base model off the wire. `local` buffers are each
    rank's own. The model is only read, never wrapped.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        device: torch.device,
        local_patterns: Sequence[str],
        findings: Findings,
    ) -> None:
        self.model, self.optimizers, self.device = model, optimizers, device
        self._local_patterns, self._findings = local_patterns, findings
        self.version = 0
        self.fsdp_modules = fsdp_modules_in(model)
        self.is_sharded = bool(self.fsdp_modules)
        self._parameter_names: dict[int, str] = {}
        # The ids of parameters that have left the model but not their optimizer.
        self._removed: set[int] = set()
        self._read()
        self._check_optimizers()
        self._check_patterns()
        self.forget_added()
        self._trained = dict.fromkeys(name for name, p in self.parameters.items() if self._trains(p))
        self._moved: set[str] = set()
        self._frozen = FrozenChecksums()
        self._sort()

    def describe(self) -> dict[str, str]:
        return dict(self._description)

    def refresh(self) -> None:
        """Read the model again if the script has replaced, moved or added a tensor."""
        if self._addresses() != self._known_addresses:
            # After a forward pass with no backward, FSDP keeps a gathered copy in the shards' place.
            reshard_modules(self.fsdp_modules)
            if not self.is_sharded or self._addresses() != self._known_addresses:
                if fsdp_modules_in(self.model) != self.fsdp_modules:
                    raise PacelineError(
                        "The modules that FSDP shards have changed since run.attach, so Paceline cannot sync "
                        "their gradients. Build and shard the whole model first, and freeze what is to wait."
                    )
                self._read()
                self._sort()

    def added(self) -> dict[str, Tensor]:
        """Return the parameters that are new since `forget_added`, and the buffers of new modules.

        A buffer that an old module gains is taken for a statistic of this rank's data.
        """
        added = {}
        for name, tensor in (self.parameters | self._buffers).items():
            is_new_parameter = name in self.parameters and name not in self._old_names
            is_new = is_new_parameter or (name in self._owners and self._owners[name] not in self._old_ids)
            if name in self._added_at_save or (is_new and id(tensor) not in self._old_ids):
                added[name] = tensor
        return added

    def forget_added(self) -> None:
        self._old_names, self._old_ids = set(self._description), {id(self.model), *map(id, self._kept_alive)}
        self._added_at_save: set[str] = set()

    def is_optimized(self, parameter: Tensor) -> bool:
        return id(parameter) in self._optimized_ids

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
            "added": [*self.added()],
            "moving": [*self._frozen.changed()],
            "shows_moving": self._frozen.is_suspect(may_wait=False),
        }

    def load_state_dict(self, state: State) -> None:
        self.refresh()
        self._trained, self._moved = dict.fromkeys(state["trained"]), set(state["moved"])
        self._sort()
        self.forget_added()
        self._added_at_save.update(state.get("added", ()))
        self._frozen.remember(state["moving"], state.get("shows_moving", True))

    def _sort(self) -> None:
        self.version += 1
        self.trained = {name: self.parameters[name] for name in self._trained if name in self.parameters}
        for name in (name for name, p in self.trained.items() if self.is_sharded and not is_sharded(p)):
            raise PacelineError(NOT_SHARDED.format(name))
        self._idle = idle = {name: p for name, p in self.parameters.items() if name not in self._trained}
        self._frozen.refresh({name: p for name, p in idle.items() if name not in self._moved})
        others = {name: p for name, p in idle.items() if name in self._moved} | self._buffers
        self.averaged = {name: t for name, t in others.items() if _can_average(t)}
        self.copied = {name: t for name, t in others.items() if not _can_average(t)}

    def _read(self) -> None:
        self.parameters: dict[str, Tensor] = {}
        self._buffers: dict[str, Tensor] = {}
        self.caches: dict[str, Tensor] = {}
        self.local: dict[str, Tensor] = {}
        # The synced buffers, but for the running statistics of torch's norm layers.
        self.unfamiliar_buffers: dict[str, Tensor] = {}
        self._description: dict[str, str] = {}
        self._tables: list[ValuesView[Any]] = []
        self._tensors: list[Tensor] = []
        self._owners: dict[str, int] = {}  # The id of each tensor's module.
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
                if key in buffers and any(_matches(name, each) for each in self._local_patterns):
                    self.local[name] = tensor
                    continue
                if key in cache_names:
                    self.caches[name] = tensor
                    continue
                self._check(name, tensor, is_parameter=key in parameters)
                self._description[name], self._owners[name] = describe(tensor), id(module)
                self._tensors.append(tensor)
                if key in parameters:
                    parameter_names[id(tensor)] = name
                elif key not in _NORM_BUFFERS:
                    self.unfamiliar_buffers[name] = tensor
                first = first_names.setdefault(identity_of(tensor), name)
                if tensor.numel() and first != name:
                    self._description[name] = f"tied to {first}"
                elif tensor.numel():
                    (self.parameters if key in parameters else self._buffers)[name] = tensor
        self._check_replaced(parameter_names)
        self._optimized_ids = set(map(id, self._optimized()))
        self._removed = (
            self._optimized_ids & (self._removed | self._parameter_names.keys()) - parameter_names.keys()
        )
        self._parameter_names = parameter_names
        if self.version:
            self._add_outsiders(first_names)
        for name, whole in _contained(self.parameters).items():
            self._description[name] = f"part of {whole}"
            del self.parameters[name]
        # So that no id is used again.
        self._kept_alive = list(chain(*self._tables, self._optimized()))
        self._known_addresses = self._addresses()
        self.digest = digest(self._description)

    def _add_outsiders(self, first_names: dict[tuple[int, int, torch.dtype], str]) -> None:
        """Sync the tensors that an optimizer has gained outside the model, and warn of them."""
        for which, optimizer in enumerate(self.optimizers):
            for index, tensor in enumerate(parameters_of(optimizer)):
                if id(tensor) in self._parameter_names or id(tensor) in self._removed or not tensor.numel():
                    continue
                name = f"tensor {index} of optimizer {which}"
                if tensor.device == self.device and tensor.layout is torch.strided:
                    if first_names.setdefault(identity_of(tensor), name) != name:
                        continue
                    self.parameters[name], self._description[name] = tensor, describe(tensor)
                    self._tensors.append(tensor)
                self._findings.warn(
                    "outside_model",
                    f"An optimizer has gained a tensor of shape {tuple(tensor.shape)} that is not in the "
                    "model, so no checkpoint or saved model holds it"
                    f"{'' if name in self.parameters else ', and it is not synced'}. Make it a parameter of "
                    "the model before optimizer.add_param_group, as in `model.head = head`.",
                    on_all_ranks=True,
                )

    def _addresses(self) -> list[int]:
        return [*map(id, chain(*self._tables, self._optimized())), *addresses_of(self._tensors)]

    def _check_patterns(self) -> None:
        for pattern in self._local_patterns:
            if not any(_matches(name, pattern) for name in self.local):
                names = [*self.unfamiliar_buffers] or [*self._buffers]
                self._findings.warn(
                    "local_buffers",
                    f"sync.local_buffers has the pattern {pattern}, which matches no buffer. A pattern "
                    "covers a whole name from model.named_buffers(), and * stands for any text. "
                    + (suggest(pattern, names) if names else "The model has no buffer that is synced."),
                    subject=pattern,
                    on_all_ranks=True,
                )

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
        if is_sharded(tensor) and not self.is_sharded:
            raise PacelineError(f"{name} has become a DTensor. Call fully_shard before run.attach.")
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


def has_sync_batch_norm(model: nn.Module) -> bool:
    """Say whether the model has SyncBatchNorm, whose backward pass holds a collective."""
    return any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())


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
    plain = [item for item in parameters.items() if not is_sharded(item[1])]
    for name, tensor in sorted(plain, key=lambda item: (address_of(item[1]), -item[1].numel())):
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


def _matches(name: str, pattern: str) -> bool:
    """Match a buffer's name, with or without what torch.compile's wrapper adds to it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name.replace("_orig_mod.", ""), pattern)


def _can_average(tensor: Tensor) -> bool:
    return tensor.is_complex() or (tensor.is_floating_point() and tensor.element_size() > 1)
