"""Serves the collectives that a script calls: `run.all_reduce`, `run.gather` and `run.main_first`."""

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.distributed.agreement import require_same
from paceline.distributed.group import Group
from paceline.errors import PacelineError
from paceline.settings import check_choice
from paceline.sync.coordinator import Coordinator, Op
from paceline.sync.layout import summing_dtype

T = TypeVar("T")

_OPS = {"sum": "SUM", "mean": "SUM", "max": "MAX", "min": "MIN", "prod": "PRODUCT"}
_ALIASES = {"avg": "mean", "average": "mean", "product": "prod"}


class Collectives:
    """Implements `run.all_reduce`, `run.gather` and `run.main_first`, each behind a check-in."""

    def __init__(self, group: Group, coordinator: Coordinator) -> None:
        self._group, self._coordinator = group, coordinator

    def all_reduce(self, value: Any, op: Any) -> Tensor:
        group, tensor = self._group, _as_tensor(value)
        op = check_choice(
            "run.all_reduce: op", getattr(getattr(op, "op", op), "name", op), (*_OPS,), _ALIASES
        )
        call = {
            "op": op,
            "shape": tuple(tensor.shape),
            "dtype": str(tensor.dtype),
            "device": tensor.device.type,
        }
        calls = self._coordinator.all_gather(Op.ALL_REDUCE, call)
        require_same(calls, "arguments to run.all_reduce", "Pass alike tensors, or use run.gather.")
        dtype = tensor.dtype
        if op == "mean" and not (dtype.is_floating_point or dtype.is_complex):
            dtype = torch.float64
        elif dtype == torch.bool and op == "sum":
            dtype = torch.int64
        over_nccl = tensor.is_cuda and group.worker.backend == "nccl"
        device, wide = group.device if over_nccl else torch.device("cpu"), summing_dtype(dtype, exact=False)
        total = tensor.to(device, wide, copy=True, memory_format=torch.contiguous_format)
        if group.size > 1 and total.numel():
            flat = torch.view_as_real(total) if total.is_complex() else total
            if over_nccl:
                dist.all_reduce(flat, getattr(dist.ReduceOp, _OPS[op]), group=group.nccl)
            else:
                group.host.wait_for_collective(
                    group.host.gloo.allreduce(flat, getattr(dist.ReduceOp, _OPS[op]))
                )
        return (total.div_(group.size) if op == "mean" else total).to(tensor.device, dtype)

    def gather(self, value: T) -> list[T]:
        self._coordinator.all_gather(Op.GATHER)
        try:
            return self._group.all_gather_tensors(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise PacelineError(
                f"run.gather cannot send this {type(value).__name__}: {error}. Pass tensors or plain data."
            ) from error

    @contextlib.contextmanager
    def main_first(self) -> Iterator[None]:
        goes_first = self._group.worker.launch.local_rank == 0
        if not goes_first:
            self._coordinator.all_gather(Op.MAIN_FIRST)
        yield
        if goes_first:
            self._coordinator.all_gather(Op.MAIN_FIRST)


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    try:
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise PacelineError(
            f"run.all_reduce got a {type(value).__name__}. Pass a tensor or a number, or use run.gather."
        ) from None
