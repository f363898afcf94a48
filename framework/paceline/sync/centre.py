"""The centre of an asynchronous rule: sharded over the ranks' host memory, and served by a thread on each."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.settings import KiB
from paceline.sync.layout import Chunk, in_memory_order
from paceline.sync.rule import SyncRule
from paceline.sync.rules import Downpour
from paceline.sync.shards import Cohort, Home, Shards
from paceline.sync.transports.base import Plan
from paceline.world.world import World

_SLICE_BYTES = 256 * KiB
_REQUEST_TAG, _OFFER_TAG, _ANSWER_TAG = 1, 2, 3
_EXCHANGE, _READ, _QUIT = 1, 2, 3


def plan_for_centre(ranks: int, tensors: Sequence[Tensor]) -> Plan:
    return Plan([in_memory_order(tensor) for tensor in tensors], _SLICE_BYTES * ranks, ranks, exact=False)


class Centre:
    """A rank visits one shard at a time, and a shard serves one rank at a time, so nothing can deadlock.

    The serving thread touches only host memory, and works while its rank computes.
    """

    def __init__(self, world: World, rule: SyncRule, shards: Shards) -> None:
        self.sent_bytes = 0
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
            self._taken.append(self._home_of_taken.zeros(cohort.plan.chunks))
            for chunk, taken in zip(cohort.plan.chunks, self._taken[-1], strict=True):
                chunk.pack_once(taken)

    def exchange(self) -> None:
        self._visit_all(_EXCHANGE)

    def adopt(self) -> None:
        self._visit_all(_READ)

    def close(self) -> None:
        """All ranks call it together. Nothing but a message wakes a server, so each sends one to the next."""
        if self._world.size > 1:
            self._request(_QUIT, (self._world.rank + 1) % self._world.size)
            self._server.join(self._world.timeout_s)

    def _visit_all(self, request: int) -> None:
        rank, ranks = self._world.rank, self._world.size
        for offset in range(1, ranks):
            self._visit_peer(request, (rank + offset) % ranks)
        with self._own_shard:
            for where, cohort, part in self._slices_of(rank):
                offer = self._slot(0, part)
                if request == _EXCHANGE:
                    self._pack(where, part, rank, offer)
                self._take(request, where, part, rank, self._answer(request, cohort, where[1], offer))

    def _visit_peer(self, request: int, owner: int) -> None:
        link, in_flight = self._link, deque[tuple[list[Any], tuple[int, int], Chunk, Tensor]]()

        def take_oldest() -> None:
            transfers, where, part, answer = in_flight.popleft()
            link.wait(transfers)
            self._take(request, where, part, owner, answer)

        self._request(request, owner)
        for count, (where, _, part) in enumerate(self._slices_of(owner)):
            offer, answer = self._slot(count % 2, part), self._slot(2 + count % 2, part)
            transfers = [link.receive(answer, owner, _ANSWER_TAG)]
            if request == _EXCHANGE:
                self._pack(where, part, owner, offer)
                transfers.append(link.send(offer, owner, _OFFER_TAG))
                self.sent_bytes += offer.nbytes
            in_flight.append((transfers, where, part, answer))
            if len(in_flight) == 2:
                take_oldest()
        while in_flight:
            take_oldest()

    def _request(self, request: int, owner: int) -> None:
        message = torch.tensor([request, self._world.rank], device="cpu")
        self._link.wait([self._link.send(message, owner, _REQUEST_TAG)])

    def _pack(self, where: tuple[int, int], part: Chunk, owner: int, offer: Tensor) -> None:
        part.pack(offer)
        if self._sends_change:
            offer.sub_(self._taken_slice(where, owner))

    def _take(self, request: int, where: tuple[int, int], part: Chunk, owner: int, answer: Tensor) -> None:
        part.unpack(answer, self._pull if request == _EXCHANGE else 1.0)
        if request == _EXCHANGE and self._sends_change:
            self._taken_slice(where, owner).copy_(answer)

    def _answer(self, request: int, cohort: Cohort, index: int, offer: Tensor) -> Tensor:
        centre = cohort.state["centre"][index]
        if request == _READ:
            return offer.copy_(centre)
        weights = offer.to(cohort.plan.chunks[index].summed_as)
        if self._sends_change:
            weights += centre
        return offer.copy_(self._shards.update(cohort, index, weights))

    def _serve(self) -> None:
        link, message = self._link, torch.zeros(2, dtype=torch.int64, device="cpu")
        try:
            while True:
                link.await_any(message, _REQUEST_TAG)
                request, visitor = message.tolist()
                if request == _QUIT:
                    return
                with self._own_shard:
                    for (_, index), cohort, part in self._slices_of(self._world.rank):
                        offer = self._slot(4, part)
                        if request == _EXCHANGE:
                            link.wait([link.receive(offer, visitor, _OFFER_TAG)])
                        answer = self._answer(request, cohort, index, offer)
                        link.wait([link.send(answer, visitor, _ANSWER_TAG)])
        except Exception as error:
            self._world.fail(error)

    def _slices_of(self, owner: int) -> list[tuple[tuple[int, int], Cohort, Chunk]]:
        """Each slice that the rank owns, with the indices of its cohort and chunk."""
        return [
            ((which, index), cohort, chunk.slices[owner])
            for which, cohort in enumerate(self._shards.cohorts)
            for index, chunk in enumerate(cohort.plan.chunks)
            if chunk.slices[owner].numel
        ]

    def _taken_slice(self, where: tuple[int, int], owner: int) -> Tensor:
        which, index = where
        return self._taken[which][index][self._shards.cohorts[which].plan.chunks[index].owned(owner)]

    def _slot(self, index: int, part: Chunk) -> Tensor:
        return self._staging[index].view(part.dtype)[: part.numel]
