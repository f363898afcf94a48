"""Divides an optimizer's parameters, once, into the buckets in which their gradients are all-reduced."""

import bisect
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter, itemgetter
from types import NoneType
from typing import NamedTuple

import torch
from torch import Tensor

from paceline._torch import may_share_storage
from paceline.distributed.agreement import digest
from paceline.errors import PacelineError
from paceline.settings import KiB, MiB
from paceline.sync.layout import Chunk
from paceline.sync.transports.base import TransferPlan, Transport
from paceline.tensors import addresses_of, in_memory_order

LEAST_BUCKET_BYTES, _MOST_BUCKET_BYTES, _BUCKETS = 256 * KiB, 25 * MiB, 16
# Where the used parameters vary, each step can bring a new bucket.
_MOST_KEPT_BUCKETS = 256

gradient_of = attrgetter("grad")
_dtype_of, _requires_grad = attrgetter("dtype"), attrgetter("requires_grad")

# A tensor's index, and which of its elements. None stands for the tensor as it is, which needs no view.
_Range = tuple[int, slice | None]


class SameDtype(NamedTuple):
    """The gradients of one dtype in a bucket, as real tensors."""

    tensors: list[Tensor]
    nbytes: int


class Bucket:
    """Parameters whose gradients are combined together, where they lie."""

    def __init__(self, indices: Sequence[int], parameters: list[Tensor], names: list[str]) -> None:
        self.indices, self.parameters, self.names = indices, parameters, names
        # One for each dtype, made by the transports that need them.
        self.plans: dict[torch.dtype, ReusablePlan] = {}
        self._strides: list[tuple[int, ...]] = []
        self._dtypes: list[torch.dtype] = []
        # For each dtype, the places of its gradients in the bucket, and their bytes.
        self._places: list[tuple[list[int], int]] = []
        self._is_plain = False
        # Whether autograd's own gradients have been seen, and were right as they came.
        self.is_trusted = False

    def conform(self, gradients: list[Tensor]) -> None:
        """Replace gradients that lie in memory otherwise than on other ranks, here and on the parameters."""
        has_dtypes = list(map(_dtype_of, gradients)) == self._dtypes
        if has_dtypes and self._is_plain and list(map(Tensor.stride, gradients)) == self._strides:
            return
        self.is_trusted = True
        for place, (parameter, gradient) in enumerate(zip(self.parameters, gradients, strict=True)):
            if gradient.layout is not torch.strided:
                raise PacelineError(
                    f"{self.names[place]} has a sparse gradient, which cannot be synced. "
                    "Build it with sparse=False, or choose sync=average with no warm-up."
                )
            if gradient.is_conj() or not _has_order_of(gradient, parameter):
                gradient = torch.empty_like(parameter, dtype=gradient.dtype).copy_(gradient)
                parameter.grad = gradients[place] = gradient
                self.is_trusted = False
        self._strides = list(map(Tensor.stride, gradients))
        if not has_dtypes:
            self._sort(gradients)
        self.is_trusted &= self._is_plain

    def by_dtype(self, gradients: list[Tensor]) -> list[SameDtype]:
        """Sort gradients that `conform` has seen. Empty ones are left out."""
        if self._is_plain and len(self._places) == 1 and len(self._places[0][0]) == len(gradients):
            return [SameDtype(gradients, self._places[0][1])]
        return [
            SameDtype([_real(gradients[place]) for place in places], size) for places, size in self._places
        ]

    def _sort(self, gradients: list[Tensor]) -> None:
        places: dict[torch.dtype, list[int]] = {}
        for place, gradient in enumerate(gradients):
            if gradient.numel():
                places.setdefault(gradient.dtype.to_real(), []).append(place)
        self._places = [(each, sum(gradients[place].nbytes for place in each)) for each in places.values()]
        self._dtypes, self.plans = list(map(_dtype_of, gradients)), {}
        self._is_plain = not any(dtype.is_complex for dtype in self._dtypes)


# Buckets, each with this step's gradients.
Filled = list[tuple[Bucket, list[Tensor]]]


class ParameterList:
    """What stays true of an optimizer's parameters from step to step. Masks have a bit for each of them."""

    def __init__(self, parameters: list[Tensor], name_of: Callable[[Tensor], str]) -> None:
        self.parameters, self._name_of, self._key = parameters, name_of, _key_of(parameters)
        self.nbytes = sum(parameter.nbytes for parameter in parameters)
        self.trainable = [index for index, parameter in enumerate(parameters) if parameter.requires_grad]
        self.trainable_mask = mask_of(self.trainable)
        self.trainable_digest = digest(hex(self.trainable_mask))
        self._frozen = [parameter for parameter in parameters if not parameter.requires_grad]
        self._buckets: dict[tuple[int, ...], Bucket] = {}

    def describes(self, parameters: list[Tensor]) -> bool:
        return _key_of(parameters) == self._key

    def has_frozen_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self._frozen)

    def with_gradients(self) -> int:
        return mask_of([index for index, each in enumerate(self.parameters) if each.grad is not None])

    def indices_in(self, mask: int) -> list[int]:
        if mask == self.trainable_mask:
            return self.trainable
        return [index for index in range(len(self.parameters)) if mask >> index & 1]

    def bucket(self, indices: Sequence[int]) -> Bucket:
        if (key := tuple(indices)) not in self._buckets:
            if len(self._buckets) >= _MOST_KEPT_BUCKETS:
                self._buckets.clear()
            parameters = [self.parameters[index] for index in key]
            self._buckets[key] = Bucket(key, parameters, list(map(self._name_of, parameters)))
        return self._buckets[key]

    def cut(self, order: list[int]) -> list[Bucket]:
        """Divide the parameters, in that order, into buckets of about equal size."""
        order = [index for index in order if index < len(self.parameters)]
        sizes = [self.parameters[index].nbytes for index in order]
        capacity = capacity_for(sum(sizes))
        buckets: list[list[int]] = []
        filled = capacity
        for index, size in zip(order, sizes, strict=True):
            # A large gradient, such as an embedding's, must not hold back those that came before it.
            if filled >= capacity or size >= capacity:
                buckets.append([])
                filled = 0
            buckets[-1].append(index)
            filled += size
        return list(map(self.bucket, buckets))


def capacity_for(nbytes: int) -> int:
    """Return the size of a bucket. Each costs a launch, and a round trip between the ranks."""
    least_bytes = max(LEAST_BUCKET_BYTES, min(16 * LEAST_BUCKET_BYTES, nbytes // 2))
    return max(least_bytes, min(_MOST_BUCKET_BYTES, nbytes // _BUCKETS))


def has_gaps(gradients: list[Tensor]) -> bool:
    """Say whether a gradient is None. `None in gradients` would compare each tensor with it."""
    return NoneType in map(type, gradients)


def separate(filled: Filled) -> None:
    """Copy each of the buckets' gradients that overlaps another, as those of `a[None] + b[None]` do."""
    shared = [
        (gradient.data_ptr(), bucket, gradients, place)
        for bucket, gradients in filled
        if may_share_storage(gradients)
        for place, gradient in enumerate(gradients)
    ]
    end = 0
    for start, bucket, gradients, place in sorted(shared, key=itemgetter(0)):
        if start < end:
            bucket.parameters[place].grad = gradients[place] = gradients[place].clone()
        else:
            end = start + gradients[place].nbytes


def mask_of(indices: Iterable[int]) -> int:
    return sum(map(int.__lshift__, itertools.repeat(1), indices))


def _key_of(parameters: list[Tensor]) -> tuple[list[int], list[int], list[bool]]:
    """Return what tells one list of parameters from another. A new shape or dtype brings new memory."""
    return list(map(id, parameters)), addresses_of(parameters), list(map(_requires_grad, parameters))


def _has_order_of(gradient: Tensor, parameter: Tensor) -> bool:
    if gradient.is_contiguous() and parameter.is_contiguous():
        return True
    return gradient.stride() == torch.empty_like(parameter, device="meta").stride()


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class ReusablePlan:
    """A transfer plan that is made once and serves each step's new gradients, which have the same shapes.

    It cuts stand-ins that hold no memory, and notes which part of which tensor each piece stands for.
    """

    def __init__(self, transport: Transport, tensors: list[Tensor], is_compressed: bool) -> None:
        """Plan for tensors that are real, dense and not empty, and have one dtype."""
        sizes = [tensor.numel() for tensor in tensors]
        starts = [0, *itertools.accumulate(sizes)]
        stand_ins = torch.empty(starts[-1], dtype=tensors[0].dtype, device="meta").split_with_sizes(sizes)
        self._plan = transport.plan(stand_ins, divide_first=True)
        self._stand_ins = self._plan.views
        self._plan.is_staged_twice &= not is_compressed  # A compressor stages once.

        def range_of(piece: Tensor, is_alone: bool) -> _Range:
            index = bisect.bisect(starts, offset := int(piece.storage_offset())) - 1
            if piece.numel() == sizes[index] and tensors[index].is_contiguous() and not is_alone:
                return index, None
            return index, slice(offset - starts[index], offset - starts[index] + piece.numel())

        chunks = self._plan.chunks
        parts = chunks if transport.packs_whole_chunks else [own for chunk in chunks for own in chunk.slices]
        self._parts: list[tuple[Chunk, list[_Range]]] = [
            (part, [range_of(piece, len(part.pieces) == 1) for piece in part.pieces]) for part in parts
        ]
        self._cut = {index for _, ranges in self._parts for index, span in ranges if span is not None}
        for part, _ in self._parts:
            part.keeps_pieces = False

    @contextlib.contextmanager
    def bound_to(self, tensors: list[Tensor]) -> Iterator[TransferPlan]:
        flats = {index: in_memory_order(tensors[index]) for index in self._cut}
        for part, ranges in self._parts:
            part.pieces = [tensors[index] if span is None else flats[index][span] for index, span in ranges]
        self._plan.views = tensors
        try:
            yield self._plan
        finally:
            self._plan.views = self._stand_ins
            for part, _ in self._parts:
                part.pieces = []
