"""The few things that the tape does with raw storages, which torch offers only through private calls."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import FakeTensor

_PLAIN_TYPES = (Tensor, torch.nn.Parameter, FakeTensor)
_META = torch.device("meta")
_SAMPLE_STRIDE = 61


def is_wrapper(kind: Any) -> bool:
    """Whether a subclass of Tensor runs its ops itself, on other tensors."""
    return kind not in _PLAIN_TYPES and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a storage, a dtype and a geometry say all that there is to say of it."""
    return (
        (type(tensor) in _PLAIN_TYPES or not is_wrapper(type(tensor)))
        and torch._C._has_storage(tensor)
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not (tensor.is_inference() or tensor._is_zerotensor())
    )


def is_lent(storage: UntypedStorage) -> bool:
    """Whether NumPy or another library has this memory too. torch can then no longer resize it."""
    return not (storage.resizable() or storage.is_shared())


def is_unshared(storage: UntypedStorage) -> bool:
    """Whether no tensor uses it, so that only Python's references keep it alive."""
    return bool(torch._C._storage_Use_Count(storage._cdata) == 1)


def view_of(
    storage: UntypedStorage,
    dtype: torch.dtype,
    device: torch.device,
    geometry: tuple[int, Sequence[int], Sequence[int]],
) -> Tensor:
    """`geometry` is an offset, a shape and strides. No mode needs to see this, but that of fake tensors."""
    with contextlib.nullcontext() if storage.device == _META else torch._C._DisableTorchDispatch():
        return torch.empty(0, dtype=dtype, device=device).set_(storage, *geometry)


def whole(storage: UntypedStorage, device: torch.device, dtype: torch.dtype = torch.uint8) -> Tensor:
    return view_of(storage, dtype, device, (0, (storage.nbytes() // dtype.itemsize,), (1,)))


def alias_of(tensor: Tensor) -> Tensor:
    """It shares the tensor's data and version counter, and has no history."""
    with _unseen(tensor):
        return tensor.detach()


def hollow_alias_of(tensor: Tensor) -> Tensor:
    """It shares the version counter alone."""
    with _unseen(tensor):
        alias = tensor.detach()
        alias.data = alias.new_empty(0)
    return alias


def _unseen(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Passing by the dispatch modes saves most of a call's time. A subclass needs its own dispatch."""
    return torch._C._DisableTorchDispatch() if type(tensor) is Tensor else contextlib.nullcontext()


def digest_of(storage: UntypedStorage, device: torch.device) -> int:
    """A sum of the bits, in their own width so that nothing is copied. A sample counts thrice, for order."""
    dtype = next(
        each for each in (torch.int64, torch.int32, torch.uint8) if storage.nbytes() % each.itemsize == 0
    )
    words = whole(storage, device, dtype)
    return int(words.sum(dtype=dtype).add_(words[::_SAMPLE_STRIDE].sum(dtype=dtype), alpha=2))


def digest_of_elements(tensor: Tensor) -> int:
    """Like `digest_of`, but without the gaps that the tensor leaves in its storage."""
    has_gaps = tensor.nbytes < tensor.untyped_storage().nbytes()
    return digest_of((tensor.clone() if has_gaps else tensor).untyped_storage(), tensor.device)


@functools.cache
def can_digest(device: torch.device) -> bool:
    """False on a device that keeps shapes and computes nothing."""
    known = torch.tensor([3, 5, 11], device=device)
    return digest_of(known.untyped_storage(), device) == 25


def stream_of(device: torch.device) -> int:
    return int(torch._C._cuda_getCurrentRawStream(device.index)) if device.type == "cuda" else 0
