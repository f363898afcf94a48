"""What a user's own code does with all ranks: reducing, gathering, and taking turns."""

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.distributed.agreement import require_same
from paceline.distributed.world import World
from paceline.errors import PacelineError
from paceline.settings import check_choice
from paceline.sync import meetings
from paceline.sync.layout import summing_dtype
from paceline.sync.meetings import Meetings

T = TypeVar("T")

_OPS = {"sum": "SUM", "mean": "SUM", "max": "MAX", "min": "MIN", "prod": "PRODUCT"}
_ALIASES = {"avg": "mean", "average": "mean", "product": "prod"}


class Collectives:
    def __init__(self, world: World, meetings: Meetings) -> None:
        self._world, self._meetings = world, meetings

    def all_reduce(self, value: Any, op: Any) -> Tensor:
        world, tensor = self._world, _as_tensor(value)
        op = check_choice(
            "run.all_reduce: op", getattr(getattr(op, "op", op), "name", op), (*_OPS,), _ALIASES
        )
        call = {
            "op": op,
            "shape": tuple(tensor.shape),
            "dtype": str(tensor.dtype),
            "device": tensor.device.type,
        }
        calls = self._meetings.meet(meetings.REDUCING, call)
        require_same(calls, "arguments to run.all_reduce", "Pass alike tensors, or use run.gather.")
        dtype = tensor.dtype
        if op == "mean" and not (dtype.is_floating_point or dtype.is_complex):
            dtype = torch.float64
        elif dtype == torch.bool and op == "sum":
            dtype = torch.int64
        over_nccl = tensor.is_cuda and world.backend == "nccl"
        device, wide = world.device if over_nccl else torch.device("cpu"), summing_dtype(dtype, exact=False)
        total = tensor.to(device, wide, copy=True, memory_format=torch.contiguous_format)
        if world.size > 1 and total.numel():
            flat = torch.view_as_real(total) if total.is_complex() else total
            if over_nccl:
                dist.all_reduce(flat, getattr(dist.ReduceOp, _OPS[op]), group=world.nccl)
            else:
                world.link.wait_patiently(world.link.group.allreduce(flat, getattr(dist.ReduceOp, _OPS[op])))
        return (total.div_(world.size) if op == "mean" else total).to(tensor.device, dtype)

    def gather(self, value: T) -> list[T]:
        self._meetings.meet(meetings.GATHERING)
        try:
            return self._world.gather_values(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise PacelineError(
                f"run.gather cannot send this {type(value).__name__}: {error}. Pass tensors or plain data."
            ) from error

    @contextlib.contextmanager
    def main_first(self) -> Iterator[None]:
        goes_first = self._world.launch.local_rank == 0
        if not goes_first:
            self._meetings.meet(meetings.TAKING_TURNS)
        yield
        if goes_first:
            self._meetings.meet(meetings.TAKING_TURNS)


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    try:
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise PacelineError(
            f"run.all_reduce got a {type(value).__name__}. Pass a tensor or a number, or use run.gather."
        ) from None
