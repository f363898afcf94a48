"""Slices through shared memory, for CPU ranks on one host."""

from torch import Tensor

from paceline.settings import KiB, MiB
from paceline.sync.layout import Chunk
from paceline.sync.transports.base import Transport, combine
from paceline.sync.transports.segment import Segment
from paceline.world.world import World


class Shared(Transport):
    """Each rank packs a chunk into its own area, and the owners write their answers into a common one.

    The two barriers of a round also keep the next round from overwriting what is still being read.
    """

    name = "shared memory"

    def __init__(self, world: World) -> None:
        super().__init__(world.rank, world.size)
        areas = self.ranks + 1
        self.chunk_bytes = max(6 * MiB // areas // (4 * KiB) * (4 * KiB), 256 * KiB)
        self._segment = Segment(world, areas * self.chunk_bytes)
        self._areas = self._segment.data.view(areas, self.chunk_bytes)
        self.staging = self._areas[self.rank]
        self._views: dict[tuple[object, int], tuple[list[Tensor], Tensor, Tensor]] = {}

    def bytes_on(self, device: object) -> int:
        """What this rank touches: its own area, the answers, and its slice of each other area."""
        return 3 * self.chunk_bytes - self.chunk_bytes // self.ranks

    def _reduce(self, chunk: Chunk, packed: Tensor, shares: list[float]) -> Tensor:
        rows, own_answer, _ = self._views_for(chunk)
        self._segment.barrier()
        if shares[self.rank]:
            self.sent_bytes += packed.nbytes - own_answer.nbytes
        return combine(rows, shares, chunk.summed_as, out=own_answer)

    def _share(self, chunk: Chunk, answer: Tensor) -> Tensor:
        _, own_answer, answers = self._views_for(chunk)
        if answer is not own_answer:
            own_answer.copy_(answer)
        self._segment.barrier()
        self.sent_bytes += own_answer.nbytes * (self.ranks - 1)
        return answers

    def _views_for(self, chunk: Chunk) -> tuple[list[Tensor], Tensor, Tensor]:
        key = (chunk.dtype, chunk.numel)
        if key not in self._views:
            if len(self._views) > 64:
                self._views.clear()
            areas = self._areas.view(chunk.dtype)
            *rows, own_answer = areas[:, chunk.owned(self.rank, self.ranks)]
            self._views[key] = (rows, own_answer, areas[-1])
        return self._views[key]
