"""Finds torch's FSDP2 in a model, without importing it, which is slow."""

import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

NOT_SHARDED = (
    "{} is trained but not sharded, so FSDP would leave each rank its own gradient. Call fully_shard on the "
    "whole model too, after its layers and before run.attach, and with no ignored_params."
)


def fsdp_modules_in(model: nn.Module) -> list[Any]:
    """Return the modules that `fully_shard` has been called on."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [module for module in model.modules() if isinstance(module, kind)]


def reshard_modules(modules: Iterable[Any]) -> None:
    """Put each module's shards back in the place of its gathered parameters. It makes no collective."""
    for module in modules:
        module.reshard()
