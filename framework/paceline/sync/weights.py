"""Broadcasts, averages, checks and backs up a replica's weights and buffers, for every strategy."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO

import torch
from torch import Tensor

from paceline.distributed.group import Group
from paceline.settings import MiB
from paceline.sync.borrowing import StagingLender
from paceline.sync.finite import FiniteCheck, name_holding, named_error, non_finite_level, not_finite
from paceline.sync.layout import cut, largest_magnitudes, partition_by_dtype
from paceline.sync.replica_slice import ReplicaSlice
from paceline.sync.transports.base import NotFinite, TransferPlan, Transport
from paceline.tensors import bytes_of, in_memory_order, local_views

log = logging.getLogger(__name__)


class WeightSync:
    """Broadcasts, averages and checks the tensors of one replica, through a transport.

    `rank_weights` are the ranks' shares of a mean, and `steps` their steps, for error messages.
    """

    def __init__(
        self,
        group: Group,
        shard: ReplicaSlice,
        transport: Transport,
        lender: StagingLender,
        check: FiniteCheck,
        check_finite: bool,
        copies_buffers: bool = False,
    ) -> None:
        self._copies_buffers = copies_buffers
        self._group, self._replica_slice, self._replica, self._transport = (
            group,
            shard,
            shard.replica,
            transport,
        )
        self._lender, self._check, self._check_finite = lender, check, check_finite
        # A transport on the host checks values as it sums them. On a GPU, `enqueue_check` comes first.
        self.checks_in_transfer = check_finite and transport.device.type == "cpu"
        self._plans: dict[str, TransferPlan] = {}
        self._planned_version = -1
        self._levels_at_attach: dict[str, int] = {}

    def on(self, group: Group, shard: ReplicaSlice, transport: Transport) -> "WeightSync":
        """Return one with the same settings for another group."""
        settings = self._lender, self._check, self._check_finite, self._copies_buffers
        return WeightSync(group, shard, transport, *settings)

    @property
    def trained_plan(self) -> TransferPlan:
        return self._plan("trained")

    def broadcast(self, source: int, tensors: Sequence[Tensor]) -> None:
        self._transport.broadcast(self._transport.plan(tensors), source)

    def average(
        self, rank_weights: Sequence[float], steps: Sequence[int], may_drop_gradients: bool = False
    ) -> None:
        """Set the trained parameters to their weighted mean over the ranks."""
        plan = self.trained_plan
        self.enqueue_check(plan.views, steps)
        staged_bytes = 0 if self._transport.is_local else plan.dense_and_rest[1].staged_bytes
        with self.naming_faults(steps), self.borrowing(staged_bytes, 0.0, may_drop_gradients):
            self._transport.reduce_update_gather(plan, rank_weights, check_finite=self.checks_in_transfer)
        self._replica_slice.all_gather()

    def average_buffers(self, rank_weights: Sequence[float], steps: Sequence[int]) -> None:
        """Average the buffers.

        Integers, such as BatchNorm's counter, come from the rank that did the most.
        """
        rank_weights = self._transport.only(0) if self._copies_buffers else rank_weights
        for views in _by_device(self._replica.averaged) if self._check_finite else ():
            self._check_buffers(views, steps[self._group.rank])
        self._transport.reduce_update_gather(self._plan("averaged"), rank_weights)
        self._transport.broadcast(self._plan("copied"), source=list(rank_weights).index(max(rank_weights)))

    @contextlib.contextmanager
    def borrowing(self, staged_bytes: int, overhead: float, may_drop_gradients: bool) -> Iterator[None]:
        """Give a GPU's transport the largest staging that every rank can spare. See `StagingLender.lend`."""
        if self._transport.device.type != "cuda":
            yield
            return
        buffer = self._lender.lend(staged_bytes, overhead, may_drop_gradients)
        own = (0 if buffer is None else len(buffer), self._check.has_fault())
        sizes, faults = zip(*self._group.all_gather(own), strict=True)
        if any(faults):
            self._check.require(self._group)
        with self._transport.staging_in(buffer[: min(sizes)] if buffer is not None and min(sizes) else None):
            yield

    def remember_buffers(self) -> None:
        """Note which buffers hold infinity or NaN from the start, as an attention mask does."""
        for views in _by_device(self._replica.averaged) if self._check_finite else ():
            magnitudes = largest_magnitudes(list(views.values())).tolist()
            self._levels_at_attach.update(zip(views, map(non_finite_level, magnitudes), strict=True))

    def require_finite(self, step: int) -> None:
        """Check this rank's own weights now, which waits for a GPU."""
        if self._check_finite:
            with self.naming_faults([step] * self._group.size):
                self._transport.require_finite(self.trained_plan.views)

    def check_weights(self, steps: Sequence[int]) -> None:
        """Check this rank's own weights without waiting for a GPU."""
        if self.checks_in_transfer:
            self.require_finite(steps[self._group.rank])
        self.enqueue_check(self.trained_plan.views, steps)

    def check_snapshot(self, steps: Sequence[int], pieces: list[Tensor], copies: list[Tensor]) -> None:
        """Check the copies of these parts of the weights, without waiting for a GPU."""
        trained, rank = self._replica.trained, self._group.rank
        if not self.checks_in_transfer:
            self._check.enqueue(copies, lambda index: name_holding(trained, pieces[index]), steps[rank])
        elif not all(are_finite := largest_magnitudes(copies).isfinite().tolist()):
            raise named_error(trained, self._group, steps, NotFinite(rank, pieces[are_finite.index(False)]))

    def enqueue_check(self, views: list[Tensor], steps: Sequence[int]) -> None:
        """Queue the check of these parts of the weights, unless the transport checks them as it sums."""
        if self._check_finite and not self.checks_in_transfer:
            trained, step = self._replica.trained, steps[self._group.rank]
            self._check.enqueue(views, lambda index: name_holding(trained, views[index]), step)

    @contextlib.contextmanager
    def naming_faults(self, steps: Sequence[int]) -> Iterator[None]:
        """Turn a transport's `NotFinite` into an error that names the parameter, the rank and the step."""
        try:
            yield
        except NotFinite as fault:
            raise named_error(self._replica.trained, self._group, steps, fault) from None

    def _check_buffers(self, views: dict[str, Tensor], step: int) -> None:
        names, tensors = list(views), list(views.values())
        allowed = [self._levels_at_attach.get(name, 1) for name in names]
        if tensors[0].is_cuda and not self.checks_in_transfer:
            self._check.enqueue(tensors, names.__getitem__, step, allowed)
            return
        for name, magnitude, most in zip(names, largest_magnitudes(tensors).tolist(), allowed, strict=True):
            if non_finite_level(magnitude) > most:
                raise not_finite(name, self._group.worker.rank, step)

    def _plan(self, kind: str) -> TransferPlan:
        if self._planned_version != self._replica.version:
            self._plans, self._planned_version = {}, self._replica.version
        if kind not in self._plans:
            # A transport among all ranks has to see which parameters are sharded.
            is_sliced = kind == "trained" and self._replica_slice.parts > 1
            tensors = self._replica_slice.views if is_sliced else getattr(self._replica, kind)
            self._plans[kind] = self._transport.plan([*tensors.values()], exact=kind == "averaged")
        return self._plans[kind]


def _by_device(tensors: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Sort flat views by their device. Buffers may stay on the host when the model is on a GPU."""
    views: dict[object, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if (view := in_memory_order(tensor)).numel():
            views.setdefault(tensor.device, {})[name] = view
    return list(views.values())


@contextlib.contextmanager
def backed_up(tensors: list[Tensor], device: torch.device) -> Iterator[None]:
    """Give the tensors their present values back afterwards, bit for bit.

    Up to 1 MiB waits on its device, and more of a GPU's in host memory. For a CPU rank that would be a
    second model, so they wait in a nameless file, which the system keeps in its cache while there is room.
    """
    views = local_views(tensors)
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
