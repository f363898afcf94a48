"""What an optimizer's step will take, found before its first one by stepping a twin that has shapes alone."""

import inspect
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline.memory.tensor_meter import TensorMeter


class Appetite(NamedTuple):
    state_bytes: int = 0
    # What the step takes beside its state, and gives back.
    passing_bytes: int = 0


def foresee(optimizer: Optimizer) -> Appetite:
    """Only torch's own optimizers are foreseen. Another's twin could share state with the real one."""
    kind = type(optimizer)
    if not kind.__module__.startswith("torch.optim."):
        return Appetite()
    twin = object.__new__(kind)
    groups = [_twin_group(group) for group in optimizer.param_groups]
    vars(twin).update(vars(optimizer), state=defaultdict(dict), param_groups=groups)
    meter = TensorMeter(torch.device("meta"))
    meter.start()
    try:
        with torch.no_grad():
            inspect.unwrap(kind.step)(twin)
    except Exception:
        return Appetite()  # It needs a closure, sparse gradients or the values themselves.
    finally:
        meter.stop()
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    return Appetite(meter.live_bytes, 0 if is_fused else meter.peak_bytes - meter.live_bytes)


def _twin_group(group: dict[str, Any]) -> dict[str, Any]:
    trained = [parameter for parameter in group["params"] if parameter.grad is not None]
    twins = [torch.empty_like(parameter, device="meta") for parameter in trained]
    for twin in twins:
        twin.grad = torch.empty_like(twin)
    is_on_gpu = any(parameter.is_cuda for parameter in trained)
    settings = {key: float(value) if isinstance(value, Tensor) else value for key, value in group.items()}
    foreach = is_on_gpu if group.get("foreach") is None else group["foreach"]
    return settings | {"params": twins, "foreach": foreach, "fused": False, "capturable": False}
