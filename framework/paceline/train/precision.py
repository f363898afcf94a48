"""Autocast, and loss scaling for fp16."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from paceline.errors import ConfigError

log = logging.getLogger(__name__)

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
Context = Callable[[], contextlib.AbstractContextManager[Any]]


def autocast_for(precision: str, device: torch.device) -> Context:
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


class Scaler(torch.amp.GradScaler):
    """It looks for overflows only after the gradients are synced, so that all ranks skip the same steps."""

    def __init__(self, device: torch.device, enabled: bool) -> None:
        super().__init__(device.type, enabled=enabled)
        self.before_unscaling: Callable[[Optimizer], None] = lambda _: None
        self.after_update: Callable[[], None] = lambda: None

    def unscale_(self, optimizer: Optimizer) -> None:
        if self.is_enabled():
            self.before_unscaling(optimizer)
        super().unscale_(optimizer)

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        if self.is_enabled():
            super().update(new_scale)
            self.after_update()

    def _unscale_grads_(self, optimizer: Optimizer, inv_scale: Any, found_inf: Any, allow_fp16: bool) -> Any:
        """torch refuses fp16 weights here, though scaling still protects their backward pass."""
        return super()._unscale_grads_(optimizer, inv_scale, found_inf, True)
