"""The sizes of a model's parameters, gradients and optimizer state, taken from the tensors themselves."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from paceline.tensors import tensors_in


def total_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """The size of `tensors`. Those that are tied count once."""
    sizes = {(tensor.device, tensor.data_ptr(), tensor.nbytes) for tensor in tensors}
    return sum(size for _, _, size in sizes)


def no_sizes() -> dict[str, int]:
    return {"parameters": 0, "gradients": 0, "optimizer": 0}


def owning(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Those that are not slices of something far larger, such as a whole data set."""
    dense = tensors_in(list(tensors))
    return [tensor for tensor in dense if tensor.untyped_storage().nbytes() <= 2 * tensor.nbytes]


def _moments_of(optimizer: Optimizer, group: dict[str, Any]) -> int:
    """At least how many copies of its parameters one of torch's own optimizers keeps."""
    if not type(optimizer).__module__.startswith("torch."):
        return 0
    return 2 if "betas" in group else int(bool(group.get("momentum")))


class ModelTensors:
    """Remembers the largest size seen of each kind. It leaves no hook or attribute on the model."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: Sequence[Optimizer],
        device: torch.device,
        on_error: Callable[[Exception], None],
    ) -> None:
        self.sizes = no_sizes()
        self._model, self._optimizers, self._device = model, list(optimizers), device
        self._on_error = on_error
        # Between iterations the gradients are usually None. They exist before a step, or, where the
        # optimizer calls a closure, after it.
        self._hooks = {
            id(optimizer): (
                optimizer.register_step_pre_hook(self._at_step),
                optimizer.register_step_post_hook(self._at_step),
            )
            for optimizer in dict.fromkeys(optimizers)
        }
        self._stepped: set[int] = set()
        self._steps_unseen = False

    @property
    def parameter_bytes(self) -> int:
        return total_bytes(tensors_in(list(self._model.parameters())))

    def all(self) -> list[torch.Tensor]:
        return list(tensors_in([self._by_kind(), list(self._model.buffers())]))

    def measure(self) -> None:
        for kind, size in self.now().items():
            # Parameters follow a later `model.to(dtype)`.
            self.sizes[kind] = size if kind == "parameters" else max(size, self.sizes[kind])
        if self._steps_unseen and not self.sizes["gradients"]:
            trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
            self.sizes["gradients"] = total_bytes(tensors_in(trained))

    def now(self) -> dict[str, int]:
        return {
            kind: total_bytes(tensor for tensor in tensors_in(values) if tensor.device == self._device)
            for kind, values in self._by_kind().items()
        }

    def expected(self) -> dict[str, int]:
        """The sizes once every trained parameter has a gradient and its optimizer's state."""
        trained_bytes = total_bytes(p for p in self._model.parameters() if p.requires_grad)
        state_bytes = sum(
            _moments_of(optimizer, group) * total_bytes(p for p in group["params"] if p.requires_grad)
            for optimizer in self._optimizers
            for group in optimizer.param_groups
        )
        return self.sizes | {
            "gradients": trained_bytes,
            "optimizer": max(state_bytes, self.sizes["optimizer"]),
        }

    def unhook_stepped(self) -> None:
        """Leave alone each optimizer that has been seen to step, so that its later steps cost nothing."""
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
            "gradients": [parameter.grad for parameter in parameters],
            "optimizer": [optimizer.state for optimizer in self._optimizers],
        }

    def _at_step(self, optimizer: Optimizer, *_: object) -> None:
        # Measuring inside a compiled step would break its graph. The trained parameters' size stands in.
        if torch.compiler.is_compiling():
            self._steps_unseen = True
            return
        self._stepped.add(id(optimizer))
        try:
            self.measure()
        except Exception as error:
            self._on_error(error)
