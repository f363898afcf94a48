"""Brings weights and gradients to the host for an optimizer's step, while other parts are being stepped."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from paceline.settings import MiB

# Small enough that the first part's copy and the last one's, which nothing hides, are short.
PART_BYTES = 32 * MiB

# From each parameter to a tensor that has this rank's rows of its weights, and their gradient as `grad`.
Pieces = dict[Tensor, Tensor]


class HostCopies:
    """Copies pieces to pinned host memory and back, on a stream for each direction.

    The weights come down at every step, as the gradients do. A copy that stayed on the host would miss what a
    sync or the script has done to them since.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._down, self._up = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def in_parts(self, pieces: Pieces, part_bytes: float) -> Iterator[tuple[Pieces, bool]]:
        """Yield each part's copies, and whether it is the last. The weights go back before the next."""
        parts, current = _parts_of(pieces, part_bytes), torch.cuda.current_stream(self._device)
        self._down.wait_stream(current)
        coming = self._download(parts[0])
        for number, part in enumerate(parts, start=1):
            copies, arrival = coming
            if number < len(parts):
                coming = self._download(parts[number])
            arrival.synchronize()
            for copy in copies.values():
                copy.grad = laid_out_as(copy, copy.grad)
            yield copies, number == len(parts)
            with torch.cuda.stream(self._up):
                for parameter, piece in part.items():
                    piece.detach().copy_(copies[parameter].detach(), non_blocking=True)
        current.wait_stream(self._up)

    def _download(self, part: Pieces) -> tuple[Pieces, Any]:
        # torch pins the memory for these copies, and uses it again once they are done.
        with torch.cuda.stream(self._down):
            copies = {
                parameter: stand_in(parameter, _to_host(piece), _to_host(piece.grad))
                for parameter, piece in part.items()
            }
        return copies, self._down.record_event()


def stand_in(parameter: Tensor, weights: Tensor, gradient: Tensor | None) -> Tensor:
    """Return a parameter for those weights, with any attributes by which an optimizer knows the real one."""
    vars(piece := nn.Parameter(weights)).update(vars(parameter))
    if gradient is not None and gradient.dtype != piece.dtype:
        piece.grad_dtype = gradient.dtype
    piece.grad = gradient
    return piece


def laid_out_as(piece: Tensor, value: Any) -> Any:
    """Return a dense tensor of the piece's shape with its strides too, since fused kernels assume those."""
    if value.is_sparse or value.shape != piece.shape or (value.is_contiguous() and piece.is_contiguous()):
        return value
    alike = torch.empty_like(piece, dtype=value.dtype, device=value.device)
    return value if alike.stride() == value.stride() else alike.copy_(value)


def _to_host(tensor: Any) -> Tensor:
    copy: Tensor = tensor.detach().to("cpu", non_blocking=True)
    return copy


def _parts_of(pieces: Mapping[Tensor, Tensor], part_bytes: float) -> list[Pieces]:
    parts: list[Pieces] = [{}]
    filled = 0
    for parameter, piece in pieces.items():
        if filled and filled + piece.nbytes > part_bytes:
            parts.append({})
            filled = 0
        parts[-1][parameter] = piece
        filled += piece.nbytes
    return parts
