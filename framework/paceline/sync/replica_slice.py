"""Selects the part of a replica's trained weights that this rank syncs with the other replicas."""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from paceline.distributed.agreement import digest
from paceline.sync.checksums import checksums
from paceline.sync.layout import slice_of, span_of
from paceline.sync.replica import Replica
from paceline.sync.transports.base import GatherPlan, Transport
from paceline.tensors import in_memory_order, is_sharded, local_start


class Slice(NamedTuple):
    """A view of some elements of a parameter, and where they begin in it."""

    view: Tensor
    start: int


class ReplicaSlice:
    """Gives each of an island's ranks a slice of each parameter, so that the model crosses the link once.

    Under FSDP the slice is the rank's own shard. With no islands it is the whole parameter.
    """

    def __init__(self, replica: Replica, inside: Transport) -> None:
        """`inside` connects the ranks that divide the replica among them."""
        self.replica, self._inside = replica, inside
        self.parts = inside.ranks
        self._version = -1
        self._slices: dict[str, Slice] = {}
        self._plans: dict[tuple[str, ...], GatherPlan] = {}

    @property
    def slices(self) -> dict[str, Slice]:
        """This rank's slices that are not empty, by their parameters' names."""
        if self._version != self.replica.version:
            self._slices = self._slices_of(self.replica.trained, self._inside.rank)
            self._version, self._plans = self.replica.version, {}
        return self._slices

    @property
    def views(self) -> dict[str, Tensor]:
        return {name: each.view for name, each in self.slices.items()}

    def lay_out(self, names: Iterable[str]) -> tuple[list[Tensor], list[int]]:
        """Return the slices of these parameters, and their `TransferPlan.bounds`."""
        views, bounds, end = [], [], 0
        for name in names:
            if own := self.slices.get(name):
                views.append(own.view)
                bounds.append(end + own.start)
            end += real_numel(self.replica.trained[name])
        return views, [*bounds, end]

    def fingerprint(self, is_portable: bool) -> bytes:
        return digest(checksums(self.views.values(), is_portable))

    def all_gather(self, names: Iterable[str] | None = None) -> None:
        """Give the island's ranks each other's slices, of all parameters or of these."""
        if self.parts == 1 or self.replica.is_sharded:
            return
        _ = self.slices
        if (key := tuple(self.replica.trained if names is None else names)) not in self._plans:
            slices = [self._slices_of(key, owner).values() for owner in range(self.parts)]
            views = [[each.view for each in own] for own in slices]
            self._plans[key] = GatherPlan(views, self._inside.chunk_bytes)
        self._inside.all_gather_owned(self._plans[key])

    def _slices_of(self, names: Iterable[str], owner: int) -> dict[str, Slice]:
        slices = {}
        for name in names:
            view = in_memory_order(parameter := self.replica.trained[name])
            if is_sharded(parameter) and view.numel():
                slices[name] = Slice(view, local_start(parameter))
            elif span := span_of(view, zlib.crc32(name.encode(errors="replace")), owner, self.parts):
                slices[name] = Slice(slice_of(view, span), span.start)
        return slices


def real_numel(parameter: Tensor) -> int:
    """Return how many elements `in_memory_order` would give of the whole parameter."""
    return parameter.numel() if is_sharded(parameter) else in_memory_order(parameter).numel()
