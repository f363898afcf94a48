"""Applies autocast, and scales the loss for fp16."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from paceline._torch import AnyDtypeGradScaler
from paceline.errors import ConfigError
from paceline.tensors import parameters_of

log = logging.getLogger(__name__)

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
Autocast = Callable[[], contextlib.AbstractContextManager[Any]]


def autocast_for(precision: str, device: torch.device) -> Autocast:
    if precision == "fp32":
        return contextlib.nullcontext
    if precision == "bf16" and device.type == "cuda":
        _check_bf16(device)
    return lambda: torch.autocast(device.type, _DTYPES[precision])


def _check_bf16(device: torch.device) -> None:
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return
    if not torch.cuda.is_bf16_supported():
        raise ConfigError(f"precision=bf16 needs a newer GPU than {device}. Set precision=fp16.")
    log.warning(
        "precision=bf16 is only emulated on %s (%s), which is slow. Set precision=fp16.",
        device,
        torch.cuda.get_device_name(device),
    )


class ScalerListener(Protocol):
    """Syncs gradients before the scaler reads them, and hears when the scaler has updated."""

    def before_unscaling(self, optimizer: Optimizer) -> None: ...

    def after_update(self) -> None: ...


class Scaler(AnyDtypeGradScaler):
    """A GradScaler that looks for overflows only in synced gradients, so all ranks skip the same steps."""

    def __init__(self, device: torch.device, enabled: bool, listener: ScalerListener) -> None:
        super().__init__(device.type, enabled=enabled)
        self._listener, self._gradients_device = listener, device
        self._has_seen_gradients = False

    def unscale_(self, optimizer: Optimizer) -> None:
        if self.is_enabled():
            self._listener.before_unscaling(optimizer)
            if self._finds_gradients(optimizer):
                super().unscale_(optimizer)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> float | None:
        if self.is_enabled() and not self._finds_gradients(optimizer) and not (args or kwargs):
            return None
        return super().step(optimizer, *args, **kwargs)

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        if self.is_enabled():
            if self._has_seen_gradients or new_scale is not None:
                super().update(new_scale)
            self._has_seen_gradients = False
            self._listener.after_update()

    def skip_backward(self) -> None:
        """Stand in for `scale`, whose first call creates the scale, since other ranks may send gradients."""
        if self.is_enabled():
            self.scale(torch.zeros((), device=self._gradients_device))

    def _finds_gradients(self, optimizer: Optimizer) -> bool:
        """Say whether there are any. A loss of weight 0 leaves none, and torch's scaler raises then."""
        found = any(parameter.grad is not None for parameter in parameters_of(optimizer))
        self._has_seen_gradients |= found
        return found
