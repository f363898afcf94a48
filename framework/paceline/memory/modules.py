"""Which modules hold the activations, measured over one forward pass."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from paceline.records.memory import ModuleMemory
from paceline.tensors import tensors_in

_MOST_MODULES = 10


class ModuleProbe:
    """A module is charged with what memory grows by while it runs, less its output if that is freed later."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        allocated_bytes: Callable[[], int],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._named = {id(module): (name, type(module).__name__) for name, module in model.named_modules()}
        self._device, self._allocated_bytes, self._on_error = device, allocated_bytes, on_error
        self._held: Counter[int | None] = Counter()
        self._running: list[int | None] = [None]
        self._outputs: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._last_bytes = allocated_bytes()
        self._hooks = [
            register_module_forward_pre_hook(self._before),
            register_module_forward_hook(self._after, always_call=True),
        ]

    def finish(self) -> list[ModuleMemory]:
        for hook in self._hooks:
            hook.remove()
        self._outputs.clear()
        held = [(key, size) for key, size in self._held.most_common() if key is not None and size > 0]
        return [
            ModuleMemory(self._named[key][0] or "(the model itself)", self._named[key][1], size)
            for key, size in held[:_MOST_MODULES]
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
                        self._follow(storage, id(module))

    def _charge(self) -> None:
        try:
            now_bytes = self._allocated_bytes()
        except Exception as error:
            self._on_error(error)
        else:
            self._held[self._running[-1]] += now_bytes - self._last_bytes
            self._last_bytes = now_bytes

    def _follow(self, storage: torch.UntypedStorage, maker: int) -> None:
        key, size = id(storage), storage.nbytes()

        def refund(_: object) -> None:
            self._outputs.pop(key, None)
            self._held[maker] -= size
            self._held[self._running[-1]] += size

        self._outputs[key] = weakref.ref(storage, refund)
