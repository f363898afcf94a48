"""Backing up local weights while the consensus model takes their place for an evaluation."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from typing import IO

import torch
from torch import Tensor

from paceline.settings import MiB
from paceline.sync.layout import cut, partition_by_dtype
from paceline.tensors import bytes_of, in_memory_order

log = logging.getLogger(__name__)


@contextlib.contextmanager
def backed_up(tensors: list[Tensor], device: torch.device) -> Iterator[None]:
    """Give the tensors their present values back afterwards, bit for bit.

    Up to 1 MiB waits on its device, and more of a GPU's in host memory. For a CPU rank that would be a
    second model, so they wait in a nameless file, which the system keeps in its cache while there is room.
    """
    views = [in_memory_order(tensor) for tensor in tensors]
    with contextlib.ExitStack() as restore:
        if sum(view.nbytes for view in views) <= MiB:
            _back_up_beside(views, restore)
        elif not (device.type == "cpu" and _back_up_in_file(views, restore)):
            for view in views:
                restore.callback(view.copy_, view.to("cpu", copy=True))
        yield


def _back_up_beside(views: list[Tensor], restore: contextlib.ExitStack) -> None:
    """Keep the copies on their own device, where BatchNorm's many buffers take a launch or two."""
    for device in {view.device for view in views}:
        for partition in partition_by_dtype(
            [view for view in views if view.device == device], 1, False, granule_numel=MiB
        ):
            partition.pack(flat := torch.empty(partition.numel, dtype=partition.dtype, device=device))
            restore.callback(partition.unpack, flat)


def _back_up_in_file(views: list[Tensor], restore: contextlib.ExitStack) -> bool:
    pieces = [piece for chunk in cut(views, MiB, ranks=1, exact=False) for piece in chunk.pieces]
    try:
        with contextlib.ExitStack() as attempt:
            file = attempt.enter_context(tempfile.TemporaryFile())
            for piece in pieces:
                values = piece.contiguous()
                file.write(bytes_of(values))
            file.flush()
            restore.push(attempt.pop_all())
    except OSError as error:
        log.info("Local weights wait in memory, since a temporary file failed: %s", error)
        return False
    restore.callback(_read_back, file, pieces)
    return True


def _read_back(file: IO[bytes], pieces: list[Tensor]) -> None:
    file.seek(0)
    for piece in pieces:
        values = torch.frombuffer(bytearray(file.read(piece.nbytes)), dtype=piece.dtype)
        piece.copy_(values.view(piece.shape))
