"""The centre of an asynchronous rule: sharded over the ranks' host memory, and served by a thread on each."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.distributed.world import World
from paceline.settings import KiB, MiB
from paceline.sync.borrowing import Lender
from paceline.sync.layout import Chunk
from paceline.sync.rule import SyncRule
from paceline.sync.rules import Downpour
from paceline.sync.shards import Home, Shards
from paceline.sync.transports.base import Plan
from paceline.tensors import in_memory_order

_SLICE_BYTES = 256 * KiB
# A GPU's weights cross to the host in windows, whose size depends on what the GPU can lend.
_LEAST_WINDOW_BYTES, _MOST_WINDOW_BYTES = 2 * MiB, 64 * MiB
_REQUEST_TAG, _OFFER_TAG, _ANSWER_TAG = 1, 2, 3
_EXCHANGE, _READ, _QUIT = 1, 2, 3


def plan_for_centre(ranks: int, tensors: Sequence[Tensor]) -> Plan:
    views = [in_memory_order(tensor) for tensor in tensors]
    return Plan(views, _SLICE_BYTES * ranks, ranks, exact=False, has_state=True)


class _Slice(NamedTuple):
    """One message's worth of a shard: its cohort's index, its elements, and how far they move on arrival."""

    cohort: int
    part: Chunk
    pull: float = 1.0


class Centre:
    """A rank visits one shard at a time, and a shard serves one rank at a time, so nothing can deadlock.

    The serving thread touches only host memory, and works while its rank computes.
    """

    def __init__(self, world: World, rule: SyncRule, shards: Shards, lender: Lender) -> None:
        self.sent_bytes = 0
        self._lender = lender
        self._world, self._shards, self._pull = world, shards, rule.pull(world.size)
        # Downpour sends its change, and so remembers the centre that it last took. That is always offloaded.
        self._sends_change = isinstance(rule, Downpour)
        self._taken: list[list[Tensor]] = []
        self._home_of_taken = Home(torch.device("cpu"), in_file=world.device.type == "cpu")
        self._staging = torch.zeros(5, _SLICE_BYTES, dtype=torch.uint8, device="cpu")
        self._own_shard = threading.Lock()
        if world.size > 1:
            self._link = world.new_link()
            self._server = threading.Thread(target=self._serve, name="paceline-centre", daemon=True)
            self._server.start()

    def bytes_on(self, device: torch.device) -> int:
        return self._staging.nbytes if device.type == "cpu" else 0

    def note_anchor(self, afresh: bool) -> None:
        """The weights of new cohorts, or with `afresh` of all, equal the centre's now."""
        if afresh:
            self._taken.clear()
        for cohort in self._shards.cohorts[len(self._taken) :] if self._sends_change else ():
            self._taken.append(self._home_of_taken.zeros(cohort.plan.groups))
            for group, taken in zip(cohort.plan.groups, self._taken[-1], strict=True):
                group.pack_once(taken)

    def exchange(self, may_drop_gradients: bool) -> None:
        self._visit_all(_EXCHANGE, may_drop_gradients)

    def adopt(self) -> None:
        self._visit_all(_READ, may_drop_gradients=False)

    def close(self) -> None:
        """All ranks call it together. Nothing but a message wakes a server, so each sends one to the next."""
        if self._world.size > 1:
            self._request(_QUIT, (self._world.rank + 1) % self._world.size)
            self._server.join(self._world.timeout_s)

    def _visit_all(self, request: int, may_drop_gradients: bool) -> None:
        rank, ranks = self._world.rank, self._world.size
        window = self._open_window(may_drop_gradients) if self._world.device.type == "cuda" else None
        for owner in ((rank + offset) % ranks for offset in range(1, ranks)):
            self._request(request, owner)
            for slices in self._on_host(request, owner, window):
                self._visit_peer(request, owner, slices)
        with self._own_shard:
            for slices in self._on_host(request, rank, window):
                for each in slices:
                    offer = self._slot(0, each.part)
                    if request == _EXCHANGE:
                        self._pack(each, rank, offer)
                    self._take(request, each, rank, self._answer(request, each, offer))

    def _open_window(self, may_drop_gradients: bool) -> tuple[Tensor, Tensor]:
        """Return equal buffers on the GPU and in pinned host memory."""
        nbytes = sum(view.nbytes for cohort in self._shards.cohorts for view in cohort.plan.views)
        on_gpu = self._lender.lend(nbytes, 0.0, may_drop_gradients, _MOST_WINDOW_BYTES)
        if on_gpu is None:
            on_gpu = torch.empty(_LEAST_WINDOW_BYTES, dtype=torch.uint8, device=self._world.device)
        return on_gpu, torch.empty(len(on_gpu), dtype=torch.uint8, device="cpu", pin_memory=True)

    def _on_host(
        self, request: int, owner: int, window: tuple[Tensor, Tensor] | None
    ) -> Iterator[list[_Slice]]:
        """Yield this rank's weights in a shard. A GPU's come as copies, which go back after their turn."""
        pull = self._pull if request == _EXCHANGE else 1.0
        if window is None:
            yield self._slices_of(owner, pull)
            return
        for which, cohort in enumerate(self._shards.cohorts):
            for group in cohort.plan.groups:
                on_gpu, on_host = (buffer.view(group.dtype) for buffer in window)
                for part in group.slices[owner].split(len(on_gpu), keeps_views=False):
                    staged, copy = on_gpu[: part.numel], on_host[: part.numel]
                    if request == _EXCHANGE:
                        part.pack(staged)
                        copy.copy_(staged)
                    mirror = Chunk(group.dtype, group.summed_as, 1, [copy], len(copy), len(copy))
                    mirror.group, mirror.start = part.group, part.start
                    yield [
                        _Slice(which, each) for each in mirror.split(_SLICE_BYTES // group.summed_as.itemsize)
                    ]
                    part.unpack(staged.copy_(copy), pull)

    def _visit_peer(self, request: int, owner: int, slices: list[_Slice]) -> None:
        link, in_flight = self._link, deque[tuple[list[Any], _Slice, Tensor]]()

        def take_oldest() -> None:
            transfers, each, answer = in_flight.popleft()
            link.wait(transfers)
            self._take(request, each, owner, answer)

        for count, each in enumerate(slices):
            offer, answer = self._slot(count % 2, each.part), self._slot(2 + count % 2, each.part)
            transfers = [link.receive(answer, owner, _ANSWER_TAG)]
            if request == _EXCHANGE:
                self._pack(each, owner, offer)
                transfers.append(link.send(offer, owner, _OFFER_TAG))
                self.sent_bytes += offer.nbytes
            in_flight.append((transfers, each, answer))
            if len(in_flight) == 2:
                take_oldest()
        while in_flight:
            take_oldest()

    def _request(self, request: int, owner: int) -> None:
        message = torch.tensor([request, self._world.rank], device="cpu")
        self._link.wait([self._link.send(message, owner, _REQUEST_TAG)])

    def _pack(self, each: _Slice, owner: int, offer: Tensor) -> None:
        each.part.pack(offer)
        if self._sends_change:
            offer.sub_(self._taken_slice(each, owner))

    def _take(self, request: int, each: _Slice, owner: int, answer: Tensor) -> None:
        each.part.unpack(answer, each.pull)
        if request == _EXCHANGE and self._sends_change:
            self._taken_slice(each, owner).copy_(answer)

    def _answer(self, request: int, each: _Slice, offer: Tensor) -> Tensor:
        cohort, part = self._shards.cohorts[each.cohort], each.part
        centre = cohort.state["centre"][part.group][part.start : part.start + part.numel]
        if request == _READ:
            return offer.copy_(centre)
        weights = offer.to(part.summed_as)
        if self._sends_change:
            weights += centre
        return offer.copy_(self._shards.update(cohort, part, weights))

    def _serve(self) -> None:
        link, message = self._link, torch.zeros(2, dtype=torch.int64, device="cpu")
        try:
            while True:
                link.await_any(message, _REQUEST_TAG)
                request, visitor = message.tolist()
                if request == _QUIT:
                    return
                with self._own_shard:
                    for each in self._slices_of(self._world.rank):
                        offer = self._slot(4, each.part)
                        if request == _EXCHANGE:
                            link.wait([link.receive(offer, visitor, _OFFER_TAG)])
                        answer = self._answer(request, each, offer)
                        link.wait([link.send(answer, visitor, _ANSWER_TAG)])
        except Exception as error:
            self._world.fail(error)

    def _slices_of(self, owner: int, pull: float = 1.0) -> list[_Slice]:
        return [
            _Slice(which, chunk.slices[owner], pull)
            for which, cohort in enumerate(self._shards.cohorts)
            for chunk in cohort.plan.chunks
            if chunk.slices[owner].numel
        ]

    def _taken_slice(self, each: _Slice, owner: int) -> Tensor:
        taken = self._taken[each.cohort][each.part.group].view(self._world.size, -1)
        return taken[owner, each.part.start : each.part.start + each.part.numel]

    def _slot(self, index: int, part: Chunk) -> Tensor:
        return self._staging[index].view(part.dtype)[: part.numel]
