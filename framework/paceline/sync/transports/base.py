"""Defines `Transport`: it reduce-scatters a model, lets each owner update its slice, and all-gathers it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from paceline.sync.layout import Chunk, by_owner, divide, largest_magnitudes, partition_by_dtype
from paceline.tensors import local_views

# Turns the mean of this rank's slice of a chunk into the goal that all ranks move towards.
Update = Callable[[Chunk, Tensor], Tensor]
Wait = Callable[[], None]

# Owners get large tensors in multiples of this, whatever the transport.
_GRANULE_NUMEL = 2**18
# A multiple of every codec's block, so that the size of a chunk has no effect on how values are coded.
_ALIGNED_NUMEL = 1152


class NotFinite(Exception):
    """A rank's values hold NaN or infinity. They have reached no other rank's tensors."""

    def __init__(self, rank: int, view: Tensor) -> None:
        """`view` is part of this rank's own copy of the tensor."""
        super().__init__()
        self.rank, self.view = rank, view


@dataclass
class TransferPlan:
    """Tensors cut into chunks for one transport. The plan stays valid as long as they keep their storage."""

    views: list[Tensor]
    chunk_bytes: int
    ranks: int
    # Sum fp32 in fp64, so that values on which the ranks agree stay as they are.
    exact: bool
    # Sum the ranks' shares, as DistributedDataParallel does, so that two ranks match it bit for bit.
    divide_first: bool = False
    fragments: int = 1
    # Whether the ranks keep state for the elements that they own. If not, the chunks may choose the owners.
    has_state: bool = False
    # Whether one buffer holds a chunk both as it is summed and, where that differs, in its own dtype.
    is_staged_twice: bool = False
    # For slices of a model, whose fragments are the whole model's: where each begins in it, and its end.
    bounds: list[int] | None = None
    _large_chunks: tuple[tuple[int, bool], list[Chunk]] | None = field(default=None, init=False)

    @cached_property
    def partitions(self) -> list[Chunk]:
        """The elements of each fragment and dtype, with their owners."""
        if self.fragments > 1:
            return [partition for part in self.by_fragment for partition in part.partitions]
        granule_numel = _GRANULE_NUMEL if self.has_state else self.chunk_bytes // 4 // self.ranks
        partitions = partition_by_dtype(self.views, self.ranks, self.exact, granule_numel)
        for index, partition in enumerate(partitions):
            partition.partition = index
        return partitions

    @cached_property
    def chunks(self) -> list[Chunk]:
        """The partitions, cut for the transport's own staging. With fragments, use each fragment's."""
        return self._cut(self.chunk_bytes, self.is_staged_twice)

    def chunks_for(self, chunk_bytes: int, is_staged_twice: bool = True) -> list[Chunk]:
        """Return the partitions cut for staging of that size, which may be borrowed."""
        if chunk_bytes == self.chunk_bytes:
            return self.chunks
        if self._large_chunks is None or self._large_chunks[0] != (chunk_bytes, is_staged_twice):
            self._large_chunks = ((chunk_bytes, is_staged_twice), self._cut(chunk_bytes, is_staged_twice))
        return self._large_chunks[1]

    @cached_property
    def staged_bytes(self) -> int:
        """The staging that would hold every element at once."""
        return sum(
            partition.numel * _element_bytes(partition, self.is_staged_twice) for partition in self.partitions
        )

    def _cut(self, chunk_bytes: int, is_staged_twice: bool) -> list[Chunk]:
        chunks = []
        for partition in self.partitions:
            slice_numel = chunk_bytes // _element_bytes(partition, is_staged_twice) // self.ranks
            # Where the staging can change its size, the codecs' blocks must not.
            if self.is_staged_twice and slice_numel < partition.slice_numel:
                slice_numel = slice_numel // _ALIGNED_NUMEL * _ALIGNED_NUMEL or slice_numel
            chunks += partition.split(slice_numel, keeps_views=chunk_bytes == self.chunk_bytes)
        return chunks

    @property
    def by_fragment(self) -> list["TransferPlan"]:
        """A plan for each fragment. Which elements they hold does not depend on the transport."""
        return self._fragments if self.fragments > 1 else [self]

    @cached_property
    def _fragments(self) -> list["TransferPlan"]:
        parts = divide(self.views, self.fragments, self.bounds)
        return [replace(self, views=views, fragments=1) for views in parts]

    def with_chunks(self, chunks: list[Chunk]) -> "TransferPlan":
        plan = replace(self, views=[piece for chunk in chunks for piece in chunk.pieces], fragments=1)
        plan.chunks = chunks
        return plan

    @cached_property
    def dense_and_rest(self) -> tuple[list[Tensor], "TransferPlan"]:
        """The large tensors that can be summed where they lie, and a plan for the others."""
        dense: list[Tensor] = []
        rest: list[Tensor] = []
        for view in self.views:
            in_place = view.dtype == torch.float32 and view.is_contiguous() and view.nbytes >= 64 * 2**10
            (dense if in_place and not self.exact else rest).append(view)
        return dense, replace(self, views=rest)


def _element_bytes(partition: Chunk, is_staged_twice: bool) -> int:
    return (
        partition.summed_as.itemsize
        + (is_staged_twice and partition.dtype != partition.summed_as) * partition.dtype.itemsize
    )


@dataclass
class GatherPlan:
    """The views that each rank owns, and sends to all the others."""

    views: list[list[Tensor]]
    chunk_bytes: int

    @cached_property
    def chunks(self) -> list[Chunk]:
        return by_owner(self.views, self.chunk_bytes // len(self.views))


class Averager(Protocol):
    """A transport, or a compressor on top of one."""

    def reduce_update_gather(
        self, plan: TransferPlan, rank_weights: Sequence[float], *, check_finite: bool
    ) -> None: ...


class Transport(ABC):
    """Moves slices between the ranks of one group, through a staging buffer of a fixed size.

    All ranks call each collective method together, with the same arguments but for their own tensors.
    """

    name: str
    chunk_bytes: int
    # The pipeline's depth: how many chunks are sent ahead of the one that is being reduced.
    depth = 0
    # Whether a transfer leaves the processor free, so that there is a gain in running it beside backward.
    frees_processor = False
    # Whether that wire is one host's loopback, with no core free to move its bytes while the ranks compute.
    lacks_cores = False
    # Whether nothing is ever sent. NCCL on one rank does send, which lets one GPU check and time that path.
    is_local = False
    # Whether it packs a whole chunk at once into `staging`, and not one slice at a time elsewhere.
    packs_whole_chunks = False
    # Whether it has `start_sum`, so that gradients are summed where they lie and the host never waits.
    sums_in_place = False
    # Whether a plan can be made from stand-ins, and then serve each step's gradients.
    has_reusable_plans = True
    _own_staging: Tensor | None = None

    def __init__(self, rank: int, ranks: int, device: torch.device) -> None:
        """`device` is where `update` gets its slices."""
        self.rank, self.ranks, self.device = rank, ranks, device
        self.sent_bytes = 0

    @property
    def staging(self) -> Tensor:
        """A buffer on `device` for a whole chunk, made on first use. A compressor codes in it."""
        if self._own_staging is None:
            self._own_staging = torch.zeros(self.chunk_bytes, dtype=torch.uint8, device=self.device)
        return self._own_staging

    def plan(
        self,
        tensors: Sequence[Tensor],
        exact: bool = False,
        divide_first: bool = False,
        fragments: int = 1,
        has_state: bool = False,
    ) -> TransferPlan:
        """Cut tensors into chunks. `TransferPlan` explains the options."""
        views = local_views(tensors)
        return TransferPlan(
            views,
            self.chunk_bytes,
            self.ranks,
            exact,
            divide_first,
            fragments,
            has_state,
            self.packs_whole_chunks,
        )

    @abstractmethod
    def reduce_update_gather(
        self,
        plan: TransferPlan,
        rank_weights: Sequence[float],
        update: Update | None = None,
        pull: float = 1.0,
        check_finite: bool = False,
    ) -> None:
        """Move the tensors the share `pull` of the way to their weighted mean over the ranks.

        With `update`, the goal is `update(chunk, mean)` instead, computed by each slice's owner.
        With `check_finite`, raise `NotFinite` for NaN or infinity. On a GPU, that makes the host wait.
        """

    @abstractmethod
    def all_to_all(self, outgoing: Tensor, incoming: Tensor) -> Wait:
        """Start sending row r of the bytes in `outgoing` to rank r, which fills row r of `incoming`.

        Return a function that waits for the end. In an all-gather, all of `outgoing`'s rows are one view.
        """

    def all_gather(self, rows: Tensor) -> Wait:
        """Start filling row r with rank r's own."""
        return self.all_to_all(rows[self.rank].expand_as(rows), rows)

    def all_gather_untimed(self, rows: Tensor) -> Wait:
        """All-gather for ranks that have not checked in, and so may lag by more than `timeout_s`."""
        return self.all_gather(rows)

    def connect_all_to_all(self, outgoing: Tensor, incoming: Tensor) -> None:  # noqa: B027
        """Allocate now whatever the first all-to-all would."""

    def start_sum(self, tensors: list[Tensor], nbytes: int) -> list[Any]:
        """Start summing dense tensors of one dtype where they lie, if the transport `sums_in_place`.

        `wait()` on each of the results orders the current stream after the sum.
        """
        raise NotImplementedError

    def compressed_by(self, compressor: Averager) -> Averager:
        """Return the object that averages under compression. With islands, only their link is compressed."""
        return compressor

    def free_staging(self) -> None:
        """Free `staging`, unless the transport itself packs chunks into it."""
        if not self.packs_whole_chunks:
            self._own_staging = None

    def bytes_on(self, device: torch.device) -> int:
        """Return the staging memory that this rank holds on that device."""
        return self._own_staging.nbytes if self._own_staging is not None and device == self.device else 0

    def staging_in(self, buffer: Tensor | None) -> AbstractContextManager[None]:
        """Stage in a borrowed buffer, which has the same size on every rank. Only a GPU's transport can."""
        return nullcontext()

    def broadcast(self, plan: TransferPlan, source: int) -> None:
        self.reduce_update_gather(plan, self.only(source))

    def all_gather_owned(self, plan: GatherPlan) -> None:
        """Give every rank the values that the others have in their own views."""
        for owner, views in enumerate(plan.views):
            self.broadcast(self.plan(views), owner)

    def only(self, source: int) -> list[float]:
        """Return the weights of a mean in which only that rank counts."""
        return [float(rank == source) for rank in range(self.ranks)]

    def require_finite(self, views: list[Tensor]) -> None:
        if views and not (finite := largest_magnitudes(views).isfinite()).all():
            raise NotFinite(self.rank, views[finite.tolist().index(False)])
