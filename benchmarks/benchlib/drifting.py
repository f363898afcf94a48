"""Moves the ranks' weights apart by a known amount, so that a timed sync can be checked too."""

import functools
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

import paceline

# DiLoCo's first outer step is 0.7 * (1 + 0.9) of the mean change.
DILOCO_GAIN = 1.33
# A rank that kept its own weights would be off by 3e-4 or more. int8 rounds twice, by up to 1.5e-5.
EXACT, ROUNDED = 2e-6, 4e-5


@functools.cache
def _change(width: int) -> Tensor:
    """Return the change to a row of weights. It varies, so that compression has something to round."""
    return 1e-3 * torch.arange(width).cos()


@torch.no_grad()
def drift(weights: Iterable[Tensor]) -> None:
    """Add a known change to the weights, scaled by 1, 3, 5 and so on for each rank."""
    for weight in weights:
        weight.add_(_change(weight.shape[-1]), alpha=1 + 2 * dist.get_rank())


@torch.no_grad()
def after_sync(weights: Iterable[Tensor], gain: float = 1.0) -> list[Tensor]:
    """Return what the weights should be after one `drift` and the first sync."""
    share = gain * dist.get_world_size()  # The mean of 1, 3, 5 and so on.
    return [weight.add(_change(weight.shape[-1]), alpha=share) for weight in weights]


def tolerance_of(rule: paceline.SyncRule) -> float:
    return EXACT if rule.compress == "none" else ROUNDED


@torch.no_grad()
def require_close(name: str, found: Iterable[Tensor], expected: Iterable[Tensor], tolerance: float) -> None:
    for one, other in zip(found, expected, strict=True):
        if not (error := (one - other).abs_().max().item()) <= tolerance:
            raise AssertionError(f"{name} gave values that are off by {error:.2g}, over {tolerance:.2g}.")
