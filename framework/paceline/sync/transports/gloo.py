"""Slices over gloo's sends and receives. Its own reduce-scatter takes a temporary of the input's size."""

import torch
from torch import Tensor

from paceline.settings import MiB
from paceline.sync.layout import Chunk
from paceline.sync.transports.base import Transport, combine
from paceline.world.world import World


class Gloo(Transport):
    """Staging is on the host, for GPUs too, so ranks that share a GPU spend none of it on syncs."""

    name = "gloo"
    chunk_bytes = 2 * MiB

    def __init__(self, world: World) -> None:
        super().__init__(world.rank, world.size)
        self._link = world.link
        # Each rank starts with its neighbour, so that no rank gets everyone's data at once.
        self._peers = [(self.rank + offset) % self.ranks for offset in range(1, self.ranks)]
        self.staging = torch.zeros(self.chunk_bytes, dtype=torch.uint8, device="cpu")
        self._inbox = torch.zeros_like(self.staging)

    def bytes_on(self, device: torch.device) -> int:
        return 2 * super().bytes_on(device)

    def _reduce(self, chunk: Chunk, packed: Tensor, shares: list[float]) -> Tensor:
        own = packed[chunk.owned(self.rank, self.ranks)]
        rows = list(self._inbox.view(chunk.dtype)[: self.ranks * len(own)].view(self.ranks, len(own)))
        self._trade(
            incoming={peer: rows[peer] for peer in self._peers if shares[peer]},
            outgoing=self._slices(chunk, packed) if shares[self.rank] else {},
        )
        rows[self.rank] = own
        # The first row is the only one that the mean can overwrite before all are read.
        return combine(rows, shares, chunk.summed_as, out=rows[0])

    def _share(self, chunk: Chunk, answer: Tensor) -> Tensor:
        whole = self._staging_for(chunk)
        own = whole[chunk.owned(self.rank, self.ranks)].copy_(answer)
        self._trade(incoming=self._slices(chunk, whole), outgoing=dict.fromkeys(self._peers, own))
        return whole

    def _slices(self, chunk: Chunk, whole: Tensor) -> dict[int, Tensor]:
        return {peer: whole[chunk.owned(peer, self.ranks)] for peer in self._peers}

    def _trade(self, incoming: dict[int, Tensor], outgoing: dict[int, Tensor]) -> None:
        transfers = [self._link.receive(tensor, peer) for peer, tensor in incoming.items() if len(tensor)]
        transfers += [self._link.send(tensor, peer) for peer, tensor in outgoing.items() if len(tensor)]
        self._link.wait(transfers)
        self.sent_bytes += sum(tensor.nbytes for tensor in outgoing.values())
