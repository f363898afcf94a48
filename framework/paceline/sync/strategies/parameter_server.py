"""The strategy of the asynchronous rules: each rank exchanges with a parameter server on its own clock."""

import logging
import threading
from collections import deque
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.distributed.group import Group
from paceline.settings import KiB, MiB
from paceline.sync.borrowing import StagingLender
from paceline.sync.clock import BatchQueue
from paceline.sync.context import SyncContext, work_of
from paceline.sync.coordinator import CheckIn, Op
from paceline.sync.layout import Chunk
from paceline.sync.metrics import drift
from paceline.sync.outer_state import OuterState, Placement
from paceline.sync.resharding import SavedReplicas
from paceline.sync.rules import Payload, SyncRule, payload_of
from paceline.sync.strategies.base import RuleStrategy
from paceline.sync.transports.base import TransferPlan
from paceline.tensors import in_memory_order

log = logging.getLogger(__name__)

_SLICE_BYTES = 256 * KiB
# A GPU's weights cross to the host in windows, whose size depends on what the GPU can lend.
_LEAST_WINDOW_BYTES, _MOST_WINDOW_BYTES = 2 * MiB, 64 * MiB
_REQUEST_TAG, _WEIGHTS_TAG, _REPLY_TAG = 1, 2, 3
_EXCHANGE, _READ, _QUIT = 1, 2, 3


class ParameterServerStrategy(RuleStrategy):
    """Lets no rank wait for another inside an epoch. Ranks draw their batches from one queue.

    Buffers are averaged only for the consensus model, since that takes all ranks.
    """

    def __init__(self, context: SyncContext) -> None:
        rule, group = context.rule, context.group
        placement = Placement(torch.device("cpu"), in_file=rule.offload and group.device.type == "cpu")
        plan = partial(plan_for_centre, group.size)
        super().__init__(context, OuterState(rule, context.replica_slice, plan, group.rank, placement))
        self._server = ParameterServer(group, rule, self._outer_state, context.lender)
        self._steps_at_exchange = 0
        self._has_warned = False

    def start(self) -> None:
        super().start()
        self._server.note_reset(afresh=True)
        self._group.barrier()  # No rank asks for a shard that is not ready.

    def take_over(self, steps: list[int]) -> None:
        super().take_over(steps)
        self._steps_at_exchange = self._clock.steps

    def restart(self, names: Collection[str]) -> None:
        super().restart(names)
        self._server.note_restart({*names})
        self._group.barrier()  # No rank asks for a shard that is not ready.

    def begin_epoch(self) -> None:
        counters = self._counters
        counters.holds_consensus = all(
            self._context.coordinator.all_gather(Op.BEGIN_EPOCH, counters.holds_consensus)
        )
        super().begin_epoch()
        check_in = self._context.check_in(Op.BEGIN_EPOCH)
        with self.transferring():
            self._average_stateless(check_in)
            self._outer_state.add_state()
            self._server.note_reset(afresh=False)
            self._group.barrier()
        self._watch.note()

    def open_queue(self, batches: int, prefetched: int) -> Iterable[int] | None:
        group = self._group
        if group.size == 1:
            return None
        store = group.store(f"queue{self._clock.epochs}")
        self._clock.queue = BatchQueue(store, group.rank, group.size, batches, prefetched)
        return iter(self._clock.queue)

    def advance(self) -> bool:
        if self._clock.steps % self._context.period.steps == 0:
            self.sync_now()
        return False

    def sync_now(self) -> None:
        self._exchange(may_drop_gradients=not self._clock.in_step)

    def finish(self, check_in: CheckIn) -> None:
        # In the order of the ranks, so that the same exchanges always give the same result.
        for rank in range(self._group.size):
            if rank == self._group.rank and self._clock.steps > self._steps_at_exchange:
                self._exchange(may_drop_gradients=False)
            self._group.barrier()
        with self.transferring():
            self._average_stateless(check_in)
            self._adopt_centre()
            if any(work_of(check_in)) or self._counters.owes_buffers:
                self._average_buffers(check_in)
            self.start()
            self._context.require_finite()
        self._watch.note()
        self._counters.work = 0

    def shut_down(self) -> None:
        self._context.coordinator.check_in(Op.END_RUN)
        self._server.close()

    def held(self) -> dict[str, int]:
        return super().held() | {"staging": self._server.bytes_on(self._group.device)}

    def reshard(self, saved: SavedReplicas) -> None:
        """Go on from the saved centre, with the mean of the saved buffers."""
        self._load_saved_mean(saved, self._rule.weighs_work())
        self._group.barrier()  # No rank asks for a shard that is not ready.
        self._adopt_consensus()
        self._server.note_reset(afresh=True)
        self._steps_at_exchange = self._clock.steps

    def _exchange(self, may_drop_gradients: bool) -> None:
        """Exchange this rank's weights with the server. No other rank's training takes part."""
        server, metrics, replica = self._server, self._context.metrics, self._replica
        self._group.worker.check()
        with self._context.memory.syncing(), self.transferring():
            replica.refresh()
            if (self._outer_state.refresh() or replica.unfrozen()) and not self._has_warned:
                self._has_warned = True
                log.warning(
                    "Parameters that were unfrozen during this epoch are not synced until it ends, under "
                    "sync=%s. Unfreeze them between epochs.",
                    self._rule.name,
                )
            self.require_finite_weights()
            before, sent_before = metrics.sample(self._replica_slice), server.sent_bytes
            with metrics.timing():
                server.exchange(may_drop_gradients)
            goal = before.lerp(metrics.sample(self._replica_slice), 1 / self._rule.pull(self._group.size))
            metrics.write(self._clock.steps, server.sent_bytes - sent_before, drift(before, goal))
        self._watch.note()
        self._steps_at_exchange, self._counters.holds_consensus = self._clock.steps, False
        self._counters.syncs += 1

    def _centre_is_consensus(self) -> bool:
        return not (self._scores_swapped or all(self._group.all_gather(self._counters.holds_consensus)))

    def _holds_centre(self) -> bool:
        return False

    def _adopt_centre(self) -> None:
        self._server.adopt()
        self._group.barrier()  # No rank changes the centre while another reads it.


def plan_for_centre(ranks: int, tensors: Sequence[Tensor]) -> TransferPlan:
    views = [in_memory_order(tensor) for tensor in tensors]
    return TransferPlan(views, _SLICE_BYTES * ranks, ranks, exact=False, has_state=True)


class _Slice(NamedTuple):
    """One message's worth of a shard: its parameter set, its elements, and how far they move on arrival."""

    params: int
    part: Chunk
    pull: float = 1.0


class ParameterServer:
    """Holds the centre, sharded over the ranks' host memory. A thread on each rank serves its shard.

    A rank talks to one shard at a time, and a shard serves one rank at a time, so nothing can deadlock. The
    serving thread touches only host memory, and works while its rank computes.
    """

    def __init__(self, group: Group, rule: SyncRule, outer_state: OuterState, lender: StagingLender) -> None:
        self.sent_bytes = 0
        self._lender = lender
        self._group, self._outer_state, self._pull = group, outer_state, rule.pull(group.size)
        # Downpour sends its change, and so remembers the centre that it last took. That is always offloaded.
        self._sends_change = payload_of(rule) is Payload.CHANGE
        self._taken: list[list[Tensor]] = []
        self._taken_placement = Placement(torch.device("cpu"), in_file=group.device.type == "cpu")
        self._staging = torch.zeros(5, _SLICE_BYTES, dtype=torch.uint8, device="cpu")
        self._own_shard = threading.Lock()
        if group.size > 1:
            self._host = group.new_host_group()
            self._server = threading.Thread(target=self._serve, name="paceline-centre", daemon=True)
            self._server.start()

    def bytes_on(self, device: torch.device) -> int:
        return self._staging.nbytes if device.type == "cpu" else 0

    def note_reset(self, afresh: bool) -> None:
        """Note that the weights of new parameter sets, or with `afresh` of all, now equal the centre."""
        if afresh:
            self._taken.clear()
        for params in self._outer_state.parameter_sets[len(self._taken) :] if self._sends_change else ():
            self._taken.append(self._taken_placement.zeros(params.plan.partitions))
            for partition, taken in zip(params.plan.partitions, self._taken[-1], strict=True):
                partition.pack_once(taken)

    def note_restart(self, names: Container[str]) -> None:
        """Note that the weights of these parameters now equal the centre."""
        for params, taken in zip(self._outer_state.parameter_sets, self._taken, strict=False):
            for span, piece in self._outer_state.spans_of(names, params.plan.partitions, taken):
                span.copy_(piece)

    def exchange(self, may_drop_gradients: bool) -> None:
        """Send this rank's weights to every shard, and move them towards what the rule replies."""
        self._request_all(_EXCHANGE, may_drop_gradients)

    def adopt(self) -> None:
        """Set this rank's weights to the centre."""
        self._request_all(_READ, may_drop_gradients=False)

    def close(self) -> None:
        """End the serving threads, on all ranks together.

        Only a message wakes one, so each rank sends one.
        """
        if self._group.size > 1:
            self._request(_QUIT, (self._group.rank + 1) % self._group.size)
            self._server.join(self._group.worker.timeout_s)

    def _request_all(self, request: int, may_drop_gradients: bool) -> None:
        rank, ranks = self._group.rank, self._group.size
        window = self._open_window(may_drop_gradients) if self._group.device.type == "cuda" else None
        for owner in ((rank + offset) % ranks for offset in range(1, ranks)):
            self._request(request, owner)
            for slices in self._on_host(request, owner, window):
                self._transfer_with(request, owner, slices)
        with self._own_shard:
            for slices in self._on_host(request, rank, window):
                for each in slices:
                    sent = self._slot(0, each.part)
                    if request == _EXCHANGE:
                        self._pack(each, rank, sent)
                    self._take(request, each, rank, self._reply(request, each, sent))

    def _open_window(self, may_drop_gradients: bool) -> tuple[Tensor, Tensor]:
        """Return equal buffers on the GPU and in pinned host memory."""
        nbytes = sum(view.nbytes for params in self._outer_state.parameter_sets for view in params.plan.views)
        on_gpu = self._lender.lend(nbytes, 0.0, may_drop_gradients, _MOST_WINDOW_BYTES)
        if on_gpu is None:
            on_gpu = torch.empty(_LEAST_WINDOW_BYTES, dtype=torch.uint8, device=self._group.device)
        return on_gpu, torch.empty(len(on_gpu), dtype=torch.uint8, device="cpu", pin_memory=True)

    def _on_host(
        self, request: int, owner: int, window: tuple[Tensor, Tensor] | None
    ) -> Iterator[list[_Slice]]:
        """Yield this rank's weights in a shard. A GPU's come as copies, which go back after their turn."""
        pull = self._pull if request == _EXCHANGE else 1.0
        if window is None:
            yield self._slices_of(owner, pull)
            return
        for which, params in enumerate(self._outer_state.parameter_sets):
            for partition in params.plan.partitions:
                on_gpu, on_host = (buffer.view(partition.dtype) for buffer in window)
                for part in partition.slices[owner].split(len(on_gpu), keeps_views=False):
                    staged, copy = on_gpu[: part.numel], on_host[: part.numel]
                    if request == _EXCHANGE:
                        part.pack(staged)
                        copy.copy_(staged)
                    mirror = Chunk(partition.dtype, partition.summed_as, 1, [copy], len(copy), len(copy))
                    mirror.partition, mirror.start = part.partition, part.start
                    yield [
                        _Slice(which, each)
                        for each in mirror.split(_SLICE_BYTES // partition.summed_as.itemsize)
                    ]
                    part.unpack(staged.copy_(copy), pull)

    def _transfer_with(self, request: int, owner: int, slices: list[_Slice]) -> None:
        host, in_flight = self._host, deque[tuple[list[Any], _Slice, Tensor]]()

        def take_oldest() -> None:
            transfers, each, result = in_flight.popleft()
            host.wait(transfers)
            self._take(request, each, owner, result)

        for count, each in enumerate(slices):
            sent, result = self._slot(count % 2, each.part), self._slot(2 + count % 2, each.part)
            transfers = [host.receive(result, owner, _REPLY_TAG)]
            if request == _EXCHANGE:
                self._pack(each, owner, sent)
                transfers.append(host.send(sent, owner, _WEIGHTS_TAG))
                self.sent_bytes += sent.nbytes
            in_flight.append((transfers, each, result))
            if len(in_flight) == 2:
                take_oldest()
        while in_flight:
            take_oldest()

    def _request(self, request: int, owner: int) -> None:
        message = torch.tensor([request, self._group.rank], device="cpu")
        self._host.wait([self._host.send(message, owner, _REQUEST_TAG)])

    def _pack(self, each: _Slice, owner: int, sent: Tensor) -> None:
        each.part.pack(sent)
        if self._sends_change:
            sent.sub_(self._taken_slice(each, owner))

    def _take(self, request: int, each: _Slice, owner: int, result: Tensor) -> None:
        each.part.unpack(result, each.pull)
        if request == _EXCHANGE and self._sends_change:
            self._taken_slice(each, owner).copy_(result)

    def _reply(self, request: int, each: _Slice, sent: Tensor) -> Tensor:
        params, part = self._outer_state.parameter_sets[each.params], each.part
        centre = params.state["centre"][part.partition][part.start : part.start + part.numel]
        if request == _READ:
            return sent.copy_(centre)
        weights = sent.to(part.summed_as)
        if self._sends_change:
            weights += centre
        return sent.copy_(self._outer_state.update(params, part, weights))

    def _serve(self) -> None:
        host, message = self._host, torch.zeros(2, dtype=torch.int64, device="cpu")
        try:
            while True:
                host.await_any(message, _REQUEST_TAG)
                request, client = message.tolist()
                if request == _QUIT:
                    return
                with self._own_shard:
                    for each in self._slices_of(self._group.rank):
                        sent = self._slot(4, each.part)
                        if request == _EXCHANGE:
                            host.wait([host.receive(sent, client, _WEIGHTS_TAG)])
                        result = self._reply(request, each, sent)
                        host.wait([host.send(result, client, _REPLY_TAG)])
        except Exception as error:
            self._group.worker.fail(error)

    def _slices_of(self, owner: int, pull: float = 1.0) -> list[_Slice]:
        return [
            _Slice(which, chunk.slices[owner], pull)
            for which, params in enumerate(self._outer_state.parameter_sets)
            for chunk in params.plan.chunks
            if chunk.slices[owner].numel
        ]

    def _taken_slice(self, each: _Slice, owner: int) -> Tensor:
        taken = self._taken[each.params][each.part.partition].view(self._group.size, -1)
        return taken[owner, each.part.start : each.part.start + each.part.numel]

    def _slot(self, index: int, part: Chunk) -> Tensor:
        return self._staging[index].view(part.dtype)[: part.numel]
