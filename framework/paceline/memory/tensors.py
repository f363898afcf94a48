"""Measures what a model holds: parameters, gradients, optimizer state, and each module's activations."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer

from paceline._torch import local_part_of
from paceline.memory.meter import ErrorTrap, Meter
from paceline.optimizer.shard import SHARDS, stepped_on_device
from paceline.records.memory import ModuleMemory
from paceline.tensors import tensors_in

_MAX_MODULES = 10


def total_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Return the size of `tensors`. Those that are tied count once."""
    sizes = {(tensor.device, tensor.data_ptr(), tensor.nbytes) for tensor in map(local_part_of, tensors)}
    return sum(size for _, _, size in sizes)


def zero_sizes() -> dict[str, int]:
    return {"parameters": 0, "gradients": 0, "optimizer": 0}


def owning(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return the tensors that are not slices of something far larger, such as a whole data set."""
    dense = tensors_in(list(tensors))
    return [tensor for tensor in dense if tensor.untyped_storage().nbytes() <= 2 * tensor.nbytes]


def _state_copies(optimizer: Optimizer, group: dict[str, Any]) -> int:
    """Return at least how many copies of its parameters one of torch's own optimizers keeps."""
    if not type(optimizer).__module__.startswith("torch."):
        return 0
    return 2 if "betas" in group else int(bool(group.get("momentum")))


class ModelTensors:
    """Keeps in `sizes` the largest parameters, gradients and optimizer state seen on the device.

    No hook or attribute is left on the model.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: Sequence[Optimizer],
        device: torch.device,
        errors: ErrorTrap,
    ) -> None:
        self.sizes = zero_sizes()
        self._model, self._optimizers, self._device = model, list(optimizers), device
        self._errors = errors
        # Between steps the gradients are usually None. They exist before an optimizer step, or, where the
        # optimizer calls a closure, after it.
        self._hooks = {
            id(optimizer): (
                optimizer.register_step_pre_hook(self._at_optimizer_step),
                optimizer.register_step_post_hook(self._at_optimizer_step),
            )
            for optimizer in dict.fromkeys(optimizers)
        }
        self._stepped: set[int] = set()
        self._steps_are_compiled = False

    @property
    def parameter_bytes(self) -> int:
        return total_bytes(tensors_in(list(self._model.parameters())))

    def all(self) -> list[torch.Tensor]:
        """Return the parameters, gradients, optimizer state and buffers."""
        return list(tensors_in([self._by_kind(), list(self._model.buffers())]))

    def measure(self) -> None:
        """Update `sizes`."""
        for kind, size in self.current().items():
            # Parameters follow a later `model.to(dtype)`.
            self.sizes[kind] = size if kind == "parameters" else max(size, self.sizes[kind])
        if self._steps_are_compiled and not self.sizes["gradients"]:
            trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
            self.sizes["gradients"] = total_bytes(tensors_in(trained))

    def current(self) -> dict[str, int]:
        """Return the sizes at this moment."""
        return {
            kind: total_bytes(tensor for tensor in tensors_in(values) if tensor.device == self._device)
            for kind, values in self._by_kind().items()
        }

    def expected(self) -> dict[str, int]:
        """Return the sizes once every trained parameter has a gradient and its optimizer's state."""
        trained_bytes = total_bytes(p for p in self._model.parameters() if p.requires_grad)
        state_bytes = sum(
            _state_copies(optimizer, group)
            * total_bytes(stepped_on_device(optimizer, (p for p in group["params"] if p.requires_grad)))
            for optimizer in self._optimizers
            for group in optimizer.param_groups
        )
        return self.sizes | {
            "gradients": trained_bytes,
            "optimizer": max(state_bytes, self.sizes["optimizer"]),
        }

    def unhook_stepped(self) -> None:
        """Unhook each optimizer that has been seen to step, so that its later steps cost nothing."""
        while self._stepped:
            for hook in self._hooks.pop(self._stepped.pop(), ()):
                hook.remove()

    def close(self) -> None:
        self._stepped.update(self._hooks)
        self.unhook_stepped()

    def _by_kind(self) -> dict[str, list[object]]:
        parameters = list(self._model.parameters())
        return {
            "parameters": [*parameters],
            "gradients": [
                *(parameter.grad for parameter in parameters),
                *(SHARDS[each].gradients for each in self._optimizers if each in SHARDS),
            ],
            "optimizer": [optimizer.state for optimizer in self._optimizers],
        }

    def _at_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        # Measuring would break the compiled graph, so the trained parameters' size stands in.
        if torch.compiler.is_compiling():
            self._steps_are_compiled = True
            return
        self._stepped.add(id(optimizer))
        with self._errors:
            self.measure()


class ModuleProfiler:
    """Measures which modules hold the activations, from its construction until `finish`.

    A module is charged with what memory grows by while it runs, less its output if that is freed later.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        meter: Meter,
        errors: ErrorTrap,
    ) -> None:
        self._named = {id(module): (name, type(module).__name__) for name, module in model.named_modules()}
        self._device, self._meter, self._errors = device, meter, errors
        self._held: Counter[int | None] = Counter()
        self._running: list[int | None] = [None]
        self._outputs: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._last_bytes = meter.tensor_bytes() or 0
        self._hooks = [
            register_module_forward_pre_hook(self._before),
            register_module_forward_hook(self._after, always_call=True),
        ]

    def finish(self) -> list[ModuleMemory]:
        """Remove the hooks, and return the modules that hold the most."""
        for hook in self._hooks:
            hook.remove()
        self._outputs.clear()
        held = [(key, size) for key, size in self._held.most_common() if key is not None and size > 0]
        return [
            ModuleMemory(self._named[key][0] or "(the model itself)", self._named[key][1], size)
            for key, size in held[:_MAX_MODULES]
        ]

    def _before(self, module: nn.Module, inputs: Any) -> None:
        if not torch.compiler.is_compiling() and id(module) in self._named:
            self._charge()
            self._running.append(id(module))

    def _after(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and self._running[-1] == id(module):
            self._charge()
            self._running.pop()
            # The wrappers of torch.func have no storage.
            with contextlib.suppress(RuntimeError):
                given = {id(tensor.untyped_storage()) for tensor in tensors_in(inputs)}
                for storage in (t.untyped_storage() for t in tensors_in(output) if t.device == self._device):
                    if id(storage) not in given and id(storage) not in self._outputs:
                        self._refund_when_freed(storage, id(module))

    def _charge(self) -> None:
        with self._errors:
            now_bytes = self._meter.tensor_bytes() or 0
            self._held[self._running[-1]] += now_bytes - self._last_bytes
            self._last_bytes = now_bytes

    def _refund_when_freed(self, storage: torch.UntypedStorage, maker: int) -> None:
        key, size = id(storage), storage.nbytes()

        def refund(_: object) -> None:
            self._outputs.pop(key, None)
            self._held[maker] -= size
            self._held[self._running[-1]] += size

        self._outputs[key] = weakref.ref(storage, refund)
