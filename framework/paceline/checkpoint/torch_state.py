"""Takes the state of a model, its optimizers and other attached objects, and loads it in place."""

import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline._torch import is_zero_redundancy, shard_of, state_dict_without_hooks
from paceline.checkpoint.tree import (
    LeftOut,
    StoredObject,
    StoredShard,
    StoredSparse,
    StoredTensor,
    is_storable,
)
from paceline.errors import ConfigError
from paceline.fsdp import fsdp_modules_in, reshard_modules
from paceline.optimizer.offload import laid_out_as
from paceline.optimizer.shard import SHARDS, device_for, moved
from paceline.settings import KiB
from paceline.tensors import address_of, is_sharded, parameters_of

# A smaller tensor in an object's state may be a constant that other code shares, so it gets a new one.
_LEAST_REUSED_BYTES = 64 * KiB

Access = tuple[Callable[[], Any], Callable[[Any], object]]

# What `saved_state` has returned for one optimizer on one rank.
Saved = Mapping[str, Any]


def model_state(model: nn.Module, optimizers: Sequence[Optimizer], spent: Sequence[Tensor]) -> dict[str, Any]:
    """Return the state of a model and its optimizers, with any gradients that are still adding up.

    Those of the `spent` parameters have been used, and are left out.
    """
    reshard_modules(fsdp_modules_in(model))
    parameters, weights = _plain(model.named_parameters()), _plain(model.state_dict().items())
    modules = modules_of(model)
    names, used = {id(p): name for name, p in parameters.items()}, set(map(id, spent))
    return {
        "weights": weights,
        "caches": {name: t for name, t in _plain(model.named_buffers()).items() if name not in weights},
        "gradients": {n: p.grad for n, p in parameters.items() if p.grad is not None and id(p) not in used},
        "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
        "in_eval_mode": [name for name, module in modules.items() if not module.training],
        "optimizers": [
            {
                "class": type(optimizer).__name__,
                "groups": [[names.get(id(p)) for p in group["params"]] for group in optimizer.param_groups],
                **saved_state(optimizer),
            }
            for optimizer in optimizers
        ],
    }


def access_to(value: Any) -> Access | None:
    """Return functions that read an attached object's state and set it in place, if that can be done."""
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return value.state_dict, value.load_state_dict
    if isinstance(value, Tensor):
        return value.detach, value.detach().copy_
    if isinstance(value, np.ndarray):
        return value.view, lambda state: np.copyto(value, state)
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, random.Random):
        return value.getstate, value.setstate
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    if isinstance(value, dict | list | set | deque):
        return value.copy, lambda state: _replace_contents(value, state)
    return None


def state_of(value: Any) -> Any:
    """Return an object's state, or None if it cannot be restored."""
    return access[0]() if not isinstance(value, type) and (access := access_to(value)) else None


class StateLoader:
    """Reads saved state into the tensors that objects already hold, so that nothing is held twice."""

    def __init__(
        self, device: torch.device, source: str, shards_of: Callable[[str], list[StoredShard]] = lambda _: []
    ) -> None:
        self._gpu, self._source = device if device.type == "cuda" else None, source
        self._shards_of = shards_of
        self._filled: dict[int, str] = {}
        self._restoring = ""
        # The attached objects that lack an inner one, whose state was saved.
        self.missing: set[str] = set()

    def restore_model(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        saved: Mapping[str, Any],
        by_rank: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """Restore from one rank's `model_state`. A sharded optimizer reads its sharers' too, in `by_rank`."""
        reshard_modules(fsdp_modules_in(model))
        parameters = _plain(model.named_parameters())
        self._restore_weights(model, saved["weights"])
        for name, buffer in _plain(model.named_buffers()).items():
            if isinstance(stored := saved["caches"].get(name), StoredTensor) and stored.fits(buffer):
                stored.read_into(buffer)
        frozen, in_eval_mode = set(saved["frozen"]), set(saved["in_eval_mode"])
        for name, parameter in parameters.items():
            parameter.requires_grad_(name not in frozen)
            stored, gradient = saved["gradients"].get(name), parameter.grad
            if stored and gradient is None and (is_sharded(parameter) or isinstance(stored, StoredShard)):
                gradient = torch.empty_like(parameter)
            gradient = self.loaded(stored, gradient)
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
        for name, module in modules_of(model).items():
            module.training = name not in in_eval_mode
        if len(optimizers) != len(saved["optimizers"]):
            raise self._conflict("the number of optimizers", len(saved["optimizers"]), len(optimizers))
        for index, optimizer in enumerate(optimizers):
            self._match_groups(f"optimizer {index}", optimizer, own := saved["optimizers"][index], parameters)
            if needs_shards(optimizer, own):
                sharers = by_rank if is_a_shard(own) else ()
                others = [each["optimizers"][index] for each in sharers if each is not saved]
                restore_shard(optimizer, [own, *others], self.loaded)
            else:
                self._restore_optimizer(optimizer, own)

    def restore_matching(self, model: nn.Module, saved: Mapping[str, Any]) -> None:
        """Restore the weights that a model already has, though the script has yet to change its modules."""
        for name, tensor in _plain(model.state_dict().items()).items():
            if isinstance(stored := saved["weights"].get(name), StoredTensor) and stored.fits(tensor):
                stored.read_into(tensor)

    def restore_object(self, name: str, value: Any, saved: Any) -> None:
        self._restoring = name
        if isinstance(value, nn.Module):
            self._restore_weights(value, _plain(saved.items()), prefix=f"{name}.")
        elif isinstance(value, dict | list) and not hasattr(value, "load_state_dict"):
            self._refill(value, saved)
        elif isinstance(saved, StoredShard):
            self._restore_shard(saved, value)
        elif access := access_to(value):
            access[1](self.loaded(saved, access[0]()))

    def loaded(self, saved: Any, present: Any = None, least_bytes: int = _LEAST_REUSED_BYTES) -> Any:
        """Return `saved` with its tensors read. `present` is the same state as the object has it now."""
        if isinstance(saved, StoredTensor) and shard_of(present):
            saved = StoredShard(saved, list(saved.shape), [0] * len(saved.shape))
        if isinstance(saved, StoredTensor):
            fits = saved.fits(present) and present.nbytes >= least_bytes and present.numel()
            if fits and self._filled.setdefault(address_of(present), saved.name) == saved.name:
                saved.read_into(present)
                return present
        if isinstance(saved, StoredTensor | StoredSparse):
            return saved.read(self._gpu)
        if isinstance(saved, StoredShard):
            self._restore_shard(saved, present)
        elif isinstance(saved, StoredObject) and access_to(present):
            self.restore_object(self._restoring, present, saved.state)
        elif isinstance(saved, StoredObject):
            self.missing.add(self._restoring or "an optimizer")
        if isinstance(saved, LeftOut | StoredShard | StoredObject):
            return present
        if isinstance(saved, dict):
            now = present if isinstance(present, Mapping) else {}
            filled = {key: self.loaded(v, now.get(key), least_bytes) for key, v in saved.items()}
            return (
                defaultdict(now.default_factory, filled)
                if isinstance(now, defaultdict)
                else type(saved)(filled)
            )
        if type(saved) in (list, tuple, deque):
            has_items = isinstance(present, Sequence) and len(present) == len(saved)
            items = map(self.loaded, saved, present if has_items else [None] * len(saved))
            return deque(items, saved.maxlen) if isinstance(saved, deque) else type(saved)(items)
        return saved

    def _restore_shard(self, saved: StoredShard, present: Any) -> None:
        """Fill a tensor, or a DTensor's local part, from the saved shards that it overlaps."""
        if not isinstance(present, Tensor) or list(present.shape) != saved.shape:
            raise self._conflict(saved.local.name, f"of shape {tuple(saved.shape)}", _described(present))
        shard = shard_of(present) or (present, [0] * present.dim())
        if saved.read_overlap_into(*shard) < shard[0].numel():
            for other in {tuple(each.offset): each for each in self._shards_of(saved.local.name)}.values():
                other.read_overlap_into(*shard)

    def _refill(self, present: Any, saved: Any) -> Any:
        """Restore a container in place, since the script may hold on to anything inside it."""
        if isinstance(present, dict) and isinstance(saved, dict):
            _replace_contents(present, {key: self._refill(present.get(key), v) for key, v in saved.items()})
        elif isinstance(present, list) and isinstance(saved, list):
            _replace_contents(present, list(map(self._refill, [*present, *[None] * len(saved)], saved)))
        else:
            return self.loaded(saved, present, least_bytes=0)
        return present

    def _restore_weights(self, model: nn.Module, saved: Mapping[str, Any], prefix: str = "") -> None:
        state = model.state_dict()
        keys = _plain((key, key) for key in state)
        parameters = _plain(model.named_parameters(remove_duplicate=False))
        for name in {**saved, **keys}:
            then, now = saved.get(name), state.get(keys.get(name, ""))
            # A buffer may have changed its shape in training, which its module's own loading follows.
            if name not in saved or name not in keys or (name in parameters and _differs(then, now)):
                raise self._conflict(prefix + name, _described(then), _described(now))
        for name, key in keys.items():
            state[key] = self.loaded(saved[name], state[key], least_bytes=0)
        try:
            model.load_state_dict(state)
        except RuntimeError as error:
            raise ConfigError(f"The model conflicts with {self._source}: {error}") from None

    def _match_groups(
        self, what: str, optimizer: Optimizer, saved: Mapping[str, Any], parameters: Mapping[str, Tensor]
    ) -> None:
        if saved["class"] != type(optimizer).__name__:
            raise self._conflict(what, saved["class"], type(optimizer).__name__)
        # Groups that the script added in an epoch that is now skipped.
        for group in saved["groups"][len(optimizer.param_groups) :]:
            held = set(map(id, parameters_of(optimizer)))
            if all(name in parameters and id(parameters[name]) not in held for name in group):
                optimizer.add_param_group({"params": [parameters[name] for name in group]})
        names = {id(parameter): name for name, parameter in parameters.items()}
        groups = [[names.get(id(p)) for p in group["params"]] for group in optimizer.param_groups]
        if groups != saved["groups"]:
            then, now = (f"groups of {[*map(len, each)]} parameters" for each in (saved["groups"], groups))
            raise self._conflict(what, then, "others" if now == then else now)

    def _restore_optimizer(self, optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
        state = self.loaded(saved["state"], optimizer.state_dict())
        optimizer.load_state_dict(state)
        # torch casts the state to each parameter's dtype, which would round fp32 moments of bf16 weights.
        for group, indices in zip(optimizer.param_groups, state.get("param_groups", ()), strict=False):
            for parameter, index in zip(group["params"], indices["params"], strict=True):
                for key, value in state.get("state", {}).get(index, {}).items():
                    cast = optimizer.state[parameter].get(key)
                    if isinstance(value, Tensor) and isinstance(cast, Tensor) and cast.dtype != value.dtype:
                        optimizer.state[parameter][key] = value.to(cast.device)

    def _conflict(self, what: str, then: object, now: object) -> ConfigError:
        return ConfigError(
            f"The script conflicts with {self._source}: {what} is {then} there, but {now} here. "
            "Give run.attach what was saved, or choose a new run_dir."
        )


def plain_name(name: str) -> str:
    """Drop what torch.compile's wrapper adds to a name, since a run may be resumed without it."""
    return name.replace("_orig_mod.", "")


def _plain(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {plain_name(name): value for name, value in named}


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules by their plain names."""
    return {plain_name(f"{name}.")[:-1]: module for name, module in model.named_modules()}


def _differs(saved: Any, present: Any) -> bool:
    return isinstance(saved, StoredTensor) and is_storable(present) and not saved.fits(present)


def _described(tensor: Any) -> str:
    if not isinstance(tensor, StoredTensor | Tensor):
        return "missing" if tensor is None else "present"
    return f"{str(tensor.dtype).removeprefix('torch.')} of shape {tuple(tensor.shape)}"


def _replace_contents(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(contents)


def saved_state(optimizer: Optimizer) -> dict[str, Any]:
    """Return the optimizer's `state`. A shard also has `rows`: its start and stop in each cut tensor."""
    places = {parameter: index for index, parameter in enumerate(parameters_of(optimizer))}
    if is_zero_redundancy(optimizer):
        state = {places[parameter]: own for parameter, own in _holder_of(optimizer).state.items()}
        return {"state": state_dict_without_hooks(optimizer, Optimizer) | {"state": state}, "rows": {}}
    if (shard := SHARDS.get(optimizer)) is None or shard.ranks == 1:
        return {"state": optimizer.state_dict()}
    cut = {places[each]: span.rows for each, span in shard.own.items() if span.rows and each in places}
    return {
        "state": state_dict_without_hooks(optimizer, type(optimizer)),
        "rows": {index: (rows.start, rows.stop) for index, rows in cut.items()},
    }


def needs_shards(optimizer: Optimizer, saved: Saved) -> bool:
    """Say whether the optimizer's own `load_state_dict` would get too little, or take too much memory."""
    has_fsdp = any(map(is_sharded, parameters_of(optimizer)))
    return is_a_shard(saved) or has_fsdp or optimizer in SHARDS or is_zero_redundancy(optimizer)


def is_a_shard(saved: Saved) -> bool:
    """Say whether other ranks have saved other parts of the state."""
    states = (each for each in saved["state"].get("state", {}).values() if isinstance(each, dict))
    return "rows" in saved or any(isinstance(value, StoredShard) for own in states for value in own.values())


def restore_shard(optimizer: Optimizer, by_rank: Sequence[Saved], loaded: Callable[[Any], Any]) -> None:
    """Give the optimizer the state of the rows that this rank owns. `loaded` reads a value's tensors."""
    holder, shard = _holder_of(optimizer), SHARDS.get(optimizer)
    # Some optimizers keep a count among the parameters' states.
    shared = {key: value for key, value in by_rank[0]["state"]["state"].items() if not isinstance(key, int)}
    settings = loaded({**by_rank[0]["state"], "state": shared})
    holder.state.clear()
    optimizer.load_state_dict(settings)
    is_on_host, held = shard is not None and shard.offloads, set(parameters_of(holder))
    if shard:
        shard.refresh(optimizer)
    groups = [(group, parameter) for group in optimizer.param_groups for parameter in group["params"]]
    for index, (group, parameter) in enumerate(groups):
        parts = [
            (saved.get("rows", {}).get(index), saved["state"]["state"][index])
            for saved in by_rank
            if index in saved["state"]["state"]
        ]
        if not parts or parameter not in (shard.own if shard else held):
            continue
        rows = shard.own[parameter].rows if shard else _local_rows(parameter)
        state = {}
        for key, value in parts[0][1].items():
            device = device_for(key, parameter, group, is_on_host)
            is_cut = rows is not None or parts[0][0] or isinstance(value, StoredShard)
            if is_cut and isinstance(value, StoredTensor | StoredShard) and value.shape:
                stored = dict(_with_rows(span, own[key]) for span, own in parts)
                state[key] = _read_rows(stored, range(len(parameter)) if rows is None else rows, device)
                state[key] = _sharded_as(parameter, state[key])
            else:
                state[key] = moved(loaded(value), device)
        holder.state[parameter] = {
            key: laid_out_as(parameter, value) if isinstance(value, Tensor) else value
            for key, value in state.items()
        }


def _holder_of(optimizer: Any) -> Optimizer:
    """Return the optimizer that has the state, which ZeroRedundancyOptimizer wraps."""
    holder: Optimizer = optimizer.optim if is_zero_redundancy(optimizer) else optimizer
    return holder


def _local_rows(parameter: Tensor) -> range | None:
    shard = shard_of(parameter)
    return shard and range(shard[1][0], shard[1][0] + len(shard[0]))


def _with_rows(span: Any, stored: StoredTensor | StoredShard) -> tuple[range, StoredTensor]:
    """Return the rows that a saved entry of the state has, and its tensor."""
    if isinstance(stored, StoredShard):
        return range(stored.offset[0], stored.offset[0] + stored.local.shape[0]), stored.local
    return range(*span or stored.shape[:1]), stored


def _sharded_as(parameter: Any, rows: Tensor) -> Tensor:
    if not is_sharded(parameter):
        return rows
    sharded: Tensor = type(parameter).from_local(
        rows, parameter.device_mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
    )
    return sharded


def _read_rows(stored: Mapping[range, StoredTensor], rows: range, device: torch.device) -> Tensor:
    first = next(iter(stored.values()))
    tensor = torch.empty(len(rows), *first.shape[1:], dtype=first.dtype, device=device)
    for theirs, saved in stored.items():
        if (start := max(rows.start, theirs.start)) < (stop := min(rows.stop, theirs.stop)):
            target = tensor[start - rows.start : stop - rows.start]
            if saved.order == sorted(saved.order):
                saved.read_part_into(target, (start - theirs.start) * tensor[0].numel())
            else:
                target.copy_(saved.read()[start - theirs.start : stop - theirs.start])
    return tensor
