"""Takes checksums that tell whether tensors have changed or differ between ranks, with one wait for all."""

from collections.abc import Iterable

import torch
from torch import Tensor

from paceline._torch import sum_norm_each, version_of
from paceline.distributed.agreement import digest
from paceline.host_copy import HostCopy
from paceline.tensors import bytes_of, in_memory_order

# By their size in bytes.
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_SAMPLE_NUMEL = 16


def checksums(tensors: Iterable[Tensor], is_portable: bool = False) -> list[tuple[int, ...]]:
    """Return a wrapping sum of each tensor's bits, which sees the smallest change, and its norm.

    The norm sees what that sum cancels, but unlike GPUs round it differently. So where equal tensors must
    give equal checksums on all of them, `is_portable` takes the least and the greatest bits in its place.
    """
    rows: list[tuple[Tensor, ...]] = []
    for view in map(in_memory_order, tensors):
        bits = view.view(INTEGERS[view.element_size()])
        total = bits.sum(dtype=bits.dtype)
        if not view.numel():
            rows.append((total,))
        elif is_portable or not view.is_floating_point() or view.element_size() == 1:
            rows.append((total, *bits.aminmax()))
        else:
            rows.append((total, torch.linalg.vector_norm(view).view(bits.dtype)))
    if not rows:
        return []
    values = iter(HostCopy(torch.stack([each for row in rows for each in row])).wait().tolist())
    return [tuple(next(values) for _ in row) for row in rows]


class Fingerprint:
    """One sum for each tensor, which a GPU takes in a few launches and sends to the host with no wait.

    Unlike GPUs may round their sums differently, so confirm a difference with portable `checksums`.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for view in map(in_memory_order, tensors):
            by_dtype.setdefault(view.dtype, []).append(view)
        self._sums = [HostCopy(torch.stack(sums_of(views))) for views in by_dtype.values()]

    def has_arrived(self) -> bool:
        return all(each.has_arrived() for each in self._sums)

    def digest(self) -> bytes:
        return digest([bytes(bytes_of(each.wait())) for each in self._sums])


def sums_of(views: list[Tensor]) -> list[Tensor]:
    """Return a sum for each view, all of one dtype: of their sizes on a GPU, and otherwise of their bits."""
    dtype = views[0].dtype
    if views[0].is_cuda and dtype.itemsize > 1:
        return sum_norm_each(views, torch.promote_types(dtype, torch.float32))
    bits = INTEGERS[dtype.itemsize]
    return [view.view(bits).sum(dtype=bits) for view in views]


class FrozenChecksums:
    """Notices that a frozen parameter has changed, as an EMA copy does, without reading it at every sync.

    Two cheap signs show when the checksums are worth taking again. torch counts the writes to a tensor, but
    for those through `.data`. A few sampled elements show those too, if they change the whole tensor.
    """

    def __init__(self) -> None:
        self._checksums: dict[str, object] = {}
        self.refresh({})

    def refresh(self, tensors: dict[str, Tensor]) -> None:
        """Watch these tensors from now on. One with no checksum yet counts as changed."""
        self._tensors = tensors
        self._counted = [tensor for tensor in tensors.values() if not tensor.is_inference()]
        self._pieces = [sample_of(tensor) for tensor in tensors.values()]
        self._host_pieces = [bytes_of(piece) for piece in self._pieces if piece.is_cpu]
        self._versions: list[int] | None = None
        self._sample = b""

    def remember(self, changed: Iterable[str] = (), is_suspect: bool = False) -> None:
        """Take the present values as the unchanged ones, but for those named."""
        self._checksums = self._read()
        for name in changed:
            self._checksums.pop(name, None)
        self._note_signs()
        if is_suspect:
            self._versions = None

    def is_suspect(self, may_wait: bool) -> bool:
        """Say whether there is a sign of change. A GPU's sample is read only with `may_wait`."""
        if self._versions != list(map(version_of, self._counted)):
            return True
        return (may_wait or bool(self._host_pieces)) and self._read_sample() != self._sample

    def changed(self) -> tuple[str, ...]:
        """Read every element, and return the names of the tensors that have changed."""
        return tuple(name for name, now in self._read().items() if now != self._checksums.get(name))

    def local_changes(self, is_thorough: bool, may_wait: bool) -> tuple[str, ...]:
        """Return `changed()` if `is_thorough` or if there is a sign of change, and otherwise nothing."""
        if not self._tensors or not (is_thorough or self.is_suspect(may_wait)):
            return ()
        if not (names := self.changed()):
            self._note_signs()
        return names

    def _note_signs(self) -> None:
        self._versions, self._sample = list(map(version_of, self._counted)), self._read_sample()

    def _read_sample(self) -> bytes:
        if len(self._host_pieces) == len(self._pieces):
            return b"".join(self._host_pieces)
        return bytes(bytes_of(HostCopy(torch.cat(self._pieces)).wait()))

    def _read(self) -> dict[str, object]:
        return dict(zip(self._tensors, checksums(self._tensors.values()), strict=True))


def sample_of(tensor: Tensor) -> Tensor:
    """Return a few elements from the middle as bytes, since an embedding's first row may never change."""
    view = in_memory_order(tensor)
    while view.dim() > 1:
        view = view[len(view) // 2]
    piece = view[len(view) // 2 :]
    count = min(len(piece), _SAMPLE_NUMEL) if piece.stride() == (1,) else 1
    return piece.as_strided((count,), (1,)).view(torch.uint8)
