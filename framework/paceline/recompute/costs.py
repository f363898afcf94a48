"""Estimates what an op costs: its FLOPs, and its time on a nominal device.

The time only ranks plans. It is modelled and not measured, so that every rank and every run ranks them alike.
"""

from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from paceline.recompute.ops import OpKind
from paceline.tensors import tensors_in

# The arithmetic that a device does in the time that it takes to move one byte: on a CPU or in a GPU's
# fp32 units, in TF32, and in 16 bits. The last two are an A100's.
_PLAIN, _TF32, _HALF = 12.0, 100.0, 200.0
# Starting an op takes as long as moving this many bytes.
_LAUNCH_BYTES = 20_000
_CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


class OpCost(NamedTuple):
    """The FLOPs and the modelled time of one call of an op."""

    flops: float
    # In units of the time that one byte takes to move.
    time: float


def cost_of(op: Any, kind: OpKind, args: Any, kwargs: dict[str, Any], result: Any) -> OpCost:
    """Return the cost of a call: its launch, and the longer of its arithmetic and its memory traffic."""
    tensors = [each for each in tensors_in([args, result]) if not each.is_nested]
    if not tensors or "empty" in kind.name:
        return OpCost(0, _LAUNCH_BYTES)
    flops = _flops(op, kind, args, kwargs, result)
    moved_bytes = sum(each.numel() * each.element_size() for each in tensors)
    return OpCost(flops, _LAUNCH_BYTES + max(flops / _flops_per_byte(kind, tensors[0]), moved_bytes))


def _flops(op: Any, kind: OpKind, args: Any, kwargs: dict[str, Any], result: Any) -> float:
    """Count the FLOPs of a matrix product, convolution or attention. Other ops give 0."""
    # torch's counter lacks the CPU's attention.
    if kind.name.startswith(_CPU_ATTENTION):
        is_backward = kind.name.endswith("backward")
        query, key = args[is_backward : is_backward + 2]
        return float((10 if is_backward else 4) * query.numel() * key.shape[-2])
    count = flop_registry.get(getattr(op, "overloadpacket", None))
    try:
        return float(count(*args, **kwargs, out_val=result)) if count else 0.0
    except Exception:
        return 0.0  # torch's formulas assert shapes that some valid calls do not have.


def _flops_per_byte(kind: OpKind, tensor: torch.Tensor) -> float:
    if not tensor.is_cuda:
        return _PLAIN
    if tensor.element_size() < 4:
        return _HALF
    backends: Any = torch.backends
    uses_cudnn = "convolution" in kind.name and backends.cudnn.enabled
    precision = (backends.cudnn.conv if uses_cudnn else backends.cuda.matmul).fp32_precision
    return _TF32 if precision == "tf32" else _PLAIN
